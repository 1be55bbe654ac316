"""Fixed names and defaults. It imports nothing heavy, so that the CLI can build its options from it."""

from pathlib import Path
from typing import Literal, get_args

# A name in one of these three registers the module of that name, in the package beside it.
TaskName = Literal["classify", "embed", "regress"]  # tasks
Precision = Literal["fp32", "fp16", "int8", "fp8"]  # stages.precisions, the most exact first
Backend = Literal["cpu", "cuda", "tensorrt", "openvino"]  # backends

TASKS: tuple[TaskName, ...] = get_args(TaskName)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
BackendOption = Literal["auto", Backend]
CpuBackend = Literal["cpu", "openvino"]
Outcome = Literal["pass", "fail", "inconclusive"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
PackTarget = Literal["triton", "deepstream"]
InitMethod = Literal["central", "inflate"]
Decode = Literal["auto", "exact", "fast"]
Medium = Literal["photos", "frames"]
"""Fast decoding takes a different route for each: large JPEGs, and the frames of videos and cameras."""

DEFAULT_MIN_AGREEMENT = 0.97
DEFAULT_MERGING_AGREEMENT = 0.95
"""Merging is asked for in order to trade accuracy for speed, so its budget is wider."""
DEFAULT_TIMEOUT = 10.0
"""The seconds that a live source may go without a frame."""

INPUT, OUTPUT = "input", "logits"
"""In every ONNX file and in reference.npz, whatever the task."""

EXPORTS = Path("exports")
MANIFEST = "bundle.json"
REFERENCE = "reference.npz"
TIMING_CACHE = "engines/timing.cache"
FASTEST = "engines/fastest.json"
