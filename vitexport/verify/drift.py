"""How far one model's outputs are from another's, summed as they stream past."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitexport.bundle import Floats
from vitexport.tasks.agreement import Agreement, Rows
from vitexport.tasks.rows import RowFormat
from vitexport.verify.intervals import lower_end, upper_end

_TINY = 1e-30
_CONSTANT = 1e-12
"""An output that varies less, such as a grid of anchors, has no spread. Its size is then the scale."""
_ONE_SIDED_95 = 1.645


class _Errors:
    """Of one output."""

    def __init__(self) -> None:
        self.largest: list[float] = []
        """Each sample's."""
        self.peak = self.cosines = 0.0
        self._pooled = 0
        self._errors = self._errors_squared = self._energy = 0.0
        self._total = np.zeros(1)

    def add(self, got: Rows, wanted: Rows) -> None:
        # NaN spreads into every figure, and fails every gate.
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.square(got - wanted).sum(axis=1)
            lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(wanted, axis=1)
            self.cosines += float((((got * wanted).sum(axis=1) + _TINY) / (lengths + _TINY)).sum())
            self.largest += np.abs(got - wanted).max(axis=1).tolist()
        self._errors += float(errors.sum())
        self._errors_squared += float(np.square(errors).sum())
        self.peak = max(self.peak, float(np.abs(wanted).max()))
        self.pool(wanted)

    def pool(self, outputs: Rows) -> None:
        self._pooled += len(outputs)
        self._total = self._total + outputs.sum(axis=0)
        self._energy += float(np.square(outputs).sum())

    def relative(self, may_be_constant: bool) -> tuple[float, float]:
        """The mean and the mean square of a sample's squared error, in units of the spread."""
        about_mean = self._energy - float(np.square(self._total).sum()) / self._pooled
        if may_be_constant and about_mean <= _CONSTANT * self._energy:
            about_mean = self._energy
        spread, samples = max(about_mean / max(self._pooled - 1, 1), _TINY), len(self.largest)
        return self._errors / samples / spread, self._errors_squared / samples / spread**2


class Drift:
    """Of a model with several outputs, each figure is the worst output's."""

    def __init__(self, agreement: Agreement, views: int = 1, flat: RowFormat | None = None) -> None:
        """`views` is how many samples are cut from each image. `flat` thins the rows that are added."""
        self.agreement, self._views, self._flat = agreement, views, flat
        self._independent: tuple[int, float] | None = None
        self.samples = 0
        self._outputs = defaultdict[str, _Errors](_Errors)
        if agreement.anchors:
            anchors = np.array(agreement.anchors)
            for name, (_, wanted) in agreement.compared(anchors, anchors).items():
                self._outputs[name].pool(wanted)

    def add(self, outputs: Floats, reference: Floats) -> None:
        got, wanted = (
            (self._flat.thin(each) if self._flat else each).astype(np.float64)
            for each in (outputs, reference)
        )
        self.samples += len(wanted)
        self.agreement.add(got, wanted)
        for name, pair in self.agreement.compared(got, wanted).items():
            self._outputs[name].add(*pair)

    @property
    def max_abs_error(self) -> float:
        return float(np.max([each.largest for each in self._outputs.values()]))

    def largest_error(self, spared: float = 0) -> tuple[float, float, str]:
        """With its output's largest value, and that output in words. A fraction of samples is `spared`."""
        found = [
            (float(np.sort(each.largest)[-1 - int(spared * self.samples)]), each.peak, self._place(name))
            for name, each in self._outputs.items()
        ]
        return found[np.argmax([error / (peak + _TINY) for error, peak, _ in found])]

    @property
    def worst_output(self) -> str:
        """In words, for the end of a phrase about the relative error."""
        return self._place(self._furthest()[0])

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
        return float(np.min([each.cosines for each in self._outputs.values()])) / self.samples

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
        return self._furthest()[1]

    def _furthest(self) -> tuple[str, tuple[float, float]]:
        found = [(name, each.relative(len(self._outputs) > 1)) for name, each in self._outputs.items()]
        return found[np.argmax([mean for _, (mean, _) in found])]  # Unlike max, it takes a NaN.

    def _place(self, name: str) -> str:
        return f" in {name}" * (len(self._outputs) > 1)


_KEPT = 6


@dataclass(frozen=True)
class Drifted:
    source: Path | int
    """A file, or a place among the built-in photos."""
    error: float
    """The RMS over its outputs."""
    got: Floats
    wanted: Floats


class Worst:
    def __init__(self, flat: RowFormat) -> None:
        self._flat = flat
        self.samples: list[Drifted] = []

    def add(self, source: Path | int, got: Floats, wanted: Floats) -> None:
        if len(got) != len(wanted):
            got = self._flat.thin(got)
        with np.errstate(all="ignore"):
            error = float(np.nan_to_num(np.sqrt(np.square(got - wanted).mean()), nan=np.inf, posinf=np.inf))
        self.samples.append(Drifted(source, error, got, wanted))
        self.samples = sorted(self.samples, key=lambda each: -each.error)[:_KEPT]
