"""Fixed names and defaults. It imports nothing heavy, so that the CLI can build its options from it."""

from pathlib import Path
from typing import Literal, get_args

# A name in one of these three registers the module of that name, in the package beside it.
TaskName = Literal[
    "classify", "embed", "regress", "detect", "instances", "pose", "segment", "depth", "prompt", "raw"
]  # tasks
Precision = Literal["fp32", "fp16", "int8", "fp8"]  # stages.precisions, the most exact first
Backend = Literal["cpu", "cuda", "tensorrt", "openvino"]  # backends

TASKS: tuple[TaskName, ...] = get_args(TaskName)
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
BackendOption = Literal["auto", Backend]
PipelineName = Literal["whole", "streaming"]
"""One graph of the whole model, or ViViT's two encoders with the time steps kept between calls."""
CpuBackend = Literal["cpu", "openvino"]
Outcome = Literal["pass", "fail", "inconclusive"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Scores = Literal["softmax", "sigmoid", "given"]
"""How logits become scores. They are given if the model ends in one of the two itself."""
BoxFormat = Literal["cxcywh", "xyxy"]
PackTarget = Literal["triton", "deepstream"]
InitMethod = Literal["central", "inflate"]
Decode = Literal["auto", "exact", "fast"]
Anchor = Literal["middle", "bottom"]
"""The point of a box that crosses a line or is in a zone."""
Medium = Literal["photos", "frames"]
"""Fast decoding takes a different route for each: large JPEGs, and the frames of videos and cameras."""

METRICS = {
    "map": "mAP",
    "map50": "mAP50",
    "map75": "mAP75",
    "mask_map": "mask mAP",
    "mask_map50": "mask mAP50",
    "mask_map75": "mask mAP75",
    "mask_iou": "mask IoU",
    "keypoint_map": "keypoint mAP",
    "keypoint_map50": "keypoint mAP50",
    "keypoint_map75": "keypoint mAP75",
    "miou": "mIoU",
    "pixel_accuracy": "pixel accuracy",
    "knn_top1": "kNN top-1",
}
"""The keys of a check's `metrics`, and what each is called."""

DEFAULT_MIN_AGREEMENT = 0.97
DEFAULT_MERGING_AGREEMENT = 0.95
"""Merging is asked for in order to trade accuracy for speed, so its budget is wider."""
DEFAULT_TIMEOUT = 10.0
"""The seconds that a live source may go without a frame."""
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
DEFAULT_MAX_BODY, DEFAULT_MAX_QUEUE = 32.0, 32
"""A request's megabytes, and how many requests the server holds at once."""
TOKEN_VARIABLE = "VITEXPORT_TOKEN"

INPUT, OUTPUT = "input", "logits"
"""In reference.npz, and in every ONNX file but those whose outputs have names of their own."""
FEATURES = "features"
"""A zero-shot model's last output. Its product with a prompt's embedding and a 1 is that prompt's logit."""
PROMPT = "prompt"
"""The input of SAM's decoder that holds the points and the box."""
PATCHES, NEXT = "patches", "next_"
"""Token reuse's input with the places of the patches to compute, and the prefix of a state's new value."""
MAX_CHANNELS = 16

BUILT_IN = "built-in"
"""In the place of a folder of calibration images."""
EXPORTS = Path("exports")
MANIFEST = "bundle.json"
ANSWERS = "answers.npz"
TOKENIZER = "tokenizer.json"
PACK_CHECK = "vitexport-check.json"
TIMING_CACHE = "engines/timing.cache"
FASTEST = "engines/fastest.json"
