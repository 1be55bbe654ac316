"""The TensorRT runner, on the stand-in of tests/support/standin.py."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vitexport
from tests.support import standin
from tests.support.graphs import assert_same
from vitexport import GateError, InputError, MachineError


@pytest.fixture
def built(bundle, standin_gpu):
    return vitexport.build_engine(bundle, precision="fp32").bundle


def test_auto_takes_the_engine_and_threads_get_their_own_answers(built, standin_gpu):
    inputs, wanted = built.references()
    with vitexport.load(built) as model, ThreadPoolExecutor(8) as pool:
        assert (model.backend, model.precision) == ("tensorrt", "fp32")
        assert_same(np.concatenate(list(pool.map(model.run, inputs[:, None]))), wanted)
    assert (standin_gpu.memory, standin_gpu.streams) == ({}, {})
    with pytest.raises(InputError, match="closed"):
        model.run(inputs)


def test_a_forgotten_model_frees_its_memory(built, standin_gpu):
    model = vitexport.load(built)
    assert len(standin_gpu.memory) == 4
    del model
    assert standin_gpu.memory == {}


def test_a_precision_without_an_engine_runs_on_the_cpu_only_under_auto(built):
    assert vitexport.load(built, precision="int8").backend == "cpu"
    with pytest.raises(InputError, match=r"no int8 engine.*vitexport trt .* --int8"):
        vitexport.load(built, precision="int8", backend="tensorrt")


def test_without_a_gpu_tensorrt_is_refused_not_replaced(built, standin_gpu):
    standin_gpu.status, standin_gpu.driver = standin.Status.cudaErrorInsufficientDriver, 0
    assert vitexport.load(built).backend == "cpu"
    with pytest.raises(MachineError, match="needs an NVIDIA GPU"):
        vitexport.load(built, backend="tensorrt")


@pytest.mark.parametrize("step", ["allocate", "deserialize", "start", "bind"])
def test_a_failed_start_says_why_and_leaks_nothing(step, built, standin_gpu):
    standin_gpu.failing = {step}
    with pytest.raises(vitexport.VitexportError, match=f"refuses to {step}|cudaErrorMemoryAllocation"):
        vitexport.load(built)
    assert (standin_gpu.memory, standin_gpu.streams) == ({}, {})


def test_a_failed_run_never_returns_the_previous_answer(built, standin_gpu):
    model, inputs = vitexport.load(built), built.references()[0]
    model.run(inputs[:1])
    standin_gpu.failing = {"execute"}
    with pytest.raises(MachineError, match="refuses to execute"):
        model.run(inputs[1:2])


@pytest.mark.parametrize("fault", ["version", "gpu", "file", "json", "source"])
def test_an_engine_that_does_not_belong_here_gets_the_rebuild_command(fault, built, standin_gpu, monkeypatch):
    engine, manifest = built.path / "engines/fp32.engine", built.path / "engines/fp32.json"
    match fault:
        case "version":
            monkeypatch.setitem(sys.modules, "tensorrt", standin.tensorrt_module(standin_gpu, "10.7.0"))
            message = r"built with TensorRT 10\.3\.0 .* this is TensorRT 10\.7\.0"
        case "gpu":
            standin_gpu.capability, message = (11, 0), r"SM 8\.7.*SM 11\.0"
        case "file":
            shutil.copy(built.path / "fp16.onnx", engine)
            message = "is damaged"
        case "json":
            manifest.unlink()
            message = "no readable JSON"
        case "source":
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source_sha256": "0"}))
            message = "built from another fp32.onnx"
    with pytest.raises(InputError, match=f"{message}.*vitexport trt .* --fp32"):
        vitexport.load(built)


def test_an_unverified_engine_is_checked_when_it_first_meets_a_gpu(built, standin_gpu):
    manifest = built.path / "engines/fp32.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"verified": False}))
    assert vitexport.load(built).backend == "tensorrt"
    standin_gpu.spoil = np.negative
    with pytest.raises(GateError, match="drifts"):
        vitexport.load(built)
