"""How far one model's outputs are from another's, summed as they stream past."""

import math

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle.reading import Floats
from vitexport.evaluate.agreement import Classes, Neighbours

_TINY = 1e-30


class Drift:
    def __init__(self, anchors: Floats | None = None, *, embeddings: bool = False) -> None:
        """`anchors` are the reference's outputs on other pictures: a scale for `noise`, and neighbours."""
        self.embeddings = embeddings
        self._answers = Neighbours(anchors) if embeddings else Classes()
        self.samples = 0
        self.max_abs_error = self.peak = 0.0
        self._pooled = 0
        self._cosines = self._errors = self._errors_squared = self._energy = 0.0
        self._total = np.zeros(1)
        if anchors is not None:
            self._pool(anchors.astype(np.float64))

    def add(self, logits: Floats, reference: Floats) -> None:
        got, wanted = logits.astype(np.float64), reference.astype(np.float64)
        # NaN spreads into every figure, and fails every gate.
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.square(got - wanted).sum(axis=1)
            lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
            self._cosines += float((((got * wanted).sum(axis=1) + _TINY) / (lengths + _TINY)).sum())
            self.max_abs_error = float(np.maximum(self.max_abs_error, np.abs(got - wanted).max()))
        self.samples += len(wanted)
        self._answers.add(got, wanted)
        self._errors += float(errors.sum())
        self._errors_squared += float(np.square(errors).sum())
        self.peak = max(self.peak, float(np.abs(wanted).max()))
        self._pool(wanted)

    @property
    def top1_agreement(self) -> float:
        return self._answers.tally().agreed / self.samples

    @property
    def clear_samples(self) -> int:
        return self._answers.tally().clear

    @property
    def clear_agreement(self) -> float:
        """Top-1 agreement without the near ties, which any rounding may flip."""
        tally = self._answers.tally()
        return tally.clear_agreed / tally.clear if tally.clear else 1.0

    @property
    def cosine(self) -> float:
        return self._cosines / self.samples

    @property
    def noise(self) -> float:
        """The RMS error, over the RMS difference between a picture's logits and the average picture's.

        A model that ignores its input scores 1 or more. By cosine it may score 0.99, when most of each
        answer is a constant, as it is with random weights.
        """
        return math.sqrt(self._errors / self.samples / self._spread)

    @property
    def noise_bound(self) -> float:
        """`noise` at the upper end of a one-sided 95% interval: the fewer the samples, the higher."""
        mean = self._errors / self.samples
        variance = max(self._errors_squared / self.samples - mean * mean, 0) / max(self.samples - 1, 1)
        return math.sqrt((mean + 1.645 * math.sqrt(variance)) / self._spread)

    @property
    def _spread(self) -> float:
        about_mean = self._energy - float(np.square(self._total).sum()) / self._pooled
        return max(about_mean / max(self._pooled - 1, 1), _TINY)

    def _pool(self, logits: NDArray[np.float64]) -> None:
        self._pooled += len(logits)
        self._total = self._total + logits.sum(axis=0)
        self._energy += float(np.square(logits).sum())
