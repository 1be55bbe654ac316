"""Commands in processes that have a fake GPU, and no PyTorch, ONNX or ONNX Runtime."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import vitexport
from tests.support.fakes import board
from vitexport.api import doctor

CHECKOUT = Path(__file__).parents[1]


def run(environment, *arguments):
    return subprocess.run(
        board.command(*arguments), env=environment, cwd=CHECKOUT, capture_output=True, text=True
    )


def test_the_gpu_suite_passes_and_prints_its_table(tmp_path):
    options = "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}", "--bundle=tests/gpu/bundle"
    finished = run(board.environment(tmp_path), "pytest", "-m", "gpu", "-k", "yours", *options)
    assert finished.returncode == 0, finished.stdout
    for row in (
        "| GPU | Fake GPU (SM 8.7), 7620 MB shared with the system |",
        "| CUDA | driver for 12.6; bindings for 12.6 |",
        "| TensorRT | 10.3.0 |",
        "| the_engine_agrees_with_pytorch[yours-int8] | passed | cosine 0.9",
        "13 passed, 2 skipped",
    ):
        assert row in finished.stdout


def test_from_a_copied_bundle_to_predictions(bundle, cli, photos, fake_gpu, monkeypatch):
    for module in board.ABSENT:
        monkeypatch.setitem(sys.modules, module, None)
    early = cli("predict", bundle.path, photos)
    assert (early.code, f"vitexport trt {bundle.path} --fp16" in early.err) == (3, True)
    assert cli("trt", bundle.path).code == 0
    assert len(cli("predict", bundle.path, photos, "--json").out.splitlines()) == 40

    unjudged = cli("check", bundle.path, "--data", photos)
    assert (unjudged.code, f"vitexport trt {bundle.path} --fp32" in unjudged.err) == (3, True)
    assert cli("trt", bundle.path, "--fp32").code == 0
    report = json.loads(cli("check", bundle.path, "--data", photos, "--json").out)
    assert report["reference"] == "engines/fp32.engine"
    assert [(each["samples"], each["passed"]) for each in report["stages"]] == [(12, True), (40, True)]


def test_a_board_tunes_a_bundle_without_the_workstations_packages(tmp_path):
    bundle = shutil.copytree(CHECKOUT / "tests/bundle/format_2", tmp_path / "copy")
    finished = run(
        board.environment(tmp_path), "vitexport", "tune", bundle, "--backend", "tensorrt", "--json"
    )
    assert finished.returncode == 0, finished.stderr
    assert [each["precision"] for each in json.loads(finished.stdout)["tried"]] == [
        "fp16",
        "int8",
        "fp16",
        "int8",
        "int8",
    ]


def test_broken_packages_stop_neither_help_nor_doctor(tmp_path):
    faults = dict.fromkeys((*board.ABSENT, "numpy", "rich", "tensorrt_rtx"), "raise RuntimeError('boom')")
    faults |= {"av": "import os; os.abort()", "tensorrt": "raise ImportError('libnvdla_compiler.so')"}
    for name, text in faults.items():
        (tmp_path / f"{name}.py").write_text(text)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONIOENCODING": "ascii"}
    assert run(environment, "vitexport", "--help").returncode == 0
    finished = run(environment, "vitexport", "doctor", "--json")
    found = {each["name"]: each for each in json.loads(finished.stdout)}
    assert (finished.returncode, finished.stderr) == (0, "")
    for name in ("numpy", "torch", "onnxruntime", "ray"):
        assert (found[name]["status"], found[name]["found"]) == ("broken", "RuntimeError: boom")
        assert found[name]["fix"].endswith(f"--force-reinstall {name}")
    assert found["av"]["found"] == "it ends the process (SIGABRT)"
    other = run(environment, "vitexport", "check", "anything")
    assert (other.returncode, other.stderr.splitlines()[0]) == (3, "Error: numpy cannot be imported (boom).")


def test_doctor_gives_the_fix_for_each_gap(tmp_path, cli, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "_is_installed", lambda module: module == "numpy")
    monkeypatch.setattr(doctor, "find_jetson", lambda: doctor.Jetson("Orin", "36.3.0", "6.0"))
    findings = vitexport.doctor()
    fixes = {each.name: each.fix for each in findings if each.status != "ok"}
    assert all(fixes.values()) and "TensorRT-RTX" not in fixes
    assert "nvidia-l4t-dla-compiler" in fixes["TensorRT"] and "JetPack 6.1" in fixes["JetPack"]
    monkeypatch.setattr(vitexport, "doctor", lambda: findings, raising=False)
    assert "-> pip install 'vitexport[ray]'" in cli("doctor").out
