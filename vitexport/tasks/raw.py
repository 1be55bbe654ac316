"""Any tensors, by name. What they mean is not known, so each is held to its error alone."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from vitexport.bundle import Array, Floats, Tensors, TensorSpec
from vitexport.tasks.agreement import LEAST_SPREAD, Agreement, Rows, Tally
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.regress import TOLERANCE
from vitexport.tasks.rows import RowFormat
from vitexport.tasks.task import Shapes, Task


class CloseTensors(Agreement):
    """A sample agrees if each output's error is small beside how much that output differs between images."""

    name = "agreement of every output within a quarter of its spread"

    def __init__(self, anchors: Floats | None, flat: RowFormat) -> None:
        super().__init__(anchors, flat)
        self._errors: list[Rows] = []
        self._pooled, self._sums, self._squares = 0, np.zeros(1), np.zeros(1)
        for row in self.anchors:
            self._pool(row[None])

    def add(self, got: Rows, wanted: Rows) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            self._errors += list(self._by_output(np.square(got - wanted)))
        self._pool(wanted)

    def tally(self) -> Tally:
        variance = (self._squares - np.square(self._sums) / self._pooled) / max(self._pooled - 1, 1)
        floor = LEAST_SPREAD**2 * self._squares / self._pooled
        spread = np.maximum(*self._by_output(np.array([variance, floor])))
        return Tally(int((np.array(self._errors) <= TOLERANCE**2 * spread).all(axis=1).sum()))

    def _pool(self, rows: Rows) -> None:
        self._pooled += len(rows)
        self._sums, self._squares = self._sums + rows.sum(axis=0), self._squares + np.square(rows).sum(axis=0)

    def _by_output(self, rows: Rows) -> Rows:
        return np.stack([each.sum(axis=1) for each, _ in self.compared(rows, rows).values()], axis=1)


class Raw(Task):
    needs = "any tensors"
    has_labels = can_be_drawn = needs_varied_outputs = False
    suffix = ".outputs.npz"
    columns = ("output", "min", "max", "file")

    def __str__(self) -> str:
        return ", ".join(f"{each.name} {_sides(each.shape)}" for each in self.flat.outputs)

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        return {name: name for name in shapes} or None

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        typed = {each.name: _typed(outputs[each.name], each) for each in self.flat.outputs}
        return replace(into, outputs=typed)

    def agreement(self, anchors: Floats | None) -> Agreement:
        return CloseTensors(anchors, self.flat)

    def captions(self, prediction: Prediction) -> list[str]:
        return [
            f"{name} {float(each.item()):.7g}"
            if each.size == 1
            else f"{name} {_sides(each.shape)} from {float(each.min()):.4g} to {float(each.max()):.4g}"
            for name, each in (prediction.outputs or {}).items()
        ]

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        outputs = (prediction.outputs or {}).items()
        return [(name, float(each.min()), float(each.max()), prediction.file) for name, each in outputs]

    def save(self, prediction: Prediction, file: BinaryIO) -> None:
        # np.savez takes the names as keywords, and has a `file` of its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, values in (prediction.outputs or {}).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)


def _typed(values: Array, output: TensorSpec) -> Array:
    return np.asarray(values if values.dtype == output.dtype else np.rint(values), output.dtype)


def _sides(shape: tuple[int, ...]) -> str:
    return f"({' x '.join(map(str, shape)) or 'one value'})"


TASK = Raw
