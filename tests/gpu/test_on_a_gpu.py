"""Real engines on a real GPU: `pytest -m gpu`. It needs the base install and TensorRT, and no network.

The bundle beside this file is a ViT of two blocks with random weights, for uint8 batches of 1 to 4.
"""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import vitexport
from vitexport.backends.choice import open_pipeline
from vitexport.backends.gpu import call, find_gpu
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.library import library_for_building
from vitexport.bundle.reading import open_bundle
from vitexport.bundle.variants import Variant
from vitexport.data.calibration import built_in_photos
from vitexport.extras import has_onnx_tooling
from vitexport.targets import RTX
from vitexport.tasks import task_of
from vitexport.tasks.rows import joined

pytestmark = pytest.mark.gpu

PRECISIONS = ("fp32", "fp16", "int8", "fp8")
BUNDLES = {
    "batched": Path(__file__).with_name("bundle"),
    "fixed": Path(__file__).parents[1] / "bundle/format_1",
    "detector": Path(__file__).parents[1] / "bundle/format_3",
}


def pytest_generate_tests(metafunc):
    own = metafunc.config.getoption("--bundle")
    bundles = BUNDLES | ({"yours": own} if own else {})
    metafunc.parametrize("source", bundles.values(), ids=bundles, scope="module")


@pytest.fixture(scope="module")
def bundle(source, tmp_path_factory):
    if find_gpu() is None:
        pytest.skip("there is no GPU here")
    folder = tmp_path_factory.mktemp("gpu") / "bundle"
    yield open_bundle(shutil.copytree(open_bundle(source), folder, ignore=shutil.ignore_patterns("engines")))
    shutil.rmtree(folder)


@cache
def _built(path, precision):
    """A failure is remembered too, since a build may take minutes."""
    try:
        return vitexport.build_engine(path, precision=precision, retry=False)
    except vitexport.VitexportError as error:
        return error


def engine(bundle, precision):
    if precision not in bundle.manifest.precisions:
        pytest.skip(f"the bundle has no {precision}")
    if precision == "fp8" and library_for_building().target(find_gpu()).lacks_fp8:
        pytest.skip("this GPU has no FP8")
    if precision == "int8" and bundle.manifest.has_fp16_scales and not has_onnx_tooling():
        pytest.skip("its INT8 has FP16 scales, and the tools that rewrite it are not here")
    if isinstance(built := _built(bundle.path, precision), Exception):
        raise built
    return built


def load(bundle):
    engine(bundle, "fp32")
    return vitexport.load(bundle, precision="fp32", backend="tensorrt")


def assert_close(bundle, got, wanted):
    got = task_of(bundle.manifest).flat.thin(joined(got.values()) if isinstance(got, dict) else got)
    assert np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max()


def describe(built):
    return f"cosine {built.check.cosine:.6f}, noise {built.check.noise:.4f}. {built.layers}"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_engine_agrees_with_pytorch(precision, bundle, record_property):
    built = engine(bundle, precision)
    record_property("figures", describe(built))
    assert built.verified and vitexport.check(bundle, precision=precision, backend="tensorrt").passed


def test_a_frames_engine_agrees_with_the_exact_path(bundle, tmp_path, record_property):
    engine(bundle, "fp16")
    built = vitexport.build_engine(shutil.copytree(bundle, tmp_path / "copy"), frame="1920x1080")
    check = built.checks["engines/fp16-frame-1920x1080.engine"]
    record_property("figures", check.basis)
    assert check.passed


def test_the_inspector_is_understood(bundle):
    assert "fp32" in engine(bundle, "fp32").layers.products


def test_every_batch_size_plain_and_replayed(bundle, record_property):
    inputs, wanted = bundle.references()
    with load(bundle) as model:
        record_property("figures", model.how)
        for size in (1, 3, 4, 2, 1):
            for start in range(3):
                assert_close(bundle, model.run(inputs[start : start + size]), wanted[start : start + size])
        assert "CUDA graph" in model.how or library_for_building().name == RTX


def test_batches_that_overlap(bundle):
    inputs, wanted = bundle.references()
    engine(bundle, "fp32")
    with open_pipeline(bundle, RunSpec(Variant("fp32"), "tensorrt")) as runner:
        for size in {1, runner.input.batches[-1]}:
            places = [np.arange(start, start + size) % len(inputs) for start in range(20)]
            waits = [runner.start(inputs[each]) for each in places]
            for each, wait in zip(places, waits, strict=True):
                assert_close(bundle, wait(), wanted[each])


def test_eight_threads_get_the_serial_results(bundle):
    inputs, wanted = bundle.references()
    with load(bundle) as model, ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(lambda _: model.run(inputs[:3]), range(16)):
            assert_close(bundle, outputs, wanted[:3])


def test_loading_again_and_again_leaks_no_memory(bundle, record_property):
    free = []
    for _ in range(12):
        load(bundle).close()
        free.append(call("cudaMemGetInfo"))
    # The median, since on a Jetson every other program shares this memory.
    lost = np.median(np.diff(free[:1:-1]))
    record_property("figures", f"{lost / 1e6:.2f} MB lost a load")
    assert lost < 1e6


def test_a_pickle_runs_in_another_process_which_exits_cleanly(bundle):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).predict(sys.argv[1]).top[0].index)"
    photo = built_in_photos()[0]
    with load(bundle) as model:
        if not model.predict(photo).top:
            pytest.skip("the model is no classifier")
        child = subprocess.run(
            [sys.executable, "-c", program, photo], input=pickle.dumps(model), capture_output=True
        )
        assert (child.returncode, child.stderr) == (0, b"")
        assert int(child.stdout) == model.predict(photo).top[0].index


def test_a_cut_off_engine_is_refused(bundle):
    path = engine(bundle, "fp32").path
    plan = path.read_bytes()
    try:
        path.write_bytes(plan[: len(plan) // 2])
        with pytest.raises(vitexport.InputError, match="Rebuild it here: `build_engine"):
            load(bundle)
    finally:
        path.write_bytes(plan)


def test_speed(bundle, record_property):
    """It reports the times, and asks only that each engine has one."""
    built = [
        each for each in bundle.manifest.precisions if not isinstance(_built(bundle.path, each), Exception)
    ]
    report = vitexport.bench(bundle, backend="tensorrt", runs=20)
    stages = [each for each in report.stages if not each.streaming]
    times = ", ".join(f"{each.precision} {each.p50_ms:.2f} ms" for each in stages)
    record_property("figures", f"{times}; {report.conditions}")
    assert [each.precision for each in stages] == built


def test_weak_typing(bundle, tmp_path, record_property):
    if not library_for_building().has_weak_typing or "fp16" not in bundle.manifest.precisions:
        pytest.skip("it needs TensorRT 10, and FP16")
    built = vitexport.build_engine(shutil.copytree(bundle, tmp_path / "copy"), weak_typing=True)
    record_property("figures", describe(built))
    assert built.verified
    shutil.rmtree(built.bundle)


def test_onnx_runtimes_cuda_provider(bundle, record_property):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    report = vitexport.check(bundle, backend="cuda")
    record_property("figures", "; ".join(each.how for each in report.stages))
    assert report.passed
