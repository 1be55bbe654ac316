"""ONNX Runtime is reported to abort on Orins. A module in its place does so at each point."""

import json
import logging
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.folders import snapshot
from vitexport import InputError, progress
from vitexport.api import doctor
from vitexport.bundle.reading import open_bundle
from vitexport.crashes import Crash, run_apart
from vitexport.errors import VitexportWarning, require_choice

ABORT = """
import os, sys
def abort(*_, **__): print("Assertion __n < size() failed", file=sys.stderr); os.abort()
"""
REAL = "sys.path.remove(os.path.dirname(__file__)); del sys.modules['onnxruntime']; import onnxruntime\n"
CRASHES = {
    "import": f"{ABORT}abort()",
    "run": f"{ABORT}{REAL}onnxruntime.InferenceSession.run = abort",
    "exit": f"{ABORT}{REAL}import atexit; atexit.register(abort)",
}


@pytest.fixture
def crashing(tmp_path, monkeypatch):
    def install(when):
        (tmp_path / "onnxruntime.py").write_text(CRASHES[when])
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


def trt(bundle, *options):
    pytest.importorskip("tensorrt_rtx")
    command = [sys.executable, "-m", "vitexport", "trt", bundle.name, *options]
    return subprocess.run(command, cwd=bundle.parent, capture_output=True, text=True)


@pytest.mark.parametrize("when", CRASHES)
def test_doctor_names_it(when, crashing):
    crashing(when)
    finding = doctor._diagnose("onnxruntime", "onnxruntime")
    assert finding.found == "ONNX Runtime ends the process (SIGABRT: Assertion __n < size() failed)"
    assert (finding.status, "engines build and run without it" in finding.fix) == ("broken", True)


def test_trt_does_not_load_it_for_a_file_that_is_there(crashing, old_bundle):
    crashing("import")
    assert trt(old_bundle, "--fp16").returncode == 0


@pytest.mark.parametrize("when", ["import", "run"])
def test_trt_names_it_when_a_file_must_be_made(when, crashing, old_bundle):
    crashing(when)
    before, finished = snapshot(old_bundle), trt(old_bundle, "--int8")
    assert (finished.returncode, snapshot(old_bundle)) == (3, before)
    assert "ONNX Runtime crashed while making int8.onnx (SIGABRT: Assertion" in finished.stderr
    assert "Run vitexport quantize old --calib DIR on the workstation" in finished.stderr


def test_trt_makes_the_file_and_ends_well_though_it_would_abort_at_exit(crashing, old_bundle, photos):
    crashing("exit")
    shutil.copytree(photos, old_bundle.with_name("photos"))
    finished = trt(old_bundle, "--int8", "--calib", "photos", "--json")
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["seconds"]["int8.onnx"] > 0
    assert open_bundle(old_bundle).manifest.quantization.calibration == str(old_bundle.with_name("photos"))


WORK = """
import logging, os
from vitexport import errors, progress
print("a library's chatter"); os.write(1, b"more")
for _ in progress.track([1, 2], "Counting"): logging.getLogger("vitexport.test").info("100%")
errors.warn("a caveat")
"""


def test_progress_log_warnings_and_errors_reach_the_parent(caplog):
    seen = []

    @contextmanager
    def listener(title):
        yield lambda done, total: seen.append((title, done, total))
        seen.append("finished")

    caplog.set_level(logging.INFO, "vitexport")
    with progress.listening(listener), pytest.warns(VitexportWarning, match="a caveat"):
        assert run_apart(partial(exec, WORK, {})) is None
    assert seen == [("Counting", 0, 2), ("Counting", 1, 2), "finished"]
    assert caplog.messages == ["Counting", "100%", "100%"]
    with pytest.raises(InputError, match="There is no size 'x'"):
        run_apart(partial(require_choice, "size", "x", ["y"]))
    with pytest.raises(Crash, match="exit code 7") as crash:
        run_apart(partial(os._exit, 7))
    assert not crash.value.in_onnxruntime
