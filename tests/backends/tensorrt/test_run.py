"""The TensorRT runner, on the fake of tests/support/fakes."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support import fakes
from tests.support.graphs import assert_same
from vitexport import GateError, InputError, MachineError, VitexportWarning
from vitexport.bundle.reading import sha256

RANGED = Path(__file__).parents[2] / "gpu/bundle"


@pytest.fixture
def built(bundle, fake_gpu):
    return vitexport.build_engine(bundle, precision="fp32").bundle


@pytest.fixture
def ranged(tmp_path, fake_gpu):
    return vitexport.build_engine(shutil.copytree(RANGED, tmp_path / "ranged"), precision="fp32").bundle


def test_both_ends_of_a_batch_range_run_kernels_tuned_for_them(ranged, fake_gpu):
    assert fake_gpu.builds[0].profiles == [(1, 4, 4), (1, 1, 1)]
    inputs, wanted = ranged.references()
    with vitexport.load(ranged) as model:
        for size in (1, 4, 4, 1, 1, 2):
            assert_same(model.run(inputs[:size]), wanted[:size])
    assert set(fake_gpu.profiles_run) == {(1, 1), (2, 0), (4, 0)}
    fake_gpu.assert_clean()


def test_auto_takes_the_engine_and_threads_get_their_own_outputs(built, fake_gpu):
    inputs, wanted = built.references()
    with vitexport.load(built) as model, ThreadPoolExecutor(8) as pool:
        assert (model.backend, model.precision) == ("tensorrt", "fp32")
        assert_same(np.concatenate(list(pool.map(model.run, inputs[:, None]))), wanted)
    fake_gpu.assert_clean()
    with pytest.raises(InputError, match="closed"):
        model.run(inputs)


def test_a_forgotten_model_frees_its_memory(built, fake_gpu):
    model = vitexport.load(built)
    assert len(fake_gpu.memory) == 4
    del model
    assert fake_gpu.memory == {}


def test_a_precision_without_an_engine_runs_on_the_cpu_only_under_auto(built):
    assert vitexport.load(built, precision="int8").backend == "cpu"
    with pytest.raises(InputError, match=r"no int8 engine.*build_engine.*precision='int8'"):
        vitexport.load(built, precision="int8", backend="tensorrt")


def test_an_engine_that_came_along_from_another_machine_is_passed_over(built):
    vitexport.build_engine(built, precision="fp16")
    beside = built.path / "engines/fp32.json"
    beside.write_text(json.dumps(json.loads(beside.read_text()) | {"version": "10.0.1"}))
    with pytest.warns(VitexportWarning, match=r"fp32.engine is passed over.*10\.0\.1"):
        assert vitexport.load(built).precision == "fp16"
    with pytest.raises(InputError, match="for another machine"):
        vitexport.load(built, precision="fp32")


def test_without_a_gpu_tensorrt_is_refused_not_replaced(built, fake_gpu):
    fake_gpu.status, fake_gpu.driver = fakes.Status.cudaErrorInsufficientDriver, 0
    assert vitexport.load(built).backend == "cpu"
    with pytest.raises(MachineError, match="needs an NVIDIA GPU"):
        vitexport.load(built, backend="tensorrt")


@pytest.mark.parametrize("step", ["allocate", "deserialize", "start", "bind"])
def test_a_failed_start_says_why_and_leaks_nothing(step, built, fake_gpu):
    fake_gpu.failing = {step}
    with pytest.raises(vitexport.VitexportError, match=f"refuses to {step}|cudaErrorMemoryAllocation"):
        vitexport.load(built)
    fake_gpu.assert_clean()


@pytest.mark.parametrize("step", ["resize", "execute", "cudaMemcpyAsync", "cudaGraphLaunch", "kernel"])
def test_a_failed_run_never_returns_the_previous_output(step, ranged, fake_gpu):
    (inputs, wanted), size = ranged.references(), 1 if step == "cudaGraphLaunch" else 2
    with vitexport.load(ranged) as model:
        model.run(inputs[:1])
        fake_gpu.failing = {step}
        with pytest.raises(MachineError, match=f"refuses to {step}|{step} failed|IllegalAddress"):
            model.run(inputs[1 : 1 + size])
        fake_gpu.failing = set()
        assert_same(model.run(inputs[1 : 1 + size]), wanted[1 : 1 + size])
    fake_gpu.assert_clean()


def test_after_loading_a_run_is_one_upload_and_one_launch_and_allocates_nothing(built, fake_gpu):
    inputs, wanted = built.references()
    with vitexport.load(built) as model:
        fake_gpu.calls.clear()
        assert_same(model.run(inputs), wanted)
        assert fake_gpu.calls == {"cudaMemcpyAsync": 12, "cudaGraphLaunch": 12, "cudaStreamSynchronize": 12}
        assert model.how.endswith("as a CUDA graph")
        fake_gpu.released.clear()
    assert fake_gpu.released == ["graph", "context", "engine", "runtime", *["memory"] * 4]


@pytest.mark.parametrize(
    "step",
    [
        "cudaStreamBeginCapture",
        "capture",
        "end a capture",
        "cudaGraphInstantiateWithFlags",
        "cudaGraphLaunch",
        "record",
    ],
)
def test_without_a_working_graph_it_runs_plainly_and_says_so(step, built, fake_gpu):
    fake_gpu.failing, (inputs, wanted) = {step}, built.references()
    with (
        pytest.warns(VitexportWarning, match="without a CUDA graph") as notes,
        vitexport.load(built) as model,
    ):
        assert_same(model.run(inputs), wanted)
    assert (len(notes), "graph" in model.how) == (1, False)
    fake_gpu.assert_clean()


@pytest.mark.parametrize("version", ["10.3.0", "11.1.0", "1.7.1"])
def test_any_run_of_batch_sizes_from_eight_threads(version, tmp_path, monkeypatch):
    gpu = fakes.install(monkeypatch, version)
    bundle = vitexport.build_engine(shutil.copytree(RANGED, tmp_path / "b"), precision="fp32").bundle
    (inputs, wanted), random = bundle.references(), np.random.default_rng(0)
    picks = [random.choice(12, size) for size in random.integers(1, 10, 20).repeat(3)]
    with vitexport.load(bundle) as model, ThreadPoolExecutor(8) as pool:
        results = [model.run(inputs[each]) for each in picks]
        results += pool.map(lambda each: model.run(inputs[each]), picks)
    assert_same(np.concatenate(results), wanted[np.concatenate(picks * 2)])
    own_graphs, its_graphs = gpu.calls["cudaGraphLaunch"] > 20, gpu.calls["WHOLE_GRAPH_CAPTURE"] > 0
    assert (own_graphs, its_graphs) == (version != "1.7.1", version == "1.7.1")
    gpu.assert_clean()


def test_an_engine_with_other_tensors_never_gets_our_buffers(built, ranged, fake_gpu):
    engine, manifest = built.path / "engines/fp32.engine", built.path / "engines/fp32.json"
    shutil.copy(ranged.path / "engines/fp32.engine", engine)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sha256": sha256(engine)}))
    with pytest.raises(InputError, match="does not have the bundle's inputs and outputs"):
        vitexport.load(built)
    fake_gpu.assert_clean()


@pytest.mark.parametrize("fault", ["version", "gpu", "file", "empty", "json", "source"])
def test_an_engine_that_does_not_belong_here_gets_the_rebuild_command(fault, built, fake_gpu, monkeypatch):
    engine, manifest = built.path / "engines/fp32.engine", built.path / "engines/fp32.json"
    match fault:
        case "version":
            monkeypatch.setitem(sys.modules, "tensorrt", fakes.tensorrt_module(fake_gpu, "10.7.0"))
            message = r"built with TensorRT 10\.3\.0 .* this is TensorRT 10\.7\.0"
        case "gpu":
            fake_gpu.capability, message = (11, 0), r"SM 8\.7.*SM 11\.0"
        case "file":
            shutil.copy(built.path / "fp16.onnx", engine)
            message = "is damaged, or is not the engine that was built"
        case "empty":
            engine.write_bytes(b"")
            message = "is damaged"
        case "json":
            manifest.unlink()
            message = "no readable JSON"
        case "source":
            manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"source_sha256": "0"}))
            message = "built from another fp32.onnx"
    with pytest.raises(InputError, match=f"{message}.*build_engine.*precision='fp32'"):
        vitexport.load(built)


def test_an_unverified_engine_is_checked_when_it_first_meets_a_gpu(built, fake_gpu):
    manifest = built.path / "engines/fp32.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"verified": False}))
    assert vitexport.load(built).backend == "tensorrt"
    fake_gpu.spoil = np.negative
    with pytest.raises(GateError, match="drifts"):
        vitexport.load(built)
