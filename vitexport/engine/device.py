"""The GPU, through NVIDIA's CUDA bindings."""

import ctypes.util
from importlib import import_module
from types import ModuleType
from typing import Any

from vitexport.bundle.records import Record
from vitexport.errors import MachineError, first_line

_INSTALL_BINDINGS = (
    "Install them with: pip install cuda-bindings (on CUDA 12 and JetPack 6: 'cuda-bindings<13')"
)


class Gpu(Record):
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (SM {self.compute_capability})"


def cuda_runtime() -> ModuleType:
    try:
        return import_module("cuda.bindings.runtime")
    except Exception as error:  # A broken install can raise anything.
        raise MachineError(
            f"The CUDA bindings cannot be imported ({first_line(error)}).", _INSTALL_BINDINGS
        ) from error


def call(function: str, *arguments: Any) -> Any:
    """Call the CUDA runtime, which returns its status in place of raising."""
    status, *results = getattr(cuda_runtime(), function)(*arguments)
    if status != 0:
        raise MachineError(
            f"{function} failed with {status.name}.", "Check the GPU's driver and free memory."
        )
    return results[0] if results else None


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
        driver = cuda.cudaDriverGetVersion()[1]
    except RuntimeError:  # Some releases of the bindings raise where there is no driver to load.
        return None
    if status == cuda.cudaError_t.cudaErrorInsufficientDriver and driver:
        major = driver // 1000
        raise MachineError(
            f"The CUDA bindings are newer than this machine's CUDA {major} driver.",
            f"Install matching ones: pip install 'cuda-bindings<{major + 1}'",
        )
    if status != 0 or not count:
        return None
    properties = call("cudaGetDeviceProperties", 0)
    return Gpu(
        name=properties.name.decode().rstrip("\0"),
        compute_capability=f"{properties.major}.{properties.minor}",
    )
