"""The few samples that drifted most."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitexport.bundle.reading import Floats

_KEPT = 6


@dataclass(frozen=True)
class Drifted:
    source: Path | int
    """A file, or a place among the stored pictures."""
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
