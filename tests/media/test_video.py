import av
import numpy as np
import pytest

from tests.support.pictures import blobs, difference, write_video
from vitexport import InputError, VitexportWarning
from vitexport.media.video import Index, read_frames

IMAGES = [blobs(seed) for seed in range(4)]
pytestmark = pytest.mark.filterwarnings("error::vitexport.VitexportWarning")


@pytest.mark.parametrize(
    ("name", "pixels"), [("a.mp4", "yuv420p"), ("a.mkv", "yuv420p10le"), ("rtsp:a [1].ts", "yuv420p")]
)
def test_every_frame_with_its_true_time(name, pixels, tmp_path, monkeypatch):
    write_video(tmp_path / name, IMAGES, milliseconds=[0, 40, 80, 500], pixels=pixels)
    monkeypatch.chdir(tmp_path)
    frames = list(read_frames((tmp_path / name).relative_to(tmp_path)))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.5])
    assert max(difference(frame.image, image).mean() for frame, image in zip(frames, IMAGES, strict=True)) < 4


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phones_rotation_is_applied(degrees, tmp_path):
    on_its_side = IMAGES[0].rotate(-degrees, expand=True)
    (frame,) = read_frames(write_video(tmp_path / "a.mp4", [on_its_side], rotation=degrees))
    assert difference(frame.image, IMAGES[0]).mean() < 4


def test_a_cut_off_file_gives_what_it_has_with_a_warning(tmp_path):
    path = write_video(tmp_path / "a.mkv", IMAGES * 20)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(VitexportWarning, match="breaks off"):
        assert 0 < len(list(read_frames(path))) < 80


def test_files_without_frames(tmp_path):
    with av.open(str(tmp_path / "sound.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
    (tmp_path / "empty.mp4").touch()
    for name, message in (
        ("sound.mkv", "no video stream"),
        ("empty.mp4", "cannot be read"),
        ("absent.mp4", "No such file"),
    ):
        with pytest.raises(InputError, match=message):
            list(read_frames(tmp_path / name))


@pytest.mark.parametrize(("name", "count"), [("book.mkv", 109), ("walk.mkv", 89)])
def test_real_clips_that_state_no_frame_count(name, count, shared):
    assert sum(1 for _ in read_frames(shared / "video" / name)) == count


def test_odd_sizes(tmp_path):
    image = blobs(0, (97, 81))
    (frame,) = read_frames(write_video(tmp_path / "a.mkv", [image], pixels="yuv444p"))
    assert difference(frame.image, image).mean() < 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
def test_a_clip_from_far_into_a_file_has_the_very_frames(name, tmp_path):
    images = [blobs(seed, (32, 32)) for seed in range(300)]
    path = write_video(tmp_path / name, images, options={"bf": "3", "g": "40", "sc_threshold": "0"})
    frames, index = list(read_frames(path)), Index(path)
    assert index.count == len(frames) == 300
    for start in (0, 99, 120, 157, 239, 295):
        got, wanted = index.read(start, 4, 2), frames[start : start + 8 : 2]
        assert [(each.time, each.image) for each in got] == [
            (pytest.approx(each.time), each.image) for each in wanted
        ]
