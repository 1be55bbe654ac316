"""The Jetson's pipelines, really run, with GStreamer's software elements as fakes for NVIDIA's."""

import warnings
from contextlib import closing
from itertools import islice

import pytest

import vitexport
from tests.support.cameras import RtspCamera, need_gstreamer
from tests.support.drawing import blobs, difference, write_clip, write_video
from vitexport import VitexportWarning
from vitexport.media import jetson
from vitexport.media.live.cameras import parse_camera
from vitexport.media.live.connections import read_pipeline
from vitexport.media.preprocess import preprocess
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.media.video.reading import read_frames
from vitexport.predict import predictor

RECIPE = make_preprocessing((32, 32), 0.8, "bilinear", HALF, HALF).model_copy(
    update={"normalise_in_graph": True}
)
TIMES = [0, 40, 80, 200, 240, 500, 540, 580]


@pytest.fixture(autouse=True)
def _fake_elements(monkeypatch):
    need_gstreamer()
    monkeypatch.setattr(jetson, "DECODER", "vp9dec")
    monkeypatch.setattr(jetson, "CONVERTER", "videoconvert")
    monkeypatch.setattr(predictor, "find_jetson", lambda: True)
    warnings.simplefilter("error", VitexportWarning)


@pytest.fixture
def video(tmp_path):
    images = [blobs(seed, (322, 240)) for seed in range(len(TIMES))]
    made = write_video(tmp_path / "a.mkv", images, TIMES, "libvpx-vp9", options={"deadline": "realtime"})
    return made.rename(tmp_path / 'a "clip" ! fakesink.mkv')


def assert_same_video(frames, path):
    wanted = list(read_frames(path))
    assert [frame.time for frame in frames] == pytest.approx([frame.time for frame in wanted], abs=1e-6)
    for pair in zip(frames, wanted, strict=True):
        assert difference(*(preprocess(each.shrunk_for(RECIPE), RECIPE) for each in pair)).mean() < 3


def is_nv12(frame):
    return frame._content.format.name == "nv12"


def test_a_file_arrives_in_nv12_and_with_its_own_times(video):
    frames = list(jetson.read_file(video))
    assert all(map(is_nv12, frames))
    assert difference(frames[-1].image, list(read_frames(video))[-1].image).mean() < 1
    assert_same_video(frames, video)


@pytest.mark.parametrize(
    ("decoder", "reason", "in_hardware"),
    [
        ("nvv4l2decoder", "has no element nvv4l2decoder", 0),
        ("jpegdec", "hardware: ", 0),
        ("vp9dec ! videobalance brightness=0.06", "grey levels from FFmpeg's", 0),
        ("vp9dec ! identity eos-after=4", "it gave 3 of 8 frames", 3),
    ],
)
def test_ffmpeg_takes_over_and_no_frame_is_lost(decoder, reason, in_hardware, video, monkeypatch):
    monkeypatch.setattr(jetson, "DECODER", decoder)
    with pytest.warns(VitexportWarning, match=reason):
        frames = list(jetson.read_file(video))
    assert sum(map(is_nv12, frames)) == in_hardware
    assert_same_video(frames, video)


def test_a_rotated_file_is_left_to_ffmpeg(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [blobs(0, (320, 240))], "libx264", matrix=(90,))
    with pytest.warns(VitexportWarning, match="rotated"):
        assert_same_video(list(jetson.read_file(path)), path)


def test_a_cut_off_file_is_left_to_ffmpeg_which_names_the_loss(video):
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    losses = []
    with pytest.warns(VitexportWarning, match="it is damaged"):
        frames = list(jetson.read_file(video, None, losses.append))
    assert f"breaks off after {len(frames)} frames" in losses[-1]


def test_predict_uses_it_unless_told_otherwise(video, vit_bundle, monkeypatch, tmp_path):
    with vitexport.load(vit_bundle) as model:
        fast, exact = (list(model.stream(video, decode=each)) for each in ("auto", "exact"))
        assert [each.top[0].score for each in fast] == pytest.approx(
            [each.top[0].score for each in exact], rel=0.1
        )
        assert len(list(model.stream(video, annotate=tmp_path / "out.mp4"))) == len(TIMES)
        monkeypatch.setattr(jetson, "DECODER", "nvv4l2decoder")
        assert list(model.stream(video, decode="exact")) == exact
        with pytest.warns(VitexportWarning, match="FFmpeg decodes"):
            assert len(list(model.stream(video))) == len(TIMES)


def test_rtsp(monkeypatch, vit_bundle):
    monkeypatch.setattr(jetson, "DECODER", "openh264dec")
    with closing(RtspCamera()) as camera:
        reader = jetson.RtspReader(parse_camera(camera.url), None, lambda: None)
        with closing(reader.connect(5)) as frames:
            assert list(map(is_nv12, islice(frames, 3))) == [True] * 3

        monkeypatch.setattr(jetson, "DECODER", "nvv4l2decoder")
        with (
            vitexport.load(vit_bundle) as model,
            pytest.warns(VitexportWarning, match="FFmpeg decodes") as notes,
        ):
            assert all(each.top for each in model.stream(camera.url, duration=0.2))
    assert len(notes) == 1 and "w0rd" not in str(notes[0].message)


@pytest.mark.parametrize(("flip", "size"), [(0, (720, 1280)), (1, (1280, 720))])
def test_a_csi_camera_gives_nv12(flip, size):
    text = " ".join(parse_camera(f"csi://0?flip={flip}").pipeline)
    for real, fake in {
        "nvarguscamerasrc sensor-id=0": "videotestsrc num-buffers=1",
        "(memory:NVMM)": "",
        f"nvvidconv flip-method={flip}": "videoconvert ! videoscale add-borders=false",
    }.items():
        assert real in text
        text = text.replace(real, fake)
    assert [(it.size, is_nv12(it)) for it in read_pipeline(parse_camera(f"gst:{text}"), 5)] == [(size, True)]
