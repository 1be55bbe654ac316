"""Regression: the outputs are quantities. Two models agree when they are close, for the outputs' spread."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vitexport.bundle import Floats, Tensors
from vitexport.names import OUTPUT
from vitexport.phrases import counted
from vitexport.tasks.agreement import LEAST_SPREAD, Agreement, Rows, Tally
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

TOLERANCE = 0.25
"""Of the outputs' spread. Normal errors at the default budget's limit stay within it 96% of the time."""
_ENOUGH_FOR_A_SPREAD = 8


class CloseValues(Agreement):
    """Each output is measured in units of its own spread, since they may differ in scale."""

    name = "agreement within a quarter of the outputs' spread"
    fp16_cosine = None  # The cosine of one value is only its sign.

    def tally(self) -> Tally:
        return Tally(int((self._by_output().mean(axis=1) <= TOLERANCE**2).sum()))

    def squared_errors(self) -> Rows:
        """The worst output's."""
        errors = self._by_output()
        return errors[:, errors.mean(axis=0).argmax()]

    def _by_output(self) -> Rows:
        # On photos that are foreign to it the model may give wild values, which would hide any error.
        pool = np.array(self.wanted + self.anchors * (len(self.wanted) < _ENOUGH_FOR_A_SPREAD))
        spread = np.maximum(pool.std(axis=0, ddof=len(pool) > 1), LEAST_SPREAD * np.abs(pool).max(axis=0))
        with np.errstate(invalid="ignore", over="ignore"):
            return np.square(np.subtract(self.got, self.wanted) / spread.clip(min=1e-30))


class Regress(Task):
    needs_varied_outputs = False  # Its error is measured against its spread on those very images.
    columns = ("index", "label", "value")

    def __str__(self) -> str:
        return counted(self.manifest.output_size, "regression value")

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        return replace(into, values=outputs[OUTPUT].tolist())

    def agreement(self, anchors: Floats | None) -> Agreement:
        return CloseValues(anchors)

    def captions(self, prediction: Prediction) -> list[str]:
        numbers = [f"{value:.7g}" for value in prediction.values or ()]
        return [" ".join(pair) for pair in zip(self.labels, numbers, strict=True)] if self.labels else numbers

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        values = enumerate(prediction.values or ())
        return [(at, self.labels[at] if self.labels else None, value) for at, value in values]


TASK = Regress
