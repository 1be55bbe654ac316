"""The task of a transformers head, and how its own post-processing reads the outputs."""

import re
from typing import Any

from vitexport.bundle.names import TaskName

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


def head_of(module: Any, processor: Any) -> tuple[TaskName, dict[str, Any]] | None:
    for kind in type(module).__mro__:
        for pattern, (task, stated) in _HEADS.items():
            if re.fullmatch(pattern, kind.__name__):
                reduces = "first_label" in stated and getattr(processor, "do_reduce_labels", False)
                return task, stated | ({"first_label": 1} if reduces else {})
    return None
