"""Optional dependencies. A step asks for its own before it starts, so that a missing one is a clear error."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType

from vitexport.errors import MachineError, first_line

_TELEMETRY_OPT_OUTS = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
"""Both report their use over the network, unless this is set before they are imported."""
EXPORTER = ("torch", "onnx", "onnx_ir", "onnxscript", "onnxsim", "safetensors", "huggingface_hub")
SERVING = ("starlette", "uvicorn", "prometheus_client", "python_multipart")


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    if module in _TELEMETRY_OPT_OUTS:
        os.environ.setdefault(_TELEMETRY_OPT_OUTS[module], "1")
    try:
        return import_module(module)
    except Exception as error:  # A broken install can raise anything.
        cause, fix = first_line(error), f"Install it with: pip install 'vitexport[{extra}]'"
        if cause.startswith(("libGL.", "libxcb.", "libglib-", "libgthread-")):  # OpenCV's, in a container.
            fix = "Install that with: sudo apt install libgl1 libglib2.0-0"
        raise MachineError(f"This needs {module}, which cannot be imported ({cause}).", fix) from error


def require_onnx_tooling() -> None:
    for module in ("onnxruntime", "onnx", "onnx_ir"):
        require(module, extra="export")


def require_exporter() -> None:
    require_onnx_tooling()
    for module in EXPORTER:
        require(module, extra="export")


def _is_met(requirement: Callable[[], object]) -> bool:
    try:
        requirement()
    except MachineError:
        return False
    return True


def has_timm() -> bool:
    return _is_met(partial(require, "timm", extra="timm"))


has_onnx_tooling, has_exporter = partial(_is_met, require_onnx_tooling), partial(_is_met, require_exporter)


@contextmanager
def quiet() -> Iterator[None]:
    """Without what other libraries log and warn about their own internals."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
