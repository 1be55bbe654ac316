"""Comparing a model's predictions with its reference's, and with the truth."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitexport.bundle import Floats
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.rows import RowFormat

Rows = NDArray[np.float64]

LEAST_SPREAD = 1e-3
"""Of an output's size, so that rounding a constant one is no infinite error."""


@dataclass(frozen=True)
class Tally:
    agreed: float = 0
    """How many samples agree. For a metric such as mAP, that metric times the samples."""
    clear: int = 0
    """The samples whose prediction is no near tie."""
    clear_agreed: int = 0

    def including(self, got: Rows, wanted: Rows, lead: float, valid: ArrayLike) -> "Tally":
        """Each row scores the candidates for one sample."""
        clear = is_clear(wanted, lead)
        agreed = (got.argmax(axis=1) == wanted.argmax(axis=1)) & np.asarray(valid, bool)
        count, of_clear, of_both = (int(each.sum()) for each in (agreed, clear, agreed & clear))
        return Tally(self.agreed + count, self.clear + of_clear, self.clear_agreed + of_both)


class Likeness(NamedTuple):
    """Of two final answers for one image."""

    is_same: bool
    """But for rounding."""
    agreed: float
    of: float = 1


def is_clear(scores: Rows, lead: float) -> NDArray[np.bool_]:
    """For each row, whether its best is that far ahead of the next."""
    ranked = np.sort(scores, axis=1)
    with np.errstate(invalid="ignore"):
        return ranked[:, -1] - ranked[:, -min(2, ranked.shape[1])] >= lead


class Agreement(ABC):
    """Counts how often a model predicts what its reference does. The attributes are its terms in a gate."""

    name: str
    unit = "prediction"
    fp16_cosine: float | None = 0.999
    """The least mean cosine for FP16."""
    cosine_per_disagreement: float | None = None
    """How far the cosine may fall with the budget, where near ties are too common for the count to fail."""
    tied_fraction = 0.0
    """Of the images, on which a near tie inside the model may fall the other way even in FP32."""
    is_biased = False
    """Whether it comes out too high on few images, so that the smoothed disagreement must bear it out."""

    def __init__(self, anchors: Floats | None = None, flat: RowFormat | None = None) -> None:
        """`anchors` are the reference's outputs on other images: a scale for errors, and neighbours."""
        self.anchors = [] if anchors is None else list(anchors.astype(np.float64))
        self.flat = flat
        self.got: list[Rows] = []
        self.wanted: list[Rows] = []

    def compared(self, got: Rows, wanted: Rows) -> dict[str, tuple[Rows, Rows]]:
        """What errors are measured on, by output. Each has its own scale, and the worst one counts."""
        if self.flat is None:
            return {"": (got, wanted)}
        ours, theirs = (self.flat.thinned.split(each) for each in (got, wanted))
        return {name: (ours[name].reshape(len(got), -1), theirs[name].reshape(len(got), -1)) for name in ours}

    def add(self, got: Rows, wanted: Rows) -> None:
        self.got += list(got)
        self.wanted += list(wanted)

    @property
    def has_many_ties(self) -> bool:
        return self.cosine_per_disagreement is not None

    @property
    def is_evidence(self) -> bool:
        """Whether it rests on so many objects or pixels that it can judge a file, however few the images."""
        return False

    @abstractmethod
    def tally(self) -> Tally: ...

    def smoothed_disagreements(self) -> Rows:
        """A value for each sample, whose mean estimates the disagreement. For a task that has them."""
        raise NotImplementedError

    def squared_errors(self) -> Rows | None:
        """Each sample's squared relative error, where one scale does not suit all the outputs."""
        return None


class Scorer(ABC):
    """Measures one model's predictions against labelled data."""

    @abstractmethod
    def add(self, prediction: Prediction, truth: Any) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...
