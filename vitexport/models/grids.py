"""Putting a layer's output back on the picture's grid, whatever its layout."""

import math

import numpy as np

from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Size

_MOST_EXTRA_TOKENS = 9
"""A class token, and up to eight registers."""


def grid_of(tokens: int, size: Size) -> Size | None:
    """The rows and columns that the last of so many tokens form on a picture of that size."""
    for patches in range(tokens, max(tokens - _MOST_EXTRA_TOKENS - 1, 3), -1):
        near = math.sqrt(patches * size[0] / size[1])
        for rows in dict.fromkeys((round(near), math.floor(near), math.ceil(near))):
            if rows and patches % rows == 0 and _has_proportions((rows, patches // rows), size):
                return rows, patches // rows
    return None


def as_maps(output: Floats, size: Size) -> Floats | None:
    """Channels by rows by columns, from one picture's output."""
    if output.ndim == 3 and 1 in output.shape[:2]:
        tokens = output.reshape(-1, output.shape[-1])
        grid = grid_of(len(tokens), size)
        return None if grid is None else np.moveaxis(tokens[-math.prod(grid) :].reshape(*grid, -1), -1, 0)
    if output.ndim != 4 or len(output) != 1:
        return None
    if _has_proportions(output.shape[2:], size) and output[0, 0].size > 1:
        return output[0]
    return np.moveaxis(output[0], -1, 0) if _has_proportions(output.shape[1:3], size) else None


def _has_proportions(grid: tuple[int, ...], size: Size) -> bool:
    """Some stride gives both sides, rounded the same way."""
    return (
        any(
            tuple(rounding(side / stride) for side in size) == tuple(grid)
            for stride in range(max(size[0] // (grid[0] + 1), 1), size[0] // max(grid[0] - 1, 1) + 1)
            for rounding in (math.floor, math.ceil)
        )
        or grid[0] * size[1] == grid[1] * size[0]
    )
