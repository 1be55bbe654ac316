"""What each task provides: decoding an output, putting it in words, and comparing two models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitexport.bundle.manifest import Manifest
from vitexport.bundle.reading import Floats
from vitexport.tasks.prediction import Prediction

Rows = NDArray[np.float64]


@dataclass(frozen=True)
class Tally:
    agreed: int = 0
    clear: int = 0
    """The samples whose prediction is no near tie."""
    clear_agreed: int = 0

    def including(self, got: Rows, wanted: Rows, lead: float, valid: ArrayLike) -> "Tally":
        """Each row scores the candidates for one sample."""
        clear = is_clear(wanted, lead)
        agreed = (got.argmax(axis=1) == wanted.argmax(axis=1)) & np.asarray(valid, bool)
        counts = (int(each.sum()) for each in (agreed, clear, agreed & clear))
        return Tally(*map(sum, zip(counts, (self.agreed, self.clear, self.clear_agreed), strict=True)))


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

    def __init__(self, anchors: Floats | None = None) -> None:
        """`anchors` are the reference's outputs on other images: a scale for errors, and neighbours."""
        self.anchors = [] if anchors is None else list(anchors.astype(np.float64))
        self.got: list[Rows] = []
        self.wanted: list[Rows] = []

    def add(self, got: Rows, wanted: Rows) -> None:
        self.got += list(got)
        self.wanted += list(wanted)

    @property
    def has_many_ties(self) -> bool:
        return self.cosine_per_disagreement is not None

    @abstractmethod
    def tally(self) -> Tally: ...

    def smoothed_disagreements(self) -> Rows:
        """For each sample, from 0 to 1: how near it came to disagreeing. For a task that says it has them."""
        raise NotImplementedError

    def squared_errors(self) -> Rows | None:
        """Each sample's squared relative error, where one scale does not suit all the outputs."""
        return None


class Task(ABC):
    has_labels = True
    has_smoothed_disagreement = False
    needs_varied_outputs = True
    """Whether calibration images on which the outputs hardly differ are refused."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.labels = manifest, manifest.class_names

    def __str__(self) -> str:
        return f"{self.manifest.output_size} values"

    @abstractmethod
    def decode(self, output: Floats, into: Prediction, top: int) -> Prediction:
        """`into` already has the sample's source and time."""

    @abstractmethod
    def agreement(self, anchors: Floats | None) -> Agreement: ...

    def captions(self, prediction: Prediction) -> list[str]:
        """The lines that are printed, or drawn on a video."""
        return []

    def summary(self, output: Floats) -> str | None:
        """One short line, for a report."""
        lines = self.captions(self.decode(output, Prediction(None, []), 1))
        return ", ".join(lines[:4] + ["..."] * (len(lines) > 4)) or None

    def tells_apart(self, outputs: Floats) -> bool:
        """Whether these outputs clearly differ in meaning, however little they differ in size."""
        return False
