"""Instance segmentation: each query has logits and a mask, and perhaps a box. Masks may overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vitexport.bundle import Array, Floats, Size, Tensors, TensorSpec
from vitexport.names import TaskName
from vitexport.taps import Taps
from vitexport.tasks import drawing
from vitexport.tasks.agreement import Agreement, Likeness, Scorer
from vitexport.tasks.average_precision import CocoScorer, hits_among
from vitexport.tasks.detect import Detect, best_are_same
from vitexport.tasks.masks import Mask, reaching
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.resampling import taps_for, working_bytes
from vitexport.tasks.rows import RowFormat, joined, with_stride
from vitexport.tasks.same_instances import SameInstances, sampled_ious
from vitexport.tasks.task import SAME, Fields, Shapes, likeliest

_SAMPLES = 48
"""An answer has so many of a mask's pixels each way."""
_EDGES_IN_A_COLUMN, _BYTES_OF_AN_EDGE = 16, 10
"""A real mask has about four, in only some of the columns. Each is kept, and is copied as text."""


class Instances(Detect):
    needs = (
        "logits of shape (batch, queries, classes) and masks of shape (batch, queries, height, width), "
        "with or without boxes"
    )
    telling_names, can_be_pruned = "mask", False
    measure = "of the masks are the same"
    truth = "instances"  # type: ignore[assignment]
    columns = (*Detect.columns, "area")  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"up to {self.flat.outputs[0].shape[0]} masks of {len(self.labels)} classes"

    @property
    def has_boxes(self) -> bool:
        """Of its own. Otherwise an object's box is its mask's."""
        return any(each.name == "boxes" for each in self.flat.outputs)

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        tables = [name for name, shape in shapes.items() if len(shape) == 2]
        maps = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape[1:]) > 1]
        fitting = [name for name in maps if any(shapes[each][0] == shapes[name][0] for each in tables)]
        if not (masks := likeliest(fitting, "pred_masks", "masks", "masks_queries_logits")):
            return None
        beside = {name: shapes[name] for name in tables if shapes[name][0] == shapes[masks][0]}
        # Three classes and no object look like a box.
        if "class_queries_logits" not in beside and (found := super().choose(beside)):
            return found | {"masks": masks}
        logits = likeliest(list(beside), "class_queries_logits", "logits", "pred_logits", "scores")
        return {"logits": logits, "masks": masks} if logits else None

    @classmethod
    def describe(
        cls, name: TaskName, outputs: Sequence[TensorSpec], rows: Floats, stated: Mapping[str, Any]
    ) -> Fields:
        """As a detector, which has no use for the masks."""
        (*tables, masks), found = outputs, RowFormat(tuple(outputs)).split(rows)
        boxes = found.get("boxes", np.zeros((len(rows), masks.shape[0], 4)))
        specs = tables[0], TensorSpec(name="boxes", shape=boxes.shape[1:])
        fields = super().describe(name, specs, joined([found["logits"], boxes]), stated)
        return fields | {"outputs": (*tables, with_stride(masks))}

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        assert into.size
        (queries, found), logits = self.ranked(outputs, self.threshold), outputs["masks"]
        to_grid, to_image = self._taps(logits.shape[1:], into.size)
        if self.postprocessing.scores_masks:  # It only lowers a score, so no object has been missed.
            sureness = {at: _sureness(logits[at], *to_grid) for at in set(queries.tolist())}
            scores = found.scores * [sureness[at] for at in queries.tolist()]
            kept = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > self.threshold)]
            queries, found = queries[kept], replace(found, scores=scores)[kept]
        by_query = {at: Mask.enlarged(logits[at], *to_image) for at in set(queries.tolist())}
        masks = np.array([by_query[at] for at in queries.tolist()], object)
        if self.has_boxes:
            boxes = self.in_image(found.boxes, into.size)
        else:
            boxes = np.array([each.box for each in masks], float).reshape(-1, 4)
        found = replace(found, boxes=boxes, masks=masks)
        return replace(into, detections=found[np.array([each.area > 0 for each in masks], bool)])

    def _taps(self, own: tuple[int, ...], image: Size) -> tuple[list[Taps], list[Taps]]:
        """To the part of the grid that the image lies on, where masks are scored, and to the image."""
        steps, preprocessing = self.postprocessing, self.manifest.preprocessing
        grid, placed = steps.mask_grid or own, np.reshape(preprocessing.placed(image), (2, 2))
        starts, lengths = placed * grid / preprocessing.size
        to_grid = [
            Taps.resizing(own[axis], grid[axis]).only(slice(int(start), int(np.ceil(end))))
            for axis, (start, end) in enumerate(zip(starts, starts + lengths, strict=True))
        ]
        if not (steps.mask_grid or steps.mask_resizing == "nearest"):
            return to_grid, list(taps_for(own, image, preprocessing, "bilinear"))
        resizing = Taps.nearest if steps.mask_resizing == "nearest" else Taps.resizing
        pairs = zip(to_grid, image, strict=True)
        return to_grid, [each.then(resizing(each.cells.shape[1], side)) for each, side in pairs]

    def result_bytes(self, size: Size, *, saved: bool) -> int:
        count, rows, columns = self.flat.outputs[-1].shape
        edges = (self.postprocessing.top_k or count) * size[1] * min(rows + 1, _EDGES_IN_A_COLUMN)
        grid = self.postprocessing.mask_grid or (rows, columns)
        # Drawing decodes one mask at a time.
        one = 2 * size[0] * size[1] + 16 * (size[0] * columns + grid[0] * grid[1])
        return super().result_bytes(size, saved=saved) + working_bytes(size) + one + _BYTES_OF_AN_EDGE * edges

    def agreement(self, anchors: Floats | None) -> Agreement:
        return SameInstances(anchors, self)

    def answer(self, prediction: Prediction) -> Array:
        """A detector's row for each object, then its mask's share of the image and evenly spaced pixels."""
        assert prediction.detections is not None and prediction.detections.masks is not None
        assert prediction.size
        about = super().answer(prediction)
        about[:, 2:] *= self.has_boxes  # One stray pixel would move a mask's box far.
        rows, columns = ((2 * np.arange(_SAMPLES) + 1) * side // (2 * _SAMPLES) for side in prediction.size)
        masks = prediction.detections.masks[: len(about)]
        shapes = [(each.area / np.prod(each.size), *each.sampled(rows, columns).ravel()) for each in masks]
        return np.hstack([about, np.reshape(shapes, (-1, 1 + _SAMPLES**2))]).astype(np.float32)

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        overlaps = sampled_ious(ours[:, 7:], theirs[:, 7:], spared=1) * (ours[:, :1] == theirs[:, 0])
        same_masks = (overlaps >= 1 - SAME) & np.isclose(ours[:, 6:7], theirs[:, 6], SAME, 1e-4)
        first, second = (each[:, 1] > self.postprocessing.threshold for each in (ours, theirs))
        agreed = int(hits_among(overlaps[first][:, second]).sum())
        is_same = best_are_same(ours[:, :6], theirs[:, :6], same_masks)
        return Likeness(is_same, agreed, int(max(first.sum(), second.sum())))

    def scorer(self) -> Scorer:
        return CocoScorer("segm", "bbox")

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        pairs = zip(super().rows(prediction), prediction.boxes or (), strict=True)
        return [(*row, each.runs and each.runs.area) for row, each in pairs]

    def draw(self, prediction: Prediction, image: Image.Image) -> Image.Image:
        assert prediction.detections is not None
        return super().draw(prediction, drawing.masked(image, prediction.detections))


def _sureness(logits: Floats, down: Taps, across: Taps) -> float:
    """The mean probability of the pixels that are in the mask."""
    rows, columns = reaching(down, logits > 0, 0), reaching(across, logits > 0, 1)
    values = (
        down.only(rows).along(across.only(columns).along(logits, 1), 0) if rows and columns else logits[:0]
    )
    inside = values[values > 0]
    return float(np.mean(1 / (1 + np.exp(-inside)))) if inside.size else 0.0


TASK = Instances
