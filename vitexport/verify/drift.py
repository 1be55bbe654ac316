"""How far one model's outputs are from another's, summed as they stream past."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle.reading import Floats
from vitexport.tasks.task import Agreement
from vitexport.verify.intervals import lower_end, upper_end

_TINY = 1e-30
_ONE_SIDED_95 = 1.645


class Drift:
    def __init__(self, agreement: Agreement, views: int = 1) -> None:
        """`views` is how many samples are cut from each image."""
        self.agreement, self._views = agreement, views
        self._independent: tuple[int, float] | None = None
        self.samples = 0
        self.max_abs_error = self.peak = 0.0
        self._pooled = 0
        self._cosines = self._errors = self._errors_squared = self._energy = 0.0
        self._total = np.zeros(1)
        if agreement.anchors:
            self._pool(np.array(agreement.anchors))

    def add(self, outputs: Floats, reference: Floats) -> None:
        got, wanted = outputs.astype(np.float64), reference.astype(np.float64)
        # NaN spreads into every figure, and fails every gate.
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.square(got - wanted).sum(axis=1)
            lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
            self._cosines += float((((got * wanted).sum(axis=1) + _TINY) / (lengths + _TINY)).sum())
            self.max_abs_error = float(np.maximum(self.max_abs_error, np.abs(got - wanted).max()))
        self.samples += len(wanted)
        self.agreement.add(got, wanted)
        self._errors += float(errors.sum())
        self._errors_squared += float(np.square(errors).sum())
        self.peak = max(self.peak, float(np.abs(wanted).max()))
        self._pool(wanted)

    @property
    def top1_agreement(self) -> float:
        return self.agreement.tally().agreed / self.samples

    def rest_on(self, images: int, agreement: float = 1.0) -> None:
        """Only so many of the images are independent, and those agree so often."""
        self._independent = images, agreement

    @property
    def images(self) -> int:
        """Crops of one image count as one."""
        return self.samples // self._views

    @property
    def evidence(self) -> tuple[float, int]:
        """The agreement and the number of images that a pass can rest on."""
        images, agreement = self._independent or (self.images, 1.0)
        return min(agreement, self.top1_agreement), images

    @property
    def agreement_interval(self) -> tuple[float, float]:
        """Similar images can show that a file fails on them, but add nothing to the lower end."""
        return lower_end(*self.evidence), upper_end(self.top1_agreement, self.images)

    @property
    def clear_samples(self) -> int:
        return self.agreement.tally().clear

    @property
    def clear_agreement(self) -> float:
        """Top-1 agreement without the near ties, which any rounding may flip."""
        tally = self.agreement.tally()
        return tally.clear_agreed / tally.clear if tally.clear else 1.0

    @property
    def cosine(self) -> float:
        return self._cosines / self.samples

    @property
    def relative_error(self) -> float:
        """The RMS error, over the RMS difference between an image's outputs and the average image's.

        A model that ignores its input scores 1 or more. By cosine it may score 0.99, when most of each
        output is a constant, as it is with random weights. In JSON its key is `noise`.
        """
        return math.sqrt(self._relative_errors()[0])

    @property
    def relative_error_bound(self) -> float:
        """The upper end of a one-sided 95% interval: the fewer the samples, the higher."""
        mean, mean_square = self._relative_errors()
        variance = max(mean_square - mean * mean, 0) / max(self.samples - 1, 1)
        return math.sqrt(mean + _ONE_SIDED_95 * math.sqrt(variance))

    @property
    def smoothed_disagreement(self) -> tuple[float, float]:
        """An estimate of the fraction that disagree, and its one-sided 95% margin. Views are of one image."""
        by_image = self.agreement.smoothed_disagreements().reshape(self._views, -1).mean(axis=0)
        return float(by_image.mean()), _ONE_SIDED_95 * math.sqrt(by_image.var() / max(self.images - 1, 1))

    def _relative_errors(self) -> tuple[float, float]:
        """The mean and the mean square of a sample's squared error, in units of the spread."""
        if (errors := self.agreement.squared_errors()) is not None:
            with np.errstate(over="ignore"):
                return float(errors.mean()), float(np.square(errors).mean())
        about_mean = self._energy - float(np.square(self._total).sum()) / self._pooled
        spread = max(about_mean / max(self._pooled - 1, 1), _TINY)
        return self._errors / self.samples / spread, self._errors_squared / self.samples / spread**2

    def _pool(self, outputs: NDArray[np.float64]) -> None:
        self._pooled += len(outputs)
        self._total = self._total + outputs.sum(axis=0)
        self._energy += float(np.square(outputs).sum())


_KEPT = 6


@dataclass(frozen=True)
class Drifted:
    source: Path | int
    """A file, or a place among the stored images."""
    error: float
    """The RMS over its outputs."""
    got: Floats
    wanted: Floats


class Worst:
    def __init__(self) -> None:
        self.samples: list[Drifted] = []

    def add(self, source: Path | int, got: Floats, wanted: Floats) -> None:
        with np.errstate(all="ignore"):
            error = float(np.nan_to_num(np.sqrt(np.square(got - wanted).mean()), nan=np.inf, posinf=np.inf))
        self.samples.append(Drifted(source, error, got, wanted))
        self.samples = sorted(self.samples, key=lambda each: -each.error)[:_KEPT]
