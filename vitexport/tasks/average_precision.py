"""Average precision: COCO's own for labelled data, and a small one for the gates, which run on a board."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import numpy as np

from vitexport.bundle import Array
from vitexport.extras import require
from vitexport.tasks.agreement import Scorer
from vitexport.tasks.prediction import Detections, Prediction

MOST_DETECTIONS = 100
"""In one image, as COCO counts them."""
_OVERLAP = 0.5
_RECALLS = np.linspace(0, 1, 101)


class Matches:
    """For mAP at an IoU of 0.5. A test holds it to pycocotools."""

    def __init__(self) -> None:
        self._truths = Counter[int]()
        self._found = defaultdict[int, list[tuple[float, bool]]](list)

    @property
    def objects(self) -> int:
        return self._truths.total()

    def add(self, found: Detections, truth: Detections) -> None:
        self._truths.update(truth.classes.tolist())
        overlaps = _iou(found.boxes, truth.boxes) * (found.classes[:, None] == truth.classes)
        for index, score, row in zip(found.classes.tolist(), found.scores.tolist(), overlaps, strict=True):
            if is_hit := bool(row.max(initial=0) >= _OVERLAP):
                overlaps[:, row.argmax()] = 0
            self._found[index].append((score, is_hit))

    def mean_average_precision(self) -> float:
        """Over the classes that have objects."""
        return float(np.mean([self._average_precision(*each) for each in self._truths.items()]))

    def _average_precision(self, index: int, objects: int) -> float:
        hits = np.cumsum([is_hit for _, is_hit in sorted(self._found[index], key=lambda each: -each[0])])
        precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
        return float(np.append(precisions, 0)[np.searchsorted(hits / objects, _RECALLS)].mean())


def _iou(first: Array, second: Array) -> Array:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    both = sides.clip(min=0).prod(axis=2)
    areas = [(each[:, 2:] - each[:, :2]).prod(axis=1) for each in (first, second)]
    overlaps = both / np.maximum(areas[0][:, None] + areas[1] - both, 1e-30)
    # A box without an area still matches itself.
    return np.where(np.isclose(first[:, None], second, atol=1e-3).all(axis=2), 1, overlaps)


def in_common(first: Detections, second: Detections) -> int:
    """How many boxes of the first each have one of the second to themselves, of their class."""
    overlaps, count = _iou(first.boxes, second.boxes) * (first.classes[:, None] == second.classes), 0
    for row in overlaps:
        if row.max(initial=0) >= _OVERLAP:
            overlaps[:, row.argmax()], count = 0, count + 1
    return count


class CocoScorer(Scorer):
    def __init__(self) -> None:
        require("pycocotools.cocoeval", extra="coco")
        self._images = 0
        self._truths: list[dict[str, Any]] = []
        self._found: list[dict[str, Any]] = []

    def add(self, prediction: Prediction, truth: Sequence[dict[str, Any]]) -> None:
        """`truth` has COCO's annotations, with the model's own indices for their categories."""
        self._images += 1
        self._truths += [each | {"image_id": self._images} for each in truth]
        for each in (prediction.boxes or [])[:MOST_DETECTIONS]:
            left, top, right, bottom = each.box
            box = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            about = {"image_id": self._images, "category_id": each.index, "score": each.score}
            self._found.append({**box, **about})

    def metrics(self) -> dict[str, float]:
        if not self._truths:
            return {}
        with redirect_stdout(io.StringIO()):
            datasets = map(self._dataset, (self._truths, self._found))
            evaluation = import_module("pycocotools.cocoeval").COCOeval(*datasets, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return dict(zip(("map", "map50", "map75"), evaluation.stats[:3].tolist(), strict=True))

    def _dataset(self, annotations: list[dict[str, Any]]) -> Any:
        coco = import_module("pycocotools.coco").COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(1, self._images + 1)],
            "categories": [{"id": index} for index in {each["category_id"] for each in self._truths}],
            "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco
