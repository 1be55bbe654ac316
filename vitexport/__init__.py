"""Vision transformers from a PyTorch checkpoint to checked ONNX, INT8 and TensorRT.

The names in `__all__` are the public API. The sub-packages are internal.
"""

from importlib import import_module

TYPE_CHECKING = False  # Until this file has run, Ctrl-C gives a traceback, so it does not even import typing.
if TYPE_CHECKING:
    from typing import Any

    # isort: off
    from vitexport.api.bench import BenchReport as BenchReport, Timing as Timing, bench as bench
    from vitexport.api.build_engine import Engine as Engine, build_engine as build_engine
    from vitexport.api.check import CheckReport as CheckReport, check as check
    from vitexport.api.pack import PackReport as PackReport, check_pack as check_pack
    from vitexport.api.doctor import Finding as Finding, doctor as doctor
    from vitexport.api.export import export as export
    from vitexport.api.info import BundleInfo as BundleInfo, info as info
    from vitexport.api.info import EngineInfo as EngineInfo, FileInfo as FileInfo
    from vitexport.api.inspect import Inspection as Inspection, inspect as inspect
    from vitexport.api.list_models import ModelInfo as ModelInfo, list_models as list_models
    from vitexport.api.load import load as load
    from vitexport.api.load_on_ray import ClusterPredictor as ClusterPredictor, load_on_ray as load_on_ray
    from vitexport.api.pack import Pack as Pack, pack as pack
    from vitexport.api.quantize import quantize as quantize
    from vitexport.api.serve import Server as Server, serve as serve
    from vitexport.api.tune import TuneReport as TuneReport, tune as tune
    from vitexport.bundle.reading import Bundle as Bundle
    from vitexport.bundle.records import AnswerCheck as AnswerCheck, Check as Check
    from vitexport.errors import VitexportError as VitexportError, VitexportWarning as VitexportWarning
    from vitexport.errors import GateError as GateError, InputError as InputError
    from vitexport.errors import MachineError as MachineError
    from vitexport.predict.predictor import Predictor as Predictor
    from vitexport.predict.sessions import Session as Session
    from vitexport.stages.frontier import Point as Point
    from vitexport.tasks.prediction import Prediction as Prediction, Detections as Detections
    from vitexport.tasks.prediction import Area as Area, Box as Box, Event as Event, Score as Score

__version__ = "0.1.0"
_PUBLIC = {
    "api.bench": "bench BenchReport Timing",
    "api.build_engine": "build_engine Engine",
    "api.check": "check CheckReport",
    "api.doctor": "doctor Finding",
    "api.export": "export",
    "api.info": "info BundleInfo FileInfo EngineInfo",
    "api.inspect": "inspect Inspection",
    "api.list_models": "list_models ModelInfo",
    "api.load": "load",
    "api.load_on_ray": "load_on_ray ClusterPredictor",
    "api.pack": "pack Pack check_pack PackReport",
    "api.quantize": "quantize",
    "api.serve": "serve Server",
    "api.tune": "tune TuneReport",
    "bundle.reading": "Bundle",
    "bundle.records": "AnswerCheck Check",
    "errors": "GateError InputError MachineError VitexportError VitexportWarning",
    "predict.predictor": "Predictor",
    "predict.sessions": "Session",
    "stages.frontier": "Point",
    "tasks.prediction": "Prediction Score Box Detections Area Event",
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> "Any":
    # Imported on first use, so that the command's help loads not even numpy.
    if name in _MODULES:
        return getattr(import_module(f"vitexport.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vitexport' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
