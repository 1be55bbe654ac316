"""The merging schedules that `tune` searches: a shape says where tokens go, and is then scaled."""

from bisect import bisect_left
from dataclasses import dataclass

_MLP = 2 / 3
"""Of a block's work. It comes after the merge."""
_TILE = 8
"""Kernels work on whole tiles of rows, so a count in between would cost as much as the next multiple."""
_STEPS = 1000


@dataclass(frozen=True)
class Shape:
    depths: tuple[float, ...]
    """Of the blocks that merge, as fractions of the model's depth."""
    progress: tuple[float, ...]
    """How much of the whole reduction is done at each, on a logarithmic scale."""

    def schedule(self, blocks: int, tokens: int, fewest: int, saving: float) -> dict[int, int]:
        """The mildest that saves that fraction of the work, or the harshest that keeps `fewest` tokens."""

        def scaled(step: int) -> dict[int, int]:
            last, kept = (fewest / tokens) ** (step / _STEPS), dict[int, int]()
            tile = _TILE if tokens > _TILE**2 else 1
            for depth, done in zip(self.depths, self.progress, strict=True):
                count = max(round(tokens * last**done / tile) * tile, fewest)
                if count < min(kept.values(), default=tokens):
                    kept[min(round(depth * (blocks + 1)), blocks - 1)] = count
            return kept

        return scaled(
            bisect_left(range(_STEPS), saving, key=lambda step: 1 - work(scaled(step), blocks, tokens))
        )


SHAPES = (
    Shape((3 / 12, 5 / 12, 7 / 12), (0.25, 0.65, 1)),
    Shape((4 / 12, 6 / 12, 8 / 12), (0.4, 0.8, 1)),
    Shape((3 / 12, 6 / 12, 8 / 12), (0.3, 0.7, 1)),
    Shape((2 / 12, 5 / 12, 7 / 12), (0.2, 0.65, 1)),
    Shape((5 / 12, 7 / 12, 9 / 12), (0.5, 0.85, 1)),
)


def work(schedule: dict[int, int], blocks: int, tokens: int) -> float:
    """The fraction of the blocks' work that is left, taking it to be in proportion to the tokens."""
    total, present = 0.0, tokens
    for block in range(blocks):
        kept = schedule.get(block, present)
        total, present = total + (1 - _MLP) * present + _MLP * kept, kept
    return total / (blocks * tokens)
