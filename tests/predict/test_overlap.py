"""On the fake GPU: uploading a batch while another runs, batching a camera's frames, and timing the path."""

import json
import shutil
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support.cameras import need_gstreamer
from tests.support.drawing import blobs, write_clip
from vitexport import InputError, MachineError
from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle.reading import open_bundle
from vitexport.bundle.variants import FP32
from vitexport.verify.whole_path import slowest_step

CAMERA = "gst:videotestsrc is-live=true pattern=ball ! video/x-raw,width=160,height=120,framerate=30/1"


@pytest.fixture
def built(fake_gpu, tmp_path):
    """For batches of 1 to 4."""
    source = shutil.copytree(Path(__file__).parents[1] / "gpu/bundle", tmp_path / "built")
    vitexport.build_engine(source, precision="fp32")
    return open_bundle(source)


@pytest.fixture
def video(tmp_path):
    return write_clip(tmp_path / "a.mp4", [blobs(seed) for seed in range(22)], "libx264")


def test_a_batch_is_uploaded_before_the_last_has_run(built, fake_gpu):
    inputs, wanted = built.references()
    with open_pipeline(built, RunSpec(FP32, "tensorrt")) as runner:
        first = runner.start(inputs[:1])
        seen = []

        def while_it_runs(logits):
            on_gpu = (buffer for kind, buffer in fake_gpu.memory.values() if kind == "device")
            seen.append(any(each.tobytes().startswith(inputs[1].tobytes()) for each in on_gpu))
            return logits

        fake_gpu.spoil = while_it_runs
        second = runner.start(inputs[1:2])
        assert seen == [True]
        assert np.allclose([second()["logits"][0], first()["logits"][0]], wanted[1::-1], atol=1e-4)
        runner.start(inputs[2:3])
    fake_gpu.assert_clean()


def test_a_video_gives_the_cpus_results_even_between_other_calls(built, fake_gpu, video):
    with vitexport.load(built, backend="cpu") as cpu, vitexport.load(built, backend="tensorrt") as gpu:
        fake_gpu.profiles_run.clear()
        for number, (got, wanted) in enumerate(zip(gpu.stream(video), cpu.stream(video), strict=True)):
            assert (got.time, got.top[0].score) == (wanted.time, pytest.approx(wanted.top[0].score, abs=1e-5))
            if number == 9:
                assert gpu.predict(blobs(0)).top[0].index == cpu.predict(blobs(0)).top[0].index
    assert fake_gpu.profiles_run[0][0] == 4
    fake_gpu.assert_clean()


def test_a_fault_in_flight_is_an_error_and_never_an_old_result(built, fake_gpu):
    with open_pipeline(built, RunSpec(FP32, "tensorrt")) as runner:
        wait = runner.start(built.references()[0][:1])
        fake_gpu.failing.add("kernel")
        for _ in range(2):
            with pytest.raises(MachineError):
                wait()
        fake_gpu.failing.clear()


def test_frames_that_wait_are_batched_and_not_dropped(built, fake_gpu):
    need_gstreamer()
    with vitexport.load(built, backend="tensorrt") as model, closing(model.stream(CAMERA)) as stream:
        first = next(stream)
        while fake_gpu.profiles_run[-1][0] != 4:
            time.sleep(0.3)
            oldest = next(stream)
        others = list(islice(stream, 3))
    assert oldest.time > first.time and [each.dropped for each in others] == [0, 0, 0]


def test_bench_names_the_slowest_step(built, fake_gpu, video, cli):
    fake_gpu.spoil = lambda logits: time.sleep(0.03) or logits
    (stage,) = json.loads(cli("bench", built.path, "--input", video, "--runs", 2, "--json").out)["stages"]
    path = stage["whole_path"]
    assert (path["slowest"], path["results"], list(path["steps_ms"])) == (
        "inference",
        8,
        ["decode", "preprocess", "inference"],
    )
    assert path["steps_ms"]["inference"] >= 30 and 30 <= path["latency_p50_ms"] <= path["latency_p95_ms"]
    assert path["results_per_second"] > 0


@pytest.mark.parametrize(
    ("times", "slowest"),
    [((33, 5, 3, 20), "camera"), ((50, 49, 3, 5), "decode"), ((33, 5, 19, 18), "preprocess")],
)
def test_the_camera_is_slowest_only_if_all_else_keeps_up(times, slowest):
    assert (
        slowest_step(dict(zip(("camera", "decode", "preprocess", "inference"), times, strict=True)))
        == slowest
    )


def test_bench_on_a_camera(vit_bundle, cli):
    need_gstreamer()
    outcome = cli("bench", vit_bundle.path, "--input", CAMERA, "--runs", 5, "--precision", "fp32")
    assert outcome.code == 0 and "camera ms  decode ms" in outcome.out and "slowest step" in outcome.out


def test_bench_refuses_what_it_cannot_time(vit_bundle, photos, tmp_path):
    with pytest.raises(InputError, match="not a video or a camera"):
        vitexport.bench(vit_bundle, input=photos / "000.png")
    with pytest.raises(InputError, match="too few to time"):
        vitexport.bench(vit_bundle, input=write_clip(tmp_path / "a.mp4", [blobs(0)] * 2, "libx264"), runs=1)
