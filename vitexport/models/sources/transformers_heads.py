"""The task of a transformers head, and how its own post-processing reads the outputs."""

import re
from typing import Any

from vitexport.bundle.names import TaskName
from vitexport.models.checkpoints.reading import Tensors

_HEADS: dict[str, tuple[TaskName, dict[str, Any]]] = {
    "(Detr|Yolos|TableTransformer)ForObjectDetection": (
        "detect",
        {"scores": "softmax", "box_format": "cxcywh"},
    ),
    r"(\w+Detr\w*|RTDetr\w*|DFine|Deim\w*)ForObjectDetection": (
        "detect",
        {"scores": "sigmoid", "box_format": "cxcywh"},
    ),
    "Owl(ViT|v2)ForObjectDetection": (
        "detect",
        {"scores": "sigmoid", "box_format": "cxcywh", "best_class_only": True, "threshold": 0.1},
    ),
    r"\w+ForSemanticSegmentation": ("segment", {"first_label": 0}),
    "(DPT|DepthAnything|GLPN)ForDepthEstimation": ("depth", {"interpolation": "bicubic"}),
}
_CLASS_HEAD = re.compile(r"(classifier(\.layers\.2)?|class_embed(\.\d+)?|enc_score_head)\.weight$")


def head_of(architecture: str, processor: Any) -> tuple[TaskName, dict[str, Any]] | None:
    for pattern, (task, stated) in _HEADS.items():
        if re.fullmatch(pattern, architecture):
            reduces = "first_label" in stated and getattr(processor, "do_reduce_labels", False)
            return task, stated | ({"first_label": 1} if reduces else {})
    return None


def classes_in(tensors: Tensors) -> int | None:
    """Of a detector's or a segmenter's checkpoint. DETR's own head has one more output, for no object."""
    heads = ((key, len(each)) for key, each in tensors.items() if _CLASS_HEAD.search(key))
    return next((rows - ("class_labels" in key) for key, rows in heads), None)
