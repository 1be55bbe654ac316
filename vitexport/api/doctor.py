"""`vitexport.doctor`. It imports none of what it reports on, so it works when they are broken."""

import json
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec

from vitexport import __version__, progress
from vitexport.api.diagnostics import Status
from vitexport.backends.board import Jetson, find_jetson, read_conditions
from vitexport.crashes import BESIDE_THE_PACKAGE, ON_ORINS, PYTHON, Crash
from vitexport.extras import EXPORTER, SERVING
from vitexport.results import Result

_TIMEOUT = 120
_MOST_AT_ONCE = 3
_BASE = {"numpy": "numpy", "PIL": "pillow", "av": "av", "pydantic": "pydantic", "rich": "rich"}
"""By module, the name that pip knows it by."""
_EXTRAS = {
    "cpu": ("onnxruntime",),
    "export": (*EXPORTER, "msgpack", "jinja2", "matplotlib"),
    "timm": ("timm",),
    "hf": ("transformers",),
    "peft": ("peft",),
    "openvino": ("openvino",),
    "serve": SERVING,
    "ray": ("ray",),
    "coco": ("pycocotools",),
    "tiff": ("tifffile", "imagecodecs"),
    "prompts": ("tokenizers",),
    "track": ("trackers", "supervision"),
    "mqtt": ("paho",),
    "heic": ("pillow_heif",),
}
_GPU_PARTS = {"gpu": "GPU", "cuda": "CUDA", "tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}


@dataclass(frozen=True)
class Finding(Result):
    name: str
    status: Status
    found: str
    fix: str | None = None
    """For a gap, how to close it. Otherwise a caveat, if there is one."""


def doctor() -> list[Finding]:
    """What this machine has, and how to get what it lacks. Each installed package is really imported."""
    jetson = find_jetson()
    parts = {part: name for part, name in _GPU_PARTS.items() if not (jetson and part == "tensorrt_rtx")}
    modules = [*_BASE, *(module for extra in _EXTRAS.values() for module in extra)]
    subjects = [*parts, *filter(_is_installed, modules)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE)) as pool:
        pending = [pool.submit(_diagnose, subject, parts.get(subject, subject)) for subject in subjects]
        found = [each.result() for each in progress.track(pending, "Looking")]
    tried = dict(zip(subjects, found, strict=True))

    system = f"Python {platform.python_version()}, {platform.system()} on {platform.machine()}"
    findings = [Finding("vitexport", "ok", f"{__version__}, {system}"), _jetpack(jetson)]
    findings += [tried[part] for part in parts]
    if tried["gpu"].status == "ok":
        findings.append(Finding("Power", "ok", str(read_conditions())))
    findings += [_gstreamer(), *_group("base", tuple(_BASE), tried, "pip install vitexport")]
    for extra, needed in _EXTRAS.items():
        findings += _group(f"[{extra}]", needed, tried, f"pip install 'vitexport[{extra}]'")
    return findings


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ValueError:  # It is imported already, by unusual means.
        return True


def _diagnose(subject: str, name: str) -> Finding:
    command = [*PYTHON, f"{__package__}.diagnostics", subject]
    try:
        child = subprocess.run(
            command, cwd=BESIDE_THE_PACKAGE, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
        )
        child.check_returncode()
        status, found, fix = json.loads(child.stdout.splitlines()[-1] if child.stdout else b"")
    except subprocess.TimeoutExpired:
        status, found, fix = "broken", f"no reply in {_TIMEOUT} s", None
    except (subprocess.CalledProcessError, ValueError, TypeError):
        crash = Crash(child.returncode, child.stderr.decode(errors="replace"))
        status, found, fix = "broken", f"it ends the process ({crash})", None
        if subject == "onnxruntime" or crash.in_onnxruntime:
            found = f"ONNX Runtime ends the process ({crash})"
            fix = f"{ON_ORINS} Install another version, or none: engines build and run without it."
    if status == "broken" and fix is None:
        fix = f"Reinstall it: pip install --force-reinstall {_BASE.get(subject, subject)}"
        if subject in _GPU_PARTS:
            fix = "Mend any broken base package first, then reinstall this."
        elif "numpy" in found.lower() and subject != "numpy":
            fix += ". If it was built for numpy 1: pip install 'numpy<2'"
    return Finding(name, status, found, fix)


def _group(name: str, modules: tuple[str, ...], tried: dict[str, Finding], install: str) -> list[Finding]:
    """One line if all is well. A broken package gets its own."""
    if broken := [tried[each] for each in modules if each in tried and tried[each].status == "broken"]:
        return broken
    if missing := [each for each in modules if each not in tried]:
        what = "not installed" if len(missing) == len(modules) else f"lacks {', '.join(missing)}"
        return [Finding(name, "absent", what, install)]
    return [
        Finding(name, "ok", ", ".join(f"{_BASE.get(each, each)} {tried[each].found}" for each in modules[:4]))
    ]


def _jetpack(jetson: Jetson | None) -> Finding:
    if jetson is None:
        return Finding("JetPack", "absent", "this is not a Jetson")
    if jetson.jetpack in ("4", "5", "6.0"):
        return Finding(
            "JetPack", "broken", str(jetson), "Its TensorRT is too old. Flash JetPack 6.1 or later."
        )
    return Finding("JetPack", "ok", str(jetson))


def _gstreamer() -> Finding:
    if path := shutil.which("gst-launch-1.0"):
        return Finding("GStreamer", "ok", path)
    fix = "For csi:// and gst: cameras: sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-base"
    return Finding("GStreamer", "absent", "not installed", fix)
