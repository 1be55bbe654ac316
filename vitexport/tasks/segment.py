"""Semantic segmentation: a class for each pixel. Two models are compared by the mIoU of their masks."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import reduce
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from vitexport.bundle import Array, Floats, Size, Tensors, TensorSpec
from vitexport.errors import InputError, opt
from vitexport.names import OUTPUT, TaskName
from vitexport.onnx_bytes import Writer
from vitexport.taps import Taps
from vitexport.tasks.agreement import Agreement, Likeness, Rows, Scorer, Tally
from vitexport.tasks.drawing import colour_of
from vitexport.tasks.prediction import Area, Prediction
from vitexport.tasks.resampling import bands_of, taps_for, working_bytes
from vitexport.tasks.task import Fields, Shapes, Task, add_total, likeliest, thinned

RARE = 1e-3
"""Of the pixels. A class with fewer has a handful, whose IoU would sway the mean by chance."""
_MOST_CLASSES, _PALETTE = 1 << 16, 256
_VALUES_AT_ONCE = 1 << 18
_MOST_NAMED = 5
_MASK = "mask"
_MOST_ON_A_GPU = 350_000_000
"""Enlarged logits, of two bytes each. That takes in 150 classes at 1080p."""


class Overlaps(Scorer):
    """Each class's pixels in the predictions, in the truth, and in both."""

    def __init__(self, classes: int) -> None:
        self._counts = np.zeros((3, classes), np.int64)

    def add(self, prediction: Prediction, truth: Array) -> None:
        self.count(np.asarray(prediction.mask), truth)

    def count(self, got: Array, wanted: Array) -> None:
        """A pixel that is negative in `wanted` is not counted, and one that is so in `got` is wrong."""
        got, wanted = got[wanted >= 0], wanted[wanted >= 0]
        for counts, pixels in zip(self._counts, (got[got >= 0], wanted, got[got == wanted]), strict=True):
            counts += np.bincount(pixels, minlength=len(counts))

    def mean_iou(self, least: float = 0) -> float:
        got, wanted, both = self._counts
        unions = got + wanted - both
        counted = unions > least * wanted.sum()
        return float((both[counted] / unions[counted]).mean()) if counted.any() else 0.0

    @property
    def classes_met(self) -> int:
        return int((self._counts[1] > RARE * self._counts[1].sum()).sum())

    def metrics(self) -> dict[str, float]:
        _, wanted, both = self._counts.sum(axis=1)
        return {"miou": self.mean_iou(), "pixel_accuracy": float(both / max(wanted, 1))}


class SameMask(Agreement):
    name = "mIoU"

    def __init__(self, anchors: Floats | None, task: "Segment") -> None:
        super().__init__(anchors)
        self._task, self._overlaps, self._samples = task, Overlaps(len(task.labels)), 0

    def add(self, got: Rows, wanted: Rows) -> None:
        for ours, theirs in zip(got, wanted, strict=True):
            mask, truth = (self._task.by_class(each).argmax(axis=0) for each in (ours, theirs))
            self._overlaps.count(mask if np.isfinite(ours).all() else np.full_like(mask, -1), truth)
        self._samples += len(got)

    @property
    def is_evidence(self) -> bool:
        return self._overlaps.classes_met > 1

    def tally(self) -> Tally:
        return Tally(self._samples * self._overlaps.mean_iou(min(RARE, 0.5 / len(self._task.labels))))


