"""How far two detectors agree: by mAP, with the reference's detections as the truth."""

from typing import TYPE_CHECKING

import numpy as np

from vitexport.bundle import Floats
from vitexport.tasks.agreement import Agreement, Rows, Tally
from vitexport.tasks.average_precision import MOST_DETECTIONS, Matches

if TYPE_CHECKING:
    from vitexport.tasks.detect import Detect

ENOUGH_OBJECTS = 30
"""With fewer, one miss is the whole default budget."""
_COMPARED_QUERIES, _SPARE, _SPARE_WITH_RANDOM_WEIGHTS = 10, 1, 30
"""Where queries are chosen by a top-k, a near tie may leave one without its match. Untrained, most tie."""


class SameBoxes(Agreement):
    name = "mAP50"
    tied_fraction = 0.1  # RT-DETR and its kin choose their queries by a top-k of thousands.
    is_biased = True

    def __init__(self, anchors: Floats | None, task: "Detect") -> None:
        super().__init__(anchors)
        self._task, self._matches = task, Matches()
        self._samples = self._quiet = 0

    def compared(self, got: Rows, wanted: Rows) -> dict[str, tuple[Rows, Rows]]:
        """The reference's best queries, each with the nearest of the model's: their order means nothing."""
        pairs = [self._paired(*each) for each in zip(got, wanted, strict=True)]
        return {
            name: (np.array([each[name][0] for each in pairs]), np.array([each[name][1] for each in pairs]))
            for name in pairs[0]
        }

    def _paired(self, got: Rows, wanted: Rows) -> dict[str, tuple[Rows, Rows]]:
        ours, theirs = (self._task.queries(self._task.flat.split(each)) for each in (got, wanted))
        spare = _SPARE_WITH_RANDOM_WEIGHTS if self._task.manifest.random_weights else _SPARE
        best = np.argsort(-self._task.scores(theirs).max(axis=1), kind="stable")[: _COMPARED_QUERIES + spare]
        if not np.isfinite(got).all():  # In whichever query, it must fail the gate.
            ours = {name: np.full_like(each, np.nan) for name, each in ours.items()}
        with np.errstate(invalid="ignore", over="ignore"):
            distances = sum(
                np.array([np.square(ours[name] - query).mean(axis=1) for query in each[best]])
                / max(each.var(axis=0).mean(), 1e-30)
                for name, each in theirs.items()
            )
        nearest = np.argmin(distances, axis=1)
        matched = np.sort(np.argsort(np.min(distances, axis=1), kind="stable")[:_COMPARED_QUERIES])
        best, nearest = best[matched], nearest[matched]
        return {name: (ours[name][nearest].ravel(), each[best].ravel()) for name, each in theirs.items()}

    def add(self, got: Rows, wanted: Rows) -> None:
        for ours, theirs in zip(got, wanted, strict=True):
            found = self._task.detections(self._task.flat.split(ours), 0)
            truth = self._task.detections(self._task.flat.split(theirs), self._task.threshold)
            self._matches.add(found[:MOST_DETECTIONS], truth[:MOST_DETECTIONS])
            self._quiet += bool(np.isfinite(ours).all() and not (found.scores > self._task.threshold).any())
        self._samples += len(got)

    @property
    def is_evidence(self) -> bool:
        return self._matches.objects >= ENOUGH_OBJECTS

    def smoothed_disagreements(self) -> Rows:
        return self._matches.pooled_losses()

    def tally(self) -> Tally:
        """Where the reference finds nothing at all, so must the model."""
        if not self._matches.objects:
            return Tally(self._quiet)
        return Tally(self._samples * self._matches.mean_average_precision())
