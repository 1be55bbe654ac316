"""Vision transformers from a PyTorch checkpoint to checked ONNX, INT8 and TensorRT.

The names in `__all__` are the public API. The sub-packages are internal.
"""

from importlib import import_module

TYPE_CHECKING = False  # Until this file has run, Ctrl-C gives a traceback, so it does not even import typing.
if TYPE_CHECKING:
    from typing import Any

    from vitexport.errors import GateError, InputError, MachineError, VitexportError, VitexportWarning
    from vitexport.pipeline.bench import bench
    from vitexport.pipeline.build_engine import build_engine
    from vitexport.pipeline.check import check
    from vitexport.pipeline.doctor import doctor
    from vitexport.pipeline.export import export
    from vitexport.pipeline.inspect import inspect
    from vitexport.pipeline.list_models import list_models
    from vitexport.pipeline.load import load
    from vitexport.pipeline.load_on_ray import load_on_ray
    from vitexport.pipeline.pack import pack
    from vitexport.pipeline.quantize import quantize
    from vitexport.pipeline.tune import tune

__version__ = "0.1.0"
__all__ = [
    "GateError",
    "InputError",
    "MachineError",
    "VitexportError",
    "VitexportWarning",
    "bench",
    "build_engine",
    "check",
    "doctor",
    "export",
    "inspect",
    "list_models",
    "load",
    "load_on_ray",
    "pack",
    "quantize",
    "tune",
]


def __getattr__(name: str) -> "Any":
    # Imported on first use, so that `vitexport --help` loads not even numpy.
    if name in __all__:
        module = "errors" if name[0].isupper() else f"pipeline.{name}"
        return getattr(import_module(f"vitexport.{module}"), name)
    raise AttributeError(f"module 'vitexport' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