class Segment(Task):
    needs = "logits of shape (batch, classes, height, width)"
    is_spatial = chooses_classes = True
    measure = "of the pixels have the same class"
    truth, suffix = "masks", ".mask.png"
    columns = ("index", "label", "area", "file")

    def __str__(self) -> str:
        return "a mask of {} x {} in {} classes".format(*self.flat.outputs[0].shape[1:], len(self.labels))

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        maps = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape[1:]) > 1]
        found = likeliest(maps, "logits", "out")
        return {"logits": found} if found else None

    @classmethod
    def describe(
        cls, name: TaskName, outputs: Sequence[TensorSpec], rows: Floats, stated: Mapping[str, Any]
    ) -> Fields:
        if (classes := outputs[0].shape[0]) > _MOST_CLASSES:
            raise InputError(
                f"A mask holds {_MOST_CLASSES:,} classes, not {classes:,}.", f"Pass {opt.task('raw')}."
            )
        return super().describe(name, outputs, rows, stated) | {"classes": max(classes, 2)}

    def by_class(self, row: Array) -> Array:
        """A row of logits for each class. A lone map is class 1, against a background of class 0."""
        logits = row.reshape(self.flat.outputs[0].shape[0], -1)
        if len(logits) > 1:
            return logits
        return np.vstack([np.full_like(logits, 0.5 if self.manifest.scores == "given" else 0), logits])

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        assert into.size
        if (mask := outputs.get(_MASK)) is None:
            logits = self.by_class(outputs[OUTPUT]).reshape(-1, *outputs[OUTPUT].shape[1:])
            mask = best_class(logits, *self._taps(into.size))
        areas = np.zeros(len(self.labels), np.int64)
        for band in bands_of(into.size):  # It counts in a copy that has eight bytes for each pixel.
            areas += np.bincount(mask[band].ravel(), minlength=len(areas))
        areas *= self.wanted
        present = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist()
        return replace(into, mask=mask, classes=[Area(at, self.labels[at], int(areas[at])) for at in present])

    def shorten(self, graph: Writer, size: Size) -> list[TensorSpec]:
        """The mask itself."""
        (logits,) = self.flat.outputs
        classes, *grid = logits.shape
        batch = self.manifest.input.batches[-1]
        if not 1 < classes <= _PALETTE or batch * classes * size[0] * size[1] > _MOST_ON_A_GPU:
            return []
        rows, columns = (
            each.as_matrix(side).astype(np.float16) for each, side in zip(self._taps(size), grid, strict=True)
        )
        wide = graph.op("MatMul", graph.cast(logits.name, "float16"), columns.T)
        enlarged = graph.op("MatMul", rows[None, None], wide)
        best = graph.op("ArgMax", enlarged, axis=1, keepdims=0)
        graph.cast(graph.cast(best, "float32"), "uint8", _MASK)  # TensorRT makes bytes only of floats.
        return [TensorSpec(name=_MASK, dtype="uint8", shape=size), add_total(graph, wide, axes=3)]

    def _taps(self, size: Size) -> tuple[Taps, Taps]:
        return taps_for(self.flat.outputs[0].shape[1:], size, self.manifest.preprocessing, "bilinear")

    def result_bytes(self, size: Size, *, saved: bool) -> int:
        mask = size[0] * size[1] * (1 if len(self.labels) <= _PALETTE else 2)
        # Beside the mask are Pillow's copy of it, and a PNG that may be as large.
        masks, mixing = (4 if saved else 2) * mask, 48 * _VALUES_AT_ONCE
        return 2 * super().result_bytes(size, saved=saved) + working_bytes(size) + mixing + masks

    def agreement(self, anchors: Floats | None) -> Agreement:
        return SameMask(anchors, self)

    def answer(self, prediction: Prediction) -> Array:
        return thinned(np.asarray(prediction.mask))

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        agreed = float((ours == theirs).mean())
        return Likeness(agreed >= 0.995, agreed)

    def accuracy(self, prediction: Prediction, truth: Array) -> float | None:
        return float((np.asarray(prediction.mask) == truth)[truth >= 0].mean()) if truth.max() >= 0 else None

    def scorer(self) -> Scorer:
        return Overlaps(len(self.labels))

    def captions(self, prediction: Prediction) -> list[str]:
        classes, total = prediction.classes or [], np.asarray(prediction.mask).size
        return [f"{each.label.partition(',')[0]} {each.area / total:.1%}" for each in classes[:_MOST_NAMED]]

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        return [(*astuple(each), prediction.file) for each in prediction.classes or ()]

    def draw(self, prediction: Prediction, image: Image.Image) -> Image.Image:
        """Only the classes that the prediction lists are tinted."""
        mask = np.asarray(
            Image.fromarray(np.asarray(prediction.mask)).resize(image.size, Image.Resampling.NEAREST)
        )
        is_listed = np.isin(mask, [each.index for each in prediction.classes or ()])
        image.paste(_with_palette(mask).convert("RGB"), mask=Image.fromarray(is_listed * np.uint8(128)))
        return super().draw(prediction, image)

    def save(self, prediction: Prediction, file: BinaryIO) -> None:
        mask = np.asarray(prediction.mask)
        (_with_palette(mask) if mask.dtype == np.uint8 else Image.fromarray(mask)).save(file, "PNG")


def best_class(logits: Floats, down: Taps, across: Taps) -> Array:
    """The argmax of the bilinear enlargement, which at 150 classes and 1080p would take 1.2 GB to make.

    Between four cells that agree, their class wins. Only the other pixels are interpolated, and only in the
    classes that are somewhere near the best.
    """
    best = logits.argmax(axis=0).astype(np.uint8 if len(logits) <= _PALETTE else np.uint16)
    rivals = _rivals(logits)
    table, step = np.ascontiguousarray(np.moveaxis(logits[rivals], 0, -1)), _VALUES_AT_ONCE // len(rivals)
    whole = np.empty(size := (down.cells.shape[1], across.cells.shape[1]), best.dtype)
    for band in bands_of(size):
        mask, *corners = (best[rows[band]][:, columns] for rows in down.cells for columns in across.cells)
        whole[band] = mask
        ys, xs = np.nonzero((mask != corners[0]) | (mask != corners[1]) | (mask != corners[2]))
        for start in range(0, len(ys), step):
            y, x = ys[start : start + step] + band.start, xs[start : start + step]
            mixed = sum(
                table[rows[y], columns[x]] * (height[y] * width[x])[:, None]
                for rows, height in zip(*down, strict=True)
                for columns, width in zip(*across, strict=True)
            )
            whole[y, x] = rivals[np.argmax(mixed, axis=1)]
    return whole


def _rivals(logits: Floats) -> Array:
    """A class cannot win between four cells if its highest there is below another's lowest."""
    corners = logits[:, :-1, :-1], logits[:, :-1, 1:], logits[:, 1:, :-1], logits[:, 1:, 1:]
    floor = reduce(np.minimum, corners).max(axis=0)
    return np.flatnonzero(~(reduce(np.maximum, corners) < floor).all(axis=(1, 2)))


def _with_palette(mask: Array) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8, copy=False))
    image.putpalette([level for index in range(_PALETTE) for level in colour_of(index)])
    return image


TASK = Segment
