"""The GPU, through NVIDIA's CUDA bindings."""

import ctypes.util
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from vitexport.backends.board import find_jetson
from vitexport.bundle import Record
from vitexport.errors import MachineError, first_line, opt, warn

_BINDINGS = "cuda.bindings.runtime"
_INSTALL_BINDINGS = (
    "Install them with: pip install cuda-bindings (on CUDA 12: 'cuda-bindings<13'; "
    "on JetPack 6: 'cuda-bindings==12.8.*')"
)
_NO_GPU = ("cudaErrorNoDevice", "cudaErrorStubLibrary")


class Gpu(Record):
    name: str
    compute_capability: str
    memory_mb: int | None = None
    integrated: bool = False
    """Whether that memory is also the system's, as on a Jetson."""

    def __str__(self) -> str:
        return f"{self.name} (SM {self.compute_capability})"


def cuda_runtime() -> ModuleType:
    try:  # Each frame asks a dozen times, and the import machinery is slow even for what is loaded.
        return sys.modules.get(_BINDINGS) or import_module(_BINDINGS)
    except Exception as error:  # A broken install can raise anything.
        with suppress(Exception):
            return import_module("cuda.cudart")  # Its name in early releases for CUDA 12.
        raise MachineError(
            f"The CUDA bindings cannot be imported ({first_line(error)}).", _INSTALL_BINDINGS
        ) from error


def call(function: str, *arguments: Any) -> Any:
    """Call the CUDA runtime, which returns its status in place of raising."""
    cuda = cuda_runtime()
    status, *results = getattr(cuda, function)(*arguments)
    if status != 0:
        cuda.cudaGetLastError()  # Or a later call would report it.
        raise MachineError(
            f"{function} failed with {status.name}.", "Check the GPU's driver and free memory."
        )
    return results[0] if results else None


def call_in_cleanup(function: str, *arguments: Any) -> None:
    """After a fault on the GPU every call fails, and these must not hide the first."""
    try:
        call(function, *arguments)
    except MachineError as error:
        warn(error.cause)


def driver_version() -> str:
    """The newest CUDA that the driver runs."""
    try:
        number = call("cudaDriverGetVersion")
    except RuntimeError:  # Some releases of the bindings raise where there is no driver to load.
        number = 0
    return f"{number // 1000}.{number % 1000 // 10}"


def driver_major() -> int:
    """0 without a driver, or without the bindings to ask it."""
    with suppress(MachineError):
        return int(driver_version().split(".")[0])
    return 0


def find_gpu() -> Gpu | None:
    """None without a GPU. One that is there but cannot be used is an error, so that no CPU stands in."""
    try:
        cuda = cuda_runtime()
    except MachineError:
        if ctypes.util.find_library("cuda"):
            raise
        return None
    try:
        status, count = cuda.cudaGetDeviceCount()
        has_driver = cuda.cudaDriverGetVersion()[1]
    except RuntimeError:  # Some releases of the bindings raise where there is no driver to load.
        return None
    if not has_driver or status.name in _NO_GPU or (status == 0 and not count):
        return None
    if status != 0:
        raise _unusable(status.name)
    properties = call("cudaGetDeviceProperties", 0)
    return Gpu(
        name=properties.name.decode().rstrip("\0"),
        compute_capability=f"{properties.major}.{properties.minor}",
        memory_mb=properties.totalGlobalMem >> 20,
        integrated=bool(properties.integrated),
    )


def _unusable(status: str) -> MachineError:
    if status != "cudaErrorInsufficientDriver":
        return MachineError(
            f"There is a CUDA driver, but it cannot start: {status}.",
            "On a Jetson, join the groups video and render, or start the container with --runtime nvidia. "
            f"After a driver update, reboot. Or use {opt.backend('cpu')}.",
        )
    driver, major = driver_version(), driver_major()
    # From 12.9 they link in a CUDA runtime of their own, whose Arm build is for servers.
    release = "==12.8.*" if major == 12 and find_jetson() else f"<{major + 1}"
    return MachineError(
        f"The CUDA bindings are newer than this machine's CUDA {driver} driver.",
        f"Install matching ones: pip install 'cuda-bindings{release}', "
        f"or failing that 'cuda-python=={driver}.*'",
    )
