"""TensorRT or TensorRT-RTX, whichever is installed, and its one logger."""

from collections import deque
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from vitexport.engine.device import find_gpu
from vitexport.errors import MachineError, first_line

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
_INSTALL = (
    "Install it with: pip install 'vitexport[tensorrt]', or 'vitexport[rtx]', which builds without a GPU. "
    "On a Jetson it comes with JetPack: use a venv made with --system-site-packages."
)


class Library:
    def __init__(self, module: ModuleType) -> None:
        self.api: Any = module
        self.name: str = module.__name__
        self.version: str = module.__version__
        lines: deque[str] = deque(maxlen=4)
        self._lines = lines

        class Recorder(self.api.ILogger):  # type: ignore[name-defined, misc]
            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    lines.append(message)

        self.logger = Recorder()

    def __str__(self) -> str:
        return describe(self.name, self.version)

    def take_errors(self) -> str:
        """TensorRT fails by returning None or False, and tells only its logger why."""
        text = " | ".join(self._lines).strip().rstrip(".")
        self._lines.clear()
        return text or "it gave no reason"


def describe(name: str, version: str) -> str:
    return f"{'TensorRT-RTX' if name == RTX else 'TensorRT'} {version}"


def load_library(*names: str) -> Library:
    """The first of `names` that can be imported."""
    faults = []
    for name in names:
        try:
            library = _library(import_module(name))
        except Exception as error:  # A broken install can raise anything.
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                faults.append(f"{name} cannot be imported ({first_line(error)}).")
            continue
        if name == STANDARD and int(library.version.split(".")[0]) < 10:
            raise MachineError(
                f"{library} is too old: 10 or later is needed.", "On a Jetson, use JetPack 6.1 or later."
            )
        return library
    missing = "TensorRT" if STANDARD in names else "TensorRT-RTX"
    raise MachineError(" ".join(faults) or f"{missing} is not installed.", _INSTALL)


def library_for_building() -> Library:
    if find_gpu():
        return load_library(STANDARD, RTX)
    library = load_library(RTX, STANDARD)
    if library.name == STANDARD:
        raise MachineError(
            f"{library} builds on the GPU that is to run the engine, and there is none here.",
            "Copy the bundle to that machine, or build without a GPU: pip install 'vitexport[rtx]'",
        )
    return library


@cache
def _library(module: ModuleType) -> Library:
    # TensorRT keeps the first logger that it is given, which must outlive all else.
    return Library(module)
