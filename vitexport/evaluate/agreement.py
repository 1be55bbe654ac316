"""How often two models give the same answer: the top class, or for embeddings the nearest neighbour."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitexport.bundle.reading import Floats

Rows = NDArray[np.float64]

CLEAR_LEAD = math.log(2)
"""A top class this far ahead in logits is twice as likely as the next."""
CLEAR_NEIGHBOUR_LEAD = 0.05
"""In cosine. It is several times what an error within the INT8 gate does to a similarity."""
GALLERY = 1000
"""Neighbours are sought among this many pictures at a time, so that memory stays flat."""


@dataclass(frozen=True)
class Tally:
    agreed: int = 0
    clear: int = 0
    clear_agreed: int = 0

    def including(self, got: Rows, wanted: Rows, lead: float, valid: ArrayLike) -> "Tally":
        """Each row scores the candidates for one sample."""
        ranked = np.sort(wanted, axis=1)
        with np.errstate(invalid="ignore"):
            clear = ranked[:, -1] - ranked[:, -min(2, ranked.shape[1])] >= lead
        agreed = (got.argmax(axis=1) == wanted.argmax(axis=1)) & np.asarray(valid, bool)
        counts = (int(each.sum()) for each in (agreed, clear, agreed & clear))
        return Tally(*map(sum, zip(counts, (self.agreed, self.clear, self.clear_agreed), strict=True)))


def interval(share: float, samples: int) -> tuple[float, float]:
    """Wilson's, at 95%. Unlike the usual one it does not shrink to nothing at 100%."""
    weight = 1.96**2 / samples
    middle = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(middle - margin, 0), min(middle + margin, 1)


class Classes:
    def __init__(self) -> None:
        self._tally = Tally()

    def add(self, got: Rows, wanted: Rows) -> None:
        if got.shape[1] == 1:  # A lone logit is a yes against a no at zero.
            got, wanted = (np.pad(logits, ((0, 0), (0, 1))) for logits in (got, wanted))
        self._tally = self._tally.including(got, wanted, CLEAR_LEAD, np.isfinite(got).all(axis=1))

    def tally(self) -> Tally:
        return self._tally


class Neighbours:
    """Each embedding is a query into the reference's embeddings of the other pictures."""

    def __init__(self, anchors: Floats | None) -> None:
        self._anchors = [] if anchors is None else list(anchors.astype(np.float64))
        self._settled = Tally()
        self._got: list[Rows] = []
        self._wanted: list[Rows] = []

    def add(self, got: Rows, wanted: Rows) -> None:
        self._got += list(got)
        self._wanted += list(wanted)
        if len(self._got) >= GALLERY:
            self._settled, self._got, self._wanted = self.tally(), [], []

    def tally(self) -> Tally:
        if not self._got:
            return self._settled
        queries, gallery = _unit(self._got), _unit(self._wanted + self._anchors)
        wanted = gallery[: len(queries)] @ gallery.T
        # A picture is not its own neighbour, and nor is a copy of it.
        itself = np.where(wanted > 1 - 1e-9, -np.inf, 0)
        valid = np.isfinite(queries).all(axis=1)
        got = np.nan_to_num(queries) @ gallery.T
        return self._settled.including(got + itself, wanted + itself, CLEAR_NEIGHBOUR_LEAD, valid)


def _unit(rows: list[Rows]) -> Rows:
    with np.errstate(invalid="ignore"):
        return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
