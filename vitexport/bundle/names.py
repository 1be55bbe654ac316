"""Fixed names and defaults. It imports nothing heavy, so that the CLI can build its options from it."""

from pathlib import Path
from typing import Literal

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")
BackendOption = Literal["auto", "cpu", "tensorrt", "openvino"]
CpuBackend = Literal["cpu", "openvino"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
DEFAULT_MIN_AGREEMENT = 0.97
DEFAULT_MERGING_AGREEMENT = 0.95
"""Merging is asked for in order to trade accuracy for speed, so its budget is wider."""

EXPORTS = Path("exports")
MANIFEST = "bundle.json"
REFERENCE = "reference.npz"
INT8_CPU = "int8-cpu.onnx"
UNMERGED = "unmerged.onnx"
TIMING_CACHE = "engines/timing.cache"


def onnx_name(precision: Precision) -> str:
    return f"{precision}.onnx"


def cpu_name(precision: Precision) -> str:
    """The file that ONNX Runtime runs for a precision."""
    return INT8_CPU if precision == "int8" else onnx_name(precision)


def weights_name(onnx_file: str) -> str:
    """Where a model too large for one file keeps its weights."""
    return f"{onnx_file}.data"


def engine_name(precision: Precision) -> str:
    return f"engines/{precision}.engine"


def engine_manifest_name(precision: Precision) -> str:
    return f"engines/{precision}.json"


_MODELS = (*map(onnx_name, PRECISIONS), INT8_CPU, UNMERGED)
OWN_FILES = frozenset(
    {MANIFEST, REFERENCE, TIMING_CACHE, *_MODELS, *map(weights_name, _MODELS)}
    | {name(precision) for name in (engine_name, engine_manifest_name) for precision in PRECISIONS}
)
"""Every name that vitexport ever writes or deletes in a bundle."""
