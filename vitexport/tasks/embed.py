"""Embedding: a vector for each image. Two models agree when an image's nearest neighbour is the same."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vitexport.bundle import Array, Floats, Tensors
from vitexport.names import OUTPUT
from vitexport.tasks.agreement import Agreement, Likeness, Rows, Scorer, Tally
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

CLEAR_LEAD = 0.05
"""In cosine. It is several times what an error within the INT8 gate does to a similarity."""
GALLERY = 1000
"""Neighbours are sought among this many images at a time, so that memory stays flat."""
_VOTERS, _TEMPERATURE, _QUERIES = 20, 0.07, 256


class NearestNeighbour(Agreement):
    """Each embedding is a query into the reference's embeddings of the other images."""

    name, unit = "nearest-neighbour agreement", "nearest neighbour"
    fp16_cosine = 0.9995
    cosine_per_disagreement = 1 / 3
    """A budget of 3% disagreement asks for a mean cosine of 0.99."""
    _settled = Tally()

    def add(self, got: Rows, wanted: Rows) -> None:
        super().add(got, wanted)
        if len(self.got) >= GALLERY:
            self._settled, self.got, self.wanted = self.tally(), [], []

    def tally(self) -> Tally:
        if not self.got:
            return self._settled
        queries, gallery = _unit(self.got), _unit(self.wanted + self.anchors)
        wanted = gallery[: len(queries)] @ gallery.T
        # An image is not its own neighbour, and nor is a copy of it.
        itself = np.where(wanted > 1 - 1e-9, -np.inf, 0)
        valid = np.isfinite(queries).all(axis=1)
        got = np.nan_to_num(queries) @ gallery.T
        return self._settled.including(got + itself, wanted + itself, CLEAR_LEAD, valid)


def _unit(rows: list[Rows] | list[Floats]) -> Rows:
    with np.errstate(invalid="ignore"):
        return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)


class NeighbourVote(Scorer):
    """Each image is given the class that its nearest others vote for, weighted as in DINO's evaluation."""

    def __init__(self) -> None:
        self._embeddings: list[Floats] = []
        self._classes: list[int] = []

    def add(self, prediction: Prediction, truth: int) -> None:
        assert prediction.embedding is not None
        self._embeddings.append(prediction.embedding)
        self._classes.append(truth)

    def metrics(self) -> dict[str, float]:
        classes, right = np.array(self._classes), 0
        if len(set(self._classes)) < 2:
            return {}
        units, voters = np.nan_to_num(_unit(self._embeddings)), min(_VOTERS, len(classes) - 1)
        for start in range(0, len(units), _QUERIES):
            cosines = units[start : start + _QUERIES] @ units.T
            np.fill_diagonal(cosines[:, start:], -np.inf)
            for row, truth in zip(cosines, classes[start:], strict=False):
                nearest = np.argpartition(-row, voters - 1)[:voters]
                right += np.bincount(classes[nearest], np.exp(row[nearest] / _TEMPERATURE)).argmax() == truth
        return {"knn_top1": float(right / len(classes))}


class Embed(Task):
    has_labels = can_be_drawn = False
    truth = "groups"
    measure = "is the mean cosine"
    columns = ("row",)

    def __str__(self) -> str:
        return f"an embedding of {self.manifest.output_size} values"

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        return replace(into, embedding=outputs[OUTPUT])

    def agreement(self, anchors: Floats | None) -> Agreement:
        return NearestNeighbour(anchors)

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        return super().likeness(ours, theirs)._replace(agreed=float(np.dot(*_unit([ours, theirs]))))

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        return [(prediction.row,)]

    def scorer(self) -> Scorer:
        return NeighbourVote()


TASK = Embed
