"""The objects in one image, as arrays with a row for each."""

from dataclasses import dataclass, fields

import numpy as np

from vitexport.bundle import Array


@dataclass(frozen=True, eq=False)
class Detections:
    """The best first. Indexing it with a mask, indices or a slice gives those objects."""

    classes: Array
    scores: Array
    boxes: Array
    """Left, top, right and bottom."""
    labels: Array
    """Each object's class name."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Array | slice) -> "Detections":
        return Detections(*(getattr(self, each.name)[which] for each in fields(self)))

    def __eq__(self, other: object) -> bool:
        arrays = vars(self).items()
        return isinstance(other, Detections) and all(np.array_equal(it, vars(other)[at]) for at, it in arrays)
