"""Classification: a score for each class. Two models agree when their top class is the same."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from vitexport.bundle import Array, Floats, Tensors
from vitexport.names import OUTPUT, Scores
from vitexport.tasks.agreement import Agreement, Likeness, Rows, Tally, is_clear
from vitexport.tasks.prediction import Prediction, Score
from vitexport.tasks.task import SAME, Task

CLEAR_LEAD = math.log(2)
"""A top class this far ahead in logits is twice as likely as the next."""
_TYPICAL_LEAD = 4
"""With less, easy images would count. With more, the estimate would be as erratic as the count itself."""
_CONTENDERS = 8
RANKED = 10
"""The classes of an answer. The better half are compared, so that a tie at the end does not matter."""


def as_logits(outputs: Rows, probabilities: bool) -> Rows:
    """With a column for each choice: a lone output is a yes, in column 0, against a no."""
    if outputs.shape[1] == 1:
        outputs = np.hstack([outputs, 1 - outputs if probabilities else np.zeros_like(outputs)])
    return np.log(outputs.clip(min=1e-30)) if probabilities else outputs


def as_scores(logits: Floats, kind: Scores) -> Rows:
    """With the classes in the last axis."""
    values = logits.astype(np.float64)
    if kind == "given":
        return values
    with np.errstate(invalid="ignore"):
        if kind == "sigmoid":
            return np.exp(values - np.logaddexp(values, 0))
        odds = np.exp(values - values.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)


class TopClass(Agreement):
    name = "top-1 agreement"

    def __init__(self, anchors: Floats | None = None, *, probabilities: bool = False) -> None:
        super().__init__(anchors)
        self._probabilities, self._tally = probabilities, Tally()

    def add(self, got: Rows, wanted: Rows) -> None:
        valid = np.isfinite(got).all(axis=1)
        got, wanted = (as_logits(each, self._probabilities) for each in (got, wanted))
        self._tally = self._tally.including(got, wanted, CLEAR_LEAD, valid)
        with np.errstate(invalid="ignore"):
            got, wanted = (each - each.max(axis=1, keepdims=True) for each in (got, wanted))
        best = np.argsort(-np.maximum(got, wanted), axis=1)[:, :_CONTENDERS]
        got = np.where(np.reshape(valid, (-1, 1)), got, np.nan)
        super().add(*(np.take_along_axis(each, best, axis=1) for each in (got, wanted)))

    def smoothed_disagreements(self) -> Rows:
        """The total variation distance between the two softmaxes, which at a temperature of 0 is the count.

        The temperature gives the median image a fixed lead, so the scale of a model's logits does not matter.
        """
        logits = np.array([self.got, self.wanted])
        lead = float(np.median(-np.sort(logits[1], axis=1)[:, -2]))
        odds = np.exp(logits * _TYPICAL_LEAD / max(lead, 1e-30))
        got, wanted = odds / odds.sum(axis=2, keepdims=True)
        return np.abs(got - wanted).sum(axis=1) / 2

    def tally(self) -> Tally:
        return self._tally


class Classify(Task):
    ranks_classes = chooses_classes = has_smoothed_disagreement = True
    truth = "classes"
    settings = ("scores",)
    measure = "of the top classes are the same"
    columns = ("rank", "index", "label", "score")
    threshold: float = 0

    def __str__(self) -> str:
        return f"{self.manifest.output_size} classes"

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        scores = as_scores(outputs[OUTPUT], self.manifest.scores)
        ranked = np.argsort(-outputs[OUTPUT], kind="stable")
        best = ranked[self.wanted[ranked]][:top].tolist()
        best = [index for index in best if scores[index] >= self.threshold] if self.threshold else best
        return replace(into, top=[Score(index, self.labels[index], float(scores[index])) for index in best])

    def agreement(self, anchors: Floats | None) -> Agreement:
        return TopClass(anchors, probabilities=self.manifest.scores == "given")

    def answer(self, prediction: Prediction) -> Array:
        return np.array([(each.index, each.score) for each in prediction.top[:RANKED]])

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        scores = dict(ours.tolist())
        found = [(scores.get(index, ours[-1, 1]), score) for index, score in theirs[: RANKED // 2]]
        is_same = all(math.isclose(*each, rel_tol=SAME, abs_tol=1e-4) for each in found)
        return Likeness(is_same, self._choice(*ours[0]) == self._choice(*theirs[0]))

    def accuracy(self, prediction: Prediction, truth: int) -> float:
        return float(self._choice(prediction.top[0].index, prediction.top[0].score) == truth)

    def _choice(self, best: int, score: float) -> int:
        """As `as_logits` counts them: a lone output that says no is class 1."""
        return int(score < 0.5 if self.manifest.output_size == 1 else best)

    def captions(self, prediction: Prediction) -> list[str]:
        return list(map(str, prediction.top)) or ["no class over the threshold"]

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        return [(rank, *astuple(each)) for rank, each in enumerate(prediction.top, 1)]

    def summary(self, output: Floats) -> str | None:
        is_index = not self.manifest.labels and bool(np.isfinite(output).all())
        return f"{'class ' * is_index}{super().summary(output)}"

    def tells_apart(self, outputs: Floats) -> bool:
        logits = as_logits(outputs.astype(np.float64), self.manifest.scores == "given")
        return len(set(logits.argmax(axis=1)[is_clear(logits, CLEAR_LEAD)])) > 1


TASK = Classify
