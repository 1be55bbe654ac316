"""Tensors that stay on the GPU, between graphs and between calls."""

import shutil

import numpy as np
import pytest

import vitexport
from tests.support import tiny
from tests.support.graphs import assert_same
from vitexport import InputError
from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.cuda import Buffer, DeviceArray
from vitexport.bundle.variants import FP32

STREAMING = RunSpec(FP32, "tensorrt", pipeline="streaming")


@pytest.fixture
def built(exported_once, fake_gpu, tmp_path):
    bundle = exported_once("vivit", tiny.VIVITS["encoder"], random_weights=True)
    return vitexport.build_engine(shutil.copytree(bundle, tmp_path / "copy"), precision="fp32").bundle


def test_time_steps_never_come_to_the_host_and_their_memory_is_used_again(built, fake_gpu, monkeypatch):
    frames = list(np.concatenate(built.references()[0]))
    with open_pipeline(built, STREAMING) as gpu, open_pipeline(built, RunSpec(FP32)) as whole:
        monkeypatch.setattr(DeviceArray, "__array__", None)
        monkeypatch.setattr(Buffer, "download", None)  # The temporal encoder's own is in its CUDA graph.
        run, allocated = gpu.new_state().run, []
        for first in range(0, len(frames) - 8, 2):
            clip = frames[first : first + 8]
            assert_same(run(clip, 0)["logits"], whole.run([clip])["logits"][0], 1e-4)
            allocated.append(fake_gpu.calls["cudaMalloc"])
        assert len(set(allocated)) == 1
    fake_gpu.assert_clean()


def test_one_outlasts_later_runs_but_not_its_engine(built, fake_gpu):
    steps = built.references()[0][:2, None, :2]
    with (
        open_pipeline(built, STREAMING) as gpu,
        open_pipeline(built, RunSpec(FP32, pipeline="streaming")) as cpu,
    ):
        kept = [gpu.runners[0].infer({"input": each})["logits"] for each in steps]
        for vector, step in zip(kept, steps, strict=True):
            assert isinstance(vector, DeviceArray)
            assert_same(np.asarray(vector), cpu.runners[0].infer({"input": step})["logits"], 1e-4)
    with pytest.raises(InputError, match="closed"):
        np.asarray(kept[0])
    fake_gpu.assert_clean()
