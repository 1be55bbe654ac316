"""The paths that need a GPU, on the fake of tests/support/fakes."""

import json
import shlex
import signal
import sys

import pytest

import vitexport
from tests.support import fakes
from tests.support.drawing import write_folder
from tests.support.folders import snapshot
from vitexport.backends import gpu as device
from vitexport.backends.board import Conditions


def take_failed_log(bundle, precision):
    path = bundle.path / "engines" / f"{precision}.failed.log"
    text = path.read_text()
    path.unlink()
    if not any(path.parent.iterdir()):
        path.parent.rmdir()
    return text


@pytest.mark.parametrize("version", ["10.3.0", "11.1.0", "1.7.1"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_is_verified_before_it_is_kept(version, precision, bundle, cli, monkeypatch):
    gpu = fakes.install(monkeypatch, version)
    outcome = cli("trt", bundle.path, f"--{precision}")
    assert (outcome.code, "verified it on this GPU" in outcome.out) == (0, True)
    manifest = json.loads((bundle.path / "engines" / f"{precision}.json").read_text())
    assert (manifest["verified"], manifest["version"], manifest["gpu"]["compute_capability"]) == (
        True,
        version,
        "8.9" if version == "1.7.1" else "8.7",
    )
    attempts = 1 + ((precision, version) == ("int8", "11.1.0"))  # It needs the fallback file.
    assert [(each.strong, each.flags) for each in gpu.builds] == [(True, set())] * attempts, "TF32 is off too"
    gpu.assert_clean()
    assert manifest["layers"]["products"][precision] >= 3
    assert ("did not fuse" if precision == "fp32" else "fused in 3 of the model's 3") in outcome.out
    (stage,) = json.loads(cli("check", bundle.path, "--json").out)["stages"]
    assert (stage["precision"], stage["backend"], stage["passed"]) == (precision, "tensorrt", True)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_wrong_engine_is_refused_and_the_earlier_one_stays(precision, bundle, cli, fake_gpu):
    vitexport.build_engine(bundle, precision=precision)
    before = snapshot(bundle.path)
    fake_gpu.spoil = lambda logits: logits * 1.1
    outcome = cli("trt", bundle.path, f"--{precision}", "--no-retry")
    assert (outcome.code, "drifts from PyTorch" in outcome.err, len(fake_gpu.builds)) == (1, True, 2)
    assert "--weak-typing, or --optimization-level 2" in outcome.err and "10.3.0 is known to" in outcome.err
    assert "drifts from PyTorch" in take_failed_log(bundle, precision)
    assert snapshot(bundle.path) == before
    fake_gpu.assert_clean()


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_engine_without_the_precision_asked_for_is_refused(precision, bundle, cli, fake_gpu):
    widened = {"Inputs": [{"Format/Datatype": "Float"}]}
    fake_gpu.inspect = lambda layers: [each | widened for each in layers]
    outcome = cli("trt", bundle.path, f"--{precision}", "--no-retry")
    assert (outcome.code, f"no layer in {precision.upper()}" in outcome.err) == (1, True)
    assert list(snapshot(bundle.path / "engines")) == [f"{precision}.failed.log"]


def test_an_engine_that_cannot_be_inspected_says_so(bundle, cli, fake_gpu):
    fake_gpu.failing = {"inspect"}
    assert "does not show this engine's precisions" in cli("trt", bundle.path).out


@pytest.mark.parametrize(
    ("precision", "file", "flags"),
    [("fp32", "fp32.onnx", set()), ("fp16", "fp32.onnx", {"FP16"}), ("int8", "int8.onnx", {"FP16", "INT8"})],
)
def test_weak_typing(precision, file, flags, bundle, cli, fake_gpu):
    assert cli("trt", bundle.path, f"--{precision}", "--weak-typing").code == 0
    assert [(each.file, each.strong, each.flags) for each in fake_gpu.builds] == [(file, False, flags)]
    with vitexport.load(bundle) as model:
        assert (model.backend, model.precision) == ("tensorrt", precision)


def test_tensorrt_11_has_no_weak_typing_and_is_not_offered_it(bundle, cli, monkeypatch):
    fakes.install(monkeypatch, "11.1.0").spoil = lambda logits: -logits
    refused, wrong = cli("trt", bundle.path, "--weak-typing"), cli("trt", bundle.path)
    assert (refused.code, wrong.code, "--weak-typing" in wrong.err) == (3, 1, False)


def test_a_boards_workspace_is_limited_unless_one_is_given(bundle, fake_gpu):
    vitexport.build_engine(bundle)
    vitexport.build_engine(bundle, workspace="512MiB", optimization_level=5)
    fake_gpu.integrated = False
    vitexport.build_engine(bundle)
    asked = [(each.workspace, each.level) for each in fake_gpu.builds]
    assert asked == [(1905 << 20, 3), (512 << 20, 5), (None, 3)]


@pytest.mark.parametrize(
    "options",
    [{"workspace": size} for size in (0, -1, "", "2T", "nan", 1 << 31)] + [{"optimization_level": 6}],
)
def test_settings_out_of_range(options, vit_bundle):
    with pytest.raises(vitexport.InputError):
        vitexport.build_engine(vit_bundle, **options)


@pytest.mark.parametrize("step", ["make a network", "parse", "build"])
def test_a_failed_build_gives_tensorrts_reason_and_keeps_not_even_the_new_int8(
    step, bundle, cli, fake_gpu, tmp_path
):
    before = snapshot(bundle.path)
    fake_gpu.failing = {step}
    outcome = cli("trt", bundle.path, "--int8", "--calib", write_folder(tmp_path / "new", 3))
    assert (outcome.code, f"fake refuses to {step}" in outcome.err) == (1, True)
    assert f"fake refuses to {step}" in take_failed_log(bundle, "int8")
    assert snapshot(bundle.path) == before


def test_ctrl_c_stops_a_build(bundle, cli, fake_gpu):
    before = snapshot(bundle.path)
    fake_gpu.during_build = lambda: signal.raise_signal(signal.SIGINT)
    assert cli("trt", bundle.path).code == 130
    assert (len(fake_gpu.builds), "chooses kernels" in take_failed_log(bundle, "fp16")) == (1, True)
    assert snapshot(bundle.path) == before


def test_the_timing_cache_is_kept_and_a_foreign_one_is_replaced(bundle, fake_gpu):
    for _ in range(2):
        vitexport.build_engine(bundle)
    (bundle.path / "engines" / "timing.cache").write_bytes(b"foreign")
    vitexport.build_engine(bundle)
    assert fake_gpu.caches_offered == [b"", b"timed", b"foreign", b""]
    assert (bundle.path / "engines" / "timing.cache").read_bytes() == b"timed"


def test_new_images_under_old_names_are_calibrated_on_and_old_engines_go(bundle, fake_gpu, tmp_path):
    folder = write_folder(tmp_path / "new", 3)
    vitexport.build_engine(bundle)
    assert vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    assert not vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    (write_folder(tmp_path / "other", 1, 50) / "050.png").replace(folder / "000.png")
    assert vitexport.build_engine(bundle, precision="int8", calib=folder).added_precision
    vitexport.quantize(bundle, calib=folder)
    assert sorted(snapshot(bundle.path / "engines")) == [
        "fp16.engine",
        "fp16.json",
        "fp16.log",
        "timing.cache",
    ]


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
    gpu = fakes.install(monkeypatch, version)
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    if driver is not None:
        gpu.status, gpu.driver = fakes.Status.cudaErrorInsufficientDriver, driver
    outcome = cli("trt", bundle.path)
    assert (outcome.code, message in outcome.err) == (3, True)


def test_a_gpu_without_bindings_is_not_taken_for_no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    monkeypatch.setattr(device.ctypes.util, "find_library", lambda name: "libcuda.so.1")
    with pytest.raises(vitexport.MachineError, match="pip install cuda-bindings"):
        device.find_gpu()


def test_a_gpu_that_cannot_start_is_not_taken_for_no_gpu(fake_gpu):
    fake_gpu.status = fakes.Status.cudaErrorNoDevice
    assert device.find_gpu() is None
    fake_gpu.status = fakes.Status.cudaErrorNotSupported
    with pytest.raises(vitexport.MachineError, match="groups video and render"):
        device.find_gpu()


def test_a_lacking_precision_is_added_by_the_command_that_the_board_names(cli, fake_gpu, monkeypatch):
    assert cli("onnx", "tiny_vit", "--random-weights", "-o", "my model").code == 0
    with monkeypatch.context() as board:
        board.setitem(sys.modules, "onnx", None)
        refused = cli("trt", "my model")
    command = shlex.split(refused.err.partition("Run ")[2].partition(" on the workstation")[0])
    assert (refused.code, command) == (3, ["vitexport", "quantize", "my model", "--fp16"])
    assert cli(*command[1:]).code == 0
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert cli("trt", "my model").code == 0


def test_bench_sets_the_engines_side_by_side(bundle, cli, fake_gpu, monkeypatch):
    conditions = Conditions("15W", 306, 612, False, 48.5)
    monkeypatch.setattr("vitexport.api.bench.read_conditions", lambda: conditions)
    monkeypatch.setattr("vitexport.verify.timing.peak_megabytes", lambda *_: None)
    vitexport.build_engine(bundle)
    assert f"vitexport trt {bundle.path} --int8" in cli("bench", bundle.path, "--runs", 1).err
    vitexport.build_engine(bundle, precision="int8")
    monkeypatch.setattr(
        "vitexport.verify.timing.time_interleaved", lambda _, runs: [[2.0] * runs, [2.5] * runs]
    )
    outcome = cli("bench", bundle.path, "--runs", 6)
    assert "INT8 loses to FP16 here: 0.80x" in outcome.out and "jetson_clocks" in outcome.err
    assert "Fake GPU (SM 8.7): power mode 15W; clock 306 of 612 MHz, not locked" in outcome.out
    report = json.loads(cli("bench", bundle.path, "--runs", 6, "--json").out)
    assert (report["conditions"], report["int8_against_fp16"]["verdict"]) == (vars(conditions), "slower")
