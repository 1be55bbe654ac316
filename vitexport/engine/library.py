"""TensorRT or TensorRT-RTX, whichever is installed, and its one logger."""

from collections import deque
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from vitexport.engine.board import find_jetson
from vitexport.engine.device import find_gpu
from vitexport.errors import MachineError, first_line

STANDARD, RTX = "tensorrt", "tensorrt_rtx"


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

    @property
    def has_weak_typing(self) -> bool:
        return hasattr(self.api.BuilderFlag, "FP16")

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
    raise MachineError(" ".join(faults) or f"{missing} is not installed.", _how_to_install(" ".join(faults)))


def library_for_building() -> Library:
    if find_gpu():
        # TensorRT-RTX has no kernels for a Jetson's GPU.
        return load_library(STANDARD) if find_jetson() else load_library(STANDARD, RTX)
    library = load_library(RTX, STANDARD)
    if library.name == STANDARD:
        raise MachineError(
            f"{library} builds on the GPU that is to run the engine, and there is none here.",
            "Copy the bundle to that machine, or build without a GPU: pip install 'vitexport[rtx]'",
        )
    return library


def _how_to_install(faults: str) -> str:
    if "libnvdla_compiler" in faults:
        return (
            "Install nvidia-l4t-dla-compiler with apt, at the version of nvidia-l4t-core, "
            "or start the container with --runtime nvidia."
        )
    if find_jetson():
        return (
            "It comes with JetPack, for the system's Python: sudo apt install python3-libnvinfer. "
            "Then use a venv that sees it, as scripts/jetson-setup makes."
        )
    return (
        "Install it with: pip install 'vitexport[tensorrt]', or 'vitexport[rtx]', which builds without a GPU."
    )


@cache
def _library(module: ModuleType) -> Library:
    # TensorRT keeps the first logger that it is given, which must outlive all else.
    return Library(module)
