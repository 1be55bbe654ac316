"""Which predictions a stage changes: by image, by pair of classes, and by class."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vitexport.bundle import Check, Floats, Manifest, Record
from vitexport.tasks.classify import as_logits

_MOST_PAIRS = 20
_Counts = Counter[tuple[int | None, int, int | None]]
"""Images by their true class, the reference's and the stage's."""


class Class(Record):
    index: int
    label: str

    @property
    def name(self) -> str:
        """The first of the label's synonyms."""
        return self.label.partition(",")[0]


class Flip(Record):
    source: str
    reference: Class
    predicted: Class | None
    """None where the output was NaN or infinite."""
    truth: Class | None


class ConfusedPair(Record):
    reference: Class
    predicted: Class
    count: int


class ClassFigures(Class):
    """Of the images that have this class, or without labels those to which the reference gives it."""

    samples: int
    top1_agreement: float
    top1: float | None
    reference_top1: float | None


class CheckWithChanges(Check):
    """A classifier's check on the user's images."""

    per_class: tuple[ClassFigures, ...]
    """The least agreement first."""
    confused_pairs: tuple[ConfusedPair, ...]
    """The most frequent first."""
    flipped: tuple[Flip, ...]
    wrong: tuple[Flip, ...] = ()
    """Against their labels, whether or not the reference is too."""


def best_class(output: Floats, manifest: Manifest) -> int | None:
    """None for NaN or infinity."""
    logits = as_logits(output[None].astype(np.float64), manifest.scores == "given")
    return int(logits.argmax()) if np.isfinite(output).all() else None


class Changes:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._names = manifest, manifest.class_names
        if len(self._names) == 1:
            self._names += (f"not {self._names[0]}",)
        self._counts = _Counts()
        self.flipped: list[Flip] = []
        self._wrong: list[Flip] = []

    def add(self, source: Path, truth: int | None, got: Floats, wanted: Floats) -> None:
        reference, predicted = best_class(wanted, self._manifest) or 0, best_class(got, self._manifest)
        self._counts[truth, reference, predicted] += 1
        if predicted != reference or truth not in (None, predicted):
            flip = Flip(
                source=str(source),
                reference=self._class(reference),
                predicted=None if predicted is None else self._class(predicted),
                truth=None if truth is None else self._class(truth),
            )
            self.flipped += [flip] * (predicted != reference)
            self._wrong += [flip] * (truth not in (None, predicted))

    def added_to(self, check: Check) -> CheckWithChanges:
        pairs = Counter((each.reference, each.predicted) for each in self.flipped if each.predicted)
        return CheckWithChanges(
            **dict(check),
            per_class=tuple(sorted(self._per_class(), key=lambda each: (each.top1_agreement, each.index))),
            confused_pairs=tuple(
                ConfusedPair(reference=reference, predicted=predicted, count=count)
                for (reference, predicted), count in pairs.most_common(_MOST_PAIRS)
            ),
            flipped=tuple(self.flipped),
            wrong=tuple(self._wrong),
        )

    def _per_class(self) -> Iterator[ClassFigures]:
        groups = defaultdict[int, _Counts](Counter)
        for (truth, reference, predicted), count in self._counts.items():
            groups[reference if truth is None else truth][truth, reference, predicted] = count
        for index, counts in groups.items():
            agreed = sum(
                count for (_, reference, predicted), count in counts.items() if reference == predicted
            )
            top1, reference_top1 = _top1(counts)
            yield ClassFigures(
                index=index,
                label=self._names[index],
                samples=counts.total(),
                top1_agreement=agreed / counts.total(),
                top1=top1,
                reference_top1=reference_top1,
            )

    def _class(self, index: int) -> Class:
        return Class(index=index, label=self._names[index])


def _top1(counts: _Counts) -> tuple[float | None, float | None]:
    if any(truth is None for truth, _, _ in counts):
        return None, None
    right = sum(count for (truth, _, predicted), count in counts.items() if predicted == truth)
    reference_right = sum(count for (truth, reference, _), count in counts.items() if reference == truth)
    return right / counts.total(), reference_right / counts.total()
