"""A factorised encoder on files and cameras: sliding clips, views, and streaming in every back end."""

import json
import shutil
import tracemalloc
import warnings
from itertools import pairwise

import numpy as np
import pytest
import tritonclient.http as triton

import vitexport
from tests.support import scenic
from tests.support.cameras import need_gstreamer
from tests.support.client import Client
from tests.support.drawing import blobs, difference, write_video, write_with_sound
from tests.support.graphs import assert_same, normal
from tests.support.loading import pipeline_of
from tests.support.plans import assert_sound_plan
from tests.support.triton import parse_config
from vitexport import InputError, VitexportWarning
from vitexport.backends.cpu import CpuRunner
from vitexport.media.video.reading import read_frames

TREE = scenic.parameters("encoder", depths=(2, 2))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, videos):
    """Eight frames, two apart. Shared, so never changed."""
    folder = tmp_path_factory.mktemp("encoder")
    (folder / "checkpoint").write_bytes(scenic.checkpoint(TREE))
    options = {"checkpoint": folder / "checkpoint", "fp16": True, "int8": True, "calib": videos}
    return vitexport.export("tiny_vivit_encoder", output=folder / "bundle", **options)


@pytest.fixture(scope="module")
def model(encoder):
    return vitexport.load(encoder, threads=1)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """41 frames at 10 fps."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", [blobs(seed) for seed in range(41)])


@pytest.fixture(scope="module")
def frames(video):
    return np.stack([frame.image for frame in read_frames(video)])


def assert_scores(prediction, logits):
    scores = np.array([each.score for each in sorted(prediction.top, key=lambda each: each.index)])
    assert np.ptp(np.log(scores) - logits) < 1e-4


def test_whole_and_streaming_it_is_the_reference(encoder, model):
    clip, whole = normal(8, 3, 64, 64), vitexport.load(encoder, streaming=False)
    assert "fp32-spatial.onnx" in model.how and "fp32.onnx" in whole.how
    for each in (model, whole):
        assert_same(each.run(clip[None])[0], scenic.logits("encoder", TREE, clip))


@pytest.mark.parametrize(
    ("options", "starts", "stride"),
    [
        ({}, [0, 4, 8, 12, 16, 20, 24, 26], 2),
        ({"hop": 3}, [0, 6, 12, 18, 24, 26], 2),
        ({"every": 2}, [0, 8, 12], 4),
    ],
)
def test_streaming_gives_each_clips_own_logits(options, starts, stride, encoder, model, video, frames):
    whole, answers = vitexport.load(encoder, streaming=False), list(model.stream(video, top=10, **options))
    assert [(each.time, each.end) for each in answers] == [
        pytest.approx((start / 10, (start + 7 * stride) / 10)) for start in starts
    ]
    for answer, start in zip(answers, starts, strict=True):
        assert_scores(answer, whole.run(whole.preprocess(frames[start::stride][:8])[None])[0])


def test_a_new_window_encodes_one_time_step(model, video, monkeypatch):
    shapes, infer = [], CpuRunner.infer
    monkeypatch.setattr(
        CpuRunner,
        "infer",
        lambda self, feeds: shapes.extend(map(np.shape, feeds.values())) or infer(self, feeds),
    )
    list(model.stream(video, duration=3.9))
    step, vectors = (1, 2, 3, 64, 64), (1, 4, 64)
    assert shapes == [*[step] * 4, vectors, *[step, vectors] * 6]


def test_views_are_the_mean_of_the_logits_of_clips_and_crops(model, tmp_path):
    # 73 is the short side for a crop of 64, so nothing is resized.
    path = write_video(tmp_path / "a.mkv", [blobs(seed, (100, 73)) for seed in range(24)], pixels="yuv444p")
    pixels = np.stack([frame.image for frame in read_frames(path)]).transpose(0, 3, 1, 2) / 127.5 - 1
    views = [
        pixels[start::2, :, 4:68, left : left + 64][:8] for start in (0, 3, 6, 9) for left in (0, 18, 36)
    ]
    wanted = model.run(np.stack(views).astype(np.float32)).mean(axis=0)
    assert_scores(model.predict(path, top=10, views="4x3"), wanted)
    (streamed,) = model.stream(path, top=10, views="4x3")
    assert_scores(streamed, wanted)
    assert streamed.time is None


@pytest.mark.parametrize("count", [1, 5, 14])
def test_a_short_video_holds_its_last_frame(count, model, tmp_path):
    path = write_video(tmp_path / "a.mp4", [blobs(seed) for seed in range(count)])
    taken = [frame.image for frame in read_frames(path)][::2]
    wanted = model.run(model.preprocess(np.stack([*taken, *taken[-1:] * 8][:8]))[None])[0]
    for answer in (lambda: model.predict(path, top=10), lambda: next(model.stream(path, top=10))):
        with pytest.warns(VitexportWarning, match=f"fills only {len(taken)} of a clip's 8 frames"):
            assert_scores(answer(), wanted)


def test_bad_files_among_good_ones(cli, encoder, video, tmp_path):
    (tmp_path / "empty.mp4").touch()
    cut = write_with_sound(tmp_path / "cut.mkv")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    outcome = cli("predict", encoder.path, "empty.mp4", "cut.mkv", video, "--json", "--views", "2")
    lines = list(map(json.loads, outcome.out.splitlines()))
    assert [sorted(line) for line in lines] == [["error", "source"], ["source", "top"]] * 2
    assert outcome.code == 2 and "cut.mkv breaks off" in lines[2]["error"]


def test_a_damaged_video_gives_its_frames_and_then_an_error(cli, vit_bundle, model, tmp_path):
    cut = write_with_sound(tmp_path / "cut.mkv")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    outcome = cli("predict", vit_bundle.path, cut, "--json", "--annotate", "out.mp4")
    *frames, last = map(json.loads, outcome.out.splitlines())
    assert outcome.code == 2 and f"breaks off after {len(frames)} frames" in last["error"]
    assert len(list(read_frames(tmp_path / "out.mp4"))) == len(frames) > 10
    *_, clip, last = model.stream(cut)
    assert clip.end >= frames[-2]["time"] and "breaks off" in last.error
    with pytest.warns(VitexportWarning, match="breaks off"):
        assert model.predict(cut).top


def test_memory_does_not_grow_with_the_video(model, tmp_path):
    def peak(count):
        path = write_video(tmp_path / f"{count}.mp4", [blobs(0)] * count)
        tracemalloc.start()
        try:
            assert sum(1 for _ in model.stream(path)) == count // 4 - 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < 1.5 * peak(60)


def test_frames_passed_one_by_one_get_a_note_on_how_to_pass_a_clip(model, photos):
    frames = [blobs(seed) for seed in range(model.frames)]
    with pytest.warns(VitexportWarning, match=r"predict\(np\.stack\(frames\)\)"):
        assert len(model.predict(frames)) == len(frames)
    with pytest.warns(VitexportWarning, match="join them first"):
        list(model.stream(photos / "000.png", photos / "001.png"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.predict([frames, frames]) == [model.predict(np.stack(frames))] * 2


def test_annotating_keeps_every_frame_and_its_time(cli, encoder, tmp_path):
    times = [0, 40, *range(500, 2300, 100)]
    source = write_video(tmp_path / "a.mp4", [blobs(0, (321, 241))] * 20, times, pixels="yuv444p")
    assert cli("predict", encoder.path, source, "--annotate", "new/out.mp4", "--top", 2).code == 0
    written = list(read_frames(tmp_path / "new/out.mp4"))
    assert [round(1000 * frame.time) for frame in written] == times
    for frame in written:
        change = difference(frame.image, blobs(0, (322, 242)))
        assert change[:25, :35].mean() > 20 > 5 > change[60:].mean(), "the labels are in the corner"

    before = source.read_bytes()
    for target in (source, "out.txt", "a.mp4/out.mp4"):
        assert cli("predict", encoder.path, source, "--annotate", target).code == 2
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("sources", "options"),
    [
        (["a.mp4"], {"every": 0}),
        (["a.mp4"], {"hop": 1.5}),
        (["a.mp4"], {"duration": float("nan")}),
        (["a.mp4"], {"views": 2, "hop": 2}),
        (["a.mp4", "b.mp4"], {"annotate": "out.mp4"}),
        (["gst:videotestsrc"], {"views": 2}),
        (["gst:videotestsrc"], {"timeout": 0}),
        (["gst:videotestsrc", "a.mp4"], {}),
    ],
)
def test_options_that_cannot_be_followed(sources, options, model):
    with pytest.raises(InputError):
        next(model.stream(*sources, **options))


@pytest.mark.parametrize("name", ["book.mkv", "walk.mkv", "bottle-detection.mp4", "car-detection.mp4"])
def test_real_clips(name, cli, encoder, shared):
    outcome = cli(
        "predict", encoder.path, shared / "video" / name, "--json", "--every", 4, "--precision", "int8"
    )
    lines = list(map(json.loads, outcome.out.splitlines()))
    times = [frame.time for frame in read_frames(shared / "video" / name)][::8]
    assert (outcome.code, lines[0]["time"], lines[-1]["end"]) == (0, 0, pytest.approx(times[-1], abs=1e-3))
    assert all(before["time"] < after["time"] < before["end"] for before, after in pairwise(lines))


def test_a_camera_gives_clips(model):
    need_gstreamer()
    answers = list(model.stream("gst:videotestsrc num-buffers=24 ! video/x-raw,framerate=60/1"))
    assert sum(1 + each.dropped for each in answers) == 3
    assert all(each.top and each.time < each.end for each in answers)


def test_check_and_bench_cover_the_encoders(cli, encoder, videos):
    for options in ((), ("--data", videos), ("--backend", "openvino", "--precision", "int8")):
        outcome = cli("check", encoder.path, *options, "--json")
        stages = json.loads(outcome.out)["stages"]
        assert outcome.code == 0 and [each["streaming"] for each in stages[-2:]] == [False, True]
    timed = vitexport.bench(encoder, precision="int8", runs=2, data=videos)
    assert (timed.frames, [each.streaming for each in timed.stages]) == (8, [False, True])
    made = encoder.manifest.quantization
    spatial, temporal = (
        made.int8_layers_by_graph.get(it, made.int8_layers) for it in ("spatial", "temporal")
    )
    assert sorted(spatial + temporal) == sorted(made.int8_layers) != []


def test_a_damaged_half_is_found(cli, encoder, tmp_path):
    folder = shutil.copytree(encoder.path, tmp_path / "copy")
    (folder / "int8-temporal.onnx").write_bytes(b"")
    outcome = cli("check", folder, "--precision", "int8")
    assert outcome.code == 2 and "int8-temporal.onnx" in outcome.err


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_engines_build_whole_and_streaming(precision, encoder, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    engine = vitexport.build_engine(shutil.copytree(encoder.path, tmp_path / "copy"), precision=precision)
    built = {path.stem for path in engine.path.parent.glob("*.engine") if path.stat().st_size > 50_000}
    assert built == {precision, f"{precision}-spatial", f"{precision}-temporal"}
    assert_sound_plan("tiny_vivit_encoder", precision, engine.layers)


def test_encoders_stream_on_the_fake_gpu(encoder, model, video, fake_gpu, cli, tmp_path):
    built = shutil.copytree(encoder.path, tmp_path / "copy")
    rows = [line for line in cli("trt", built, "--fp32").out.splitlines() if line.startswith("engines/")]
    assert ["passed" in row for row in rows] == [True] * 3, "the whole model, and each encoder"
    with vitexport.load(built) as on_gpu:
        assert on_gpu.backend == "tensorrt" and "fp32-temporal.engine" in on_gpu.how
        for got, wanted in zip(on_gpu.stream(video), model.stream(video), strict=True):
            assert got.top[0].score == pytest.approx(wanted.top[0].score, abs=1e-5)
    assert fake_gpu.memory == {}


@pytest.mark.parametrize("options", [{}, {"hop": 3}, {"every": 2}])
def test_a_session_gives_the_files_clips_from_one_reused_buffer(options, model, video, frames):
    def captured():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    buffer, session, wanted = (
        np.empty_like(frames[0]),
        model.session(**options),
        list(model.stream(video, **options)),
    )
    pushed = [session.push(frame, number / 10) for number, frame in enumerate(captured())]
    assert not any(pushed[:14])
    got = list(filter(None, pushed))
    assert [each.top for each in got] == [each.top for each in wanted[:-1]]
    assert [each.end for each in got] == pytest.approx([each.end for each in wanted[:-1]])
    assert [each.top for each in model.stream(captured(), **options)] == [each.top for each in wanted]


def test_each_camera_has_its_own_cache_of_time_steps(model, monkeypatch):
    need_gstreamer()
    spatial, steps = pipeline_of(model).runners[0], []
    monkeypatch.setattr(spatial, "infer", lambda step, infer=spatial.infer: steps.append(1) or infer(step))
    camera = "gst:videotestsrc is-live=true num-buffers=40 ! video/x-raw,width=80,height=64,framerate=60/1"
    assert {each.camera for each in model.stream(camera, camera)} == {0, 1}
    assert 0 < len(steps) <= 2 * 10, "no step of four frames is encoded twice"


def test_a_video_is_uploaded(encoder, video):
    with vitexport.serve(encoder, port=0) as server:
        reply = Client(server.url)("/predict?annotate=true", video.read_bytes()).json
    assert reply["top"] == vitexport.load(encoder, streaming=False).predict(video).to_dict()["top"]


def test_each_encoder_is_packed_served_and_checked(encoder, model, cli, tmp_path, monkeypatch):
    for graph in ("spatial", "temporal"):
        assert cli("pack", encoder.path, "--for", "triton", "--graph", graph).code == 0
    spatial, temporal = (
        parse_config((tmp_path / f"triton/bundle-{graph}/config.pbtxt").read_text())
        for graph in ("spatial", "temporal")
    )
    assert (spatial.input[0].dims, temporal.input[0].dims) == ([1, 2, 3, 64, 64], [1, 4, 64])
    assert (spatial.output[0].label_filename, temporal.output[0].label_filename) == ("", "labels.txt")

    def infer(config, values):
        given = triton.InferInput(config.input[0].name, values.shape, "FP32").set_data_from_numpy(values)
        return own.infer(config.name, [given]).as_numpy(config.output[0].name)

    # As a server with cameras loads it.
    monkeypatch.setattr("vitexport.api.serve.load", lambda *_, **__: vitexport.load(encoder, threads=1))
    with (
        vitexport.serve(encoder, port=0) as server,
        triton.InferenceServerClient(Client(server.url).address) as own,
    ):
        clip = normal(8, 3, 64, 64)
        vectors = np.stack([infer(spatial, step[None]) for step in np.split(clip, 4)], axis=1)
        assert_same(infer(temporal, vectors.reshape(1, 4, 64)), model.run(clip[None]))
        report = vitexport.check_pack(tmp_path / "triton/bundle-temporal", url=server.url)
    assert (list(report.checks), report.passed) == (["bundle-spatial and bundle-temporal"], True)
