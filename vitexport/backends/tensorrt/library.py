"""TensorRT or TensorRT-RTX, whichever is installed, with its one logger; or else how to install it."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from vitexport.backends.board import find_jetson
from vitexport.backends.gpu import Gpu, driver_major, find_gpu
from vitexport.errors import MachineError, first_line
from vitexport.names import Precision
from vitexport.targets import RTX, STANDARD, Target

_log = logging.getLogger("vitexport.tensorrt")
_EXTRAS = {STANDARD: "tensorrt", RTX: "rtx"}
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
"""By TensorRT's severity, from an internal error to a verbose message."""

Listener = Callable[[int, str], None]
"""Takes a message's level, as in `logging`, and its text. Any thread may call it."""


class Library:
    def __init__(self, module: ModuleType) -> None:
        self.api: Any = module
        self.name: str = module.__name__
        self.version: str = module.__version__
        self._errors: deque[str] = deque(maxlen=4)
        self._listeners: list[Listener] = []
        receive = self._receive

        class Logger(self.api.ILogger):  # type: ignore[name-defined, misc]
            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                receive(_LEVELS[int(severity)], message)

        self.logger = Logger()
        if self.name == STANDARD:
            # The parser makes RoiAlign and ScatterElements with a reduction from these, and so does a loader.
            module.init_libnvinfer_plugins(self.logger, "")

    def __str__(self) -> str:
        return str(self.target(None))

    def target(self, gpu: Gpu | None) -> Target:
        return Target(self.name, self.version, gpu.compute_capability if gpu else None)

    @property
    def has_weak_typing(self) -> bool:
        return hasattr(self.api.BuilderFlag, "FP16")

    def new_builder(self) -> Any:
        return self._start(self.api.Builder)

    def new_runtime(self) -> Any:
        return self._start(self.api.Runtime)

    def rtx_target(self, gpu: Gpu) -> Any:
        """TensorRT-RTX has kernels only for the generations that it names."""
        target = getattr(self.api.ComputeCapability, f"SM{gpu.compute_capability.replace('.', '')}", None)
        if target is None:
            raise MachineError(
                f"{self} has no kernels for {gpu}.", f"Use TensorRT: pip install {requirement(STANDARD)}"
            )
        return target

    def require_precision(self, precision: Precision, gpu: Gpu | None) -> None:
        if precision == "fp8" and self.target(gpu).lacks_fp8:
            raise MachineError(
                f"{gpu} has no FP8, which takes a Thor, or an Ada or later desktop GPU.", "Use INT8 or FP16."
            )

    def require_working(self, gpu: Gpu | None) -> None:
        """A build for another CUDA than the driver's imports well, and fails only as it starts."""
        if gpu and self.name == RTX:
            self.rtx_target(gpu)
        self.new_builder()

    def take_errors(self) -> str:
        """TensorRT fails by returning None or False, and tells only its logger why."""
        text = " | ".join(self._errors).strip().rstrip(".")
        self._errors.clear()
        return text or "it gave no reason"

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """It gets every message, whatever level `logging` is set to."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def _receive(self, level: int, message: str) -> None:
        if "has Int64 binding" in message:  # The parser warns of it for every such input and output.
            level = logging.INFO
        if level >= logging.ERROR:
            self._errors.append(message)
        for listener in tuple(self._listeners):
            listener(level, message)
        _log.log(level, "TensorRT: %s", message)

    def _start(self, kind: Any) -> Any:
        self.take_errors()
        try:
            return kind(self.logger)
        except TypeError as error:  # How its bindings report a constructor that failed.
            raise MachineError(
                f"{self} cannot start: {self.take_errors()}.", how_to_replace(self.name)
            ) from error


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
    raise MachineError(" ".join(faults) or f"{missing} is not installed.", how_to_install(" ".join(faults)))


def library_for_building() -> Library:
    """One that has shown that it starts here, so that no long calibration comes before a failure."""
    if gpu := find_gpu():
        # TensorRT-RTX has no kernels for a Jetson's GPU.
        library = load_library(STANDARD) if find_jetson() else load_library(STANDARD, RTX)
    elif (library := load_library(RTX, STANDARD)).name == STANDARD:
        raise MachineError(
            f"{library} builds on the GPU that is to run the engine, and there is none here.",
            f"Copy the bundle to that machine, or build without a GPU: pip install {requirement(RTX)}",
        )
    library.require_working(gpu)
    return library


@cache
def _library(module: ModuleType) -> Library:
    # TensorRT keeps the first logger that it is given, which must outlive all else.
    return Library(module)


def how_to_install(faults: str = "") -> str:
    """`faults` is what an import raised, if the library is there at all."""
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
        f"Install it with: pip install {requirement(STANDARD)}, "
        f"or {requirement(RTX)}, which builds without a GPU."
    )


def how_to_replace(name: str) -> str:
    """For a library that imports and does not start, as one built for another CUDA than the driver's does."""
    if find_jetson():
        return f"Remove any copy of it that pip installed. {how_to_install()}"
    if 0 < driver_major() < 12:
        return "Update NVIDIA's driver to one for CUDA 12 or later."
    # The builds for CUDA 12 and 13 share an import name, so the wrong one has to go first.
    installed = {re.sub(r"[-.]", "_", str(each.name)).lower() for each in metadata.distributions()}
    own = sorted(each for each in installed if re.fullmatch(rf"{name}(_cu\d+)?(_libs|_bindings)?", each))
    removal = f"pip uninstall -y {' '.join(own).replace('_', '-')} && " if own else ""
    return f"Install the build for this machine's driver: {removal}pip install {requirement(name)}"


def requirement(name: str) -> str:
    return f"'vitexport[{_EXTRAS[name]}{'-cu12' * (driver_major() == 12)}]'"
