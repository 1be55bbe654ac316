"""The paths that need a GPU, on the stand-in of tests/support/standin.py."""

import json
import signal
import sys

import pytest

import vitexport
from tests.support import standin
from tests.support.folders import snapshot
from tests.support.pictures import write_folder
from vitexport.engine import device


@pytest.mark.parametrize("version", ["10.3.0", "11.1.0"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_is_verified_before_it_is_kept(version, precision, bundle, cli, monkeypatch):
    gpu = standin.install(monkeypatch, version)
    outcome = cli("trt", bundle.path, f"--{precision}")
    assert (outcome.code, "verified it on this GPU" in outcome.out) == (0, True)
    manifest = json.loads((bundle.path / "engines" / f"{precision}.json").read_text())
    assert (manifest["verified"], manifest["version"], manifest["gpu"]["compute_capability"]) == (
        True,
        version,
        "8.7",
    )
    assert (gpu.cleared_flags, gpu.memory, gpu.streams) == (["TF32"], {}, {})
    (stage,) = json.loads(cli("check", bundle.path, "--json").out)["stages"]
    assert (stage["precision"], stage["backend"], stage["passed"]) == (precision, "tensorrt", True)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_wrong_engine_is_refused_and_the_earlier_one_stays(precision, bundle, cli, standin_gpu):
    vitexport.build_engine(bundle, precision=precision)
    before = snapshot(bundle.path)
    standin_gpu.spoil = lambda logits: logits * 1.1
    outcome = cli("trt", bundle.path, f"--{precision}")
    assert (outcome.code, "drifts from PyTorch" in outcome.err) == (1, True)
    assert snapshot(bundle.path) == before


@pytest.mark.parametrize("step", ["parse", "build"])
def test_a_failed_build_gives_tensorrts_reason_and_keeps_not_even_the_new_int8(
    step, bundle, cli, standin_gpu, tmp_path
):
    before = snapshot(bundle.path)
    standin_gpu.failing = {step}
    outcome = cli("trt", bundle.path, "--int8", "--calib", write_folder(tmp_path / "new", 3))
    assert (outcome.code, f"stand-in refuses to {step}" in outcome.err) == (1, True)
    assert snapshot(bundle.path) == before


def test_ctrl_c_stops_a_build(bundle, cli, standin_gpu):
    before = snapshot(bundle.path)
    standin_gpu.during_build = lambda: signal.raise_signal(signal.SIGINT)
    assert cli("trt", bundle.path).code == 130
    assert snapshot(bundle.path) == before


def test_the_timing_cache_is_kept_and_a_foreign_one_is_replaced(bundle, standin_gpu):
    for _ in range(2):
        vitexport.build_engine(bundle)
    (bundle.path / "engines" / "timing.cache").write_bytes(b"foreign")
    vitexport.build_engine(bundle)
    assert standin_gpu.caches_offered == [b"", b"timed", b"foreign", b""]
    assert (bundle.path / "engines" / "timing.cache").read_bytes() == b"timed"


def test_new_pictures_under_old_names_are_calibrated_on_and_old_engines_go(bundle, standin_gpu, tmp_path):
    folder = write_folder(tmp_path / "new", 3)
    vitexport.build_engine(bundle)
    assert vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    assert not vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    (write_folder(tmp_path / "other", 1, 50) / "050.png").replace(folder / "000.png")
    assert vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    vitexport.quantize(bundle, calib=folder)
    assert sorted(snapshot(bundle.path / "engines")) == ["fp16.engine", "fp16.json", "timing.cache"]


def test_without_tensorrt_the_install_line_comes_before_any_work(bundle, cli, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    outcome = cli("trt", bundle.path, "--int8", "--calib", "not even looked at")
    assert (outcome.code, "pip install 'vitexport[tensorrt]'" in outcome.err) == (3, True)


@pytest.mark.parametrize(
    ("version", "driver", "message"),
    [
        ("8.6.2", None, "10 or later is needed"),
        ("10.3.0", 12060, "cuda-bindings<13"),
        ("10.3.0", 0, "there is none here"),
    ],
)
def test_machines_that_cannot_build(version, driver, message, bundle, cli, monkeypatch):
    gpu = standin.install(monkeypatch, version)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    if driver is not None:
        gpu.status, gpu.driver = standin.Status.cudaErrorInsufficientDriver, driver
    outcome = cli("trt", bundle.path)
    assert (outcome.code, message in outcome.err) == (3, True)


def test_a_gpu_without_bindings_is_not_taken_for_no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    monkeypatch.setattr(device.ctypes.util, "find_library", lambda name: "libcuda.so.1")
    with pytest.raises(vitexport.MachineError, match="pip install cuda-bindings"):
        device.find_gpu()
