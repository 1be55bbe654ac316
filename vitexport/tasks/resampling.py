"""From a map over the model's input to the pixels of the original image, as PyTorch's `interpolate` does."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from vitexport.bundle import Floats, Preprocessing, Size
from vitexport.taps import Taps

Filter = Literal["bilinear", "bicubic"]
_PIXELS_AT_ONCE = 1 << 18


def taps_for(
    grid: tuple[int, ...], image: Size, preprocessing: Preprocessing, kind: Filter
) -> tuple[Taps, Taps]:
    """For the rows and for the columns. A letterbox's padding is left out."""
    top, left, *lengths = preprocessing.placed(image)

    def along(axis: int, start: float) -> Taps:
        in_input = (np.arange(image[axis]) + 0.5) * lengths[axis] / image[axis] + start
        places = in_input * grid[axis] / preprocessing.size[axis] - 0.5
        return Taps.at(places, cubic=kind == "bicubic").clamped(grid[axis])

    return along(0, top), along(1, left)


def bands_of(size: Size) -> Iterator[slice]:
    """An image's rows, so few at a time that what is computed for them takes little memory."""
    rows = max(_PIXELS_AT_ONCE // size[1], 1)
    return (slice(top, top + rows) for top in range(0, size[0], rows))


def working_bytes(size: Size) -> int:
    """The most that an image's taps take, with the work on one of its bands."""
    return 256 * sum(size) + 48 * min(size[0] * size[1], _PIXELS_AT_ONCE)


def resampled(values: Floats, down: Taps, across: Taps) -> Floats:
    wide = across.along(values, 1)
    whole = np.empty(size := (down.cells.shape[1], wide.shape[1]), wide.dtype)
    for band in bands_of(size):
        terms = (wide[cells[band]] * weights[band, None] for cells, weights in zip(*down, strict=True))
        whole[band] = sum(terms)
    return whole
