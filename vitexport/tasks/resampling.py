"""From a map over the model's input to the pixels of the original image.

The numbers are those of PyTorch's `interpolate` without `align_corners`, which the models' libraries use.
Pillow's differ: its cubic is another, and it blurs whatever it shrinks.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from vitexport.bundle import Array, Floats, Preprocessing, Size

Filter = Literal["bilinear", "bicubic"]
_CUBIC = -0.75
_PIXELS_AT_ONCE = 1 << 18


class Taps(NamedTuple):
    """Along one axis. Each has a row for each tap of the filter, and a column for each pixel."""

    cells: Array
    weights: Floats


def taps_for(
    grid: tuple[int, ...], image: Size, preprocessing: Preprocessing, kind: Filter
) -> tuple[Taps, Taps]:
    """For the rows and for the columns. A letterbox's padding is left out."""
    top, left, *lengths = preprocessing.placed(image)

    def along(axis: int, start: float) -> Taps:
        in_input = (np.arange(image[axis]) + 0.5) * lengths[axis] / image[axis] + start
        return _taps(in_input * grid[axis] / preprocessing.size[axis] - 0.5, grid[axis], kind)

    return along(0, top), along(1, left)


def bands_of(size: Size) -> Iterator[slice]:
    """An image's rows, so few at a time that what is computed for them takes little memory."""
    rows = max(_PIXELS_AT_ONCE // size[1], 1)
    return (slice(top, top + rows) for top in range(0, size[0], rows))


def working_bytes(size: Size) -> int:
    """The most that an image's taps take, with the work on one of its bands."""
    return 256 * sum(size) + 48 * min(size[0] * size[1], _PIXELS_AT_ONCE)


def resampled(values: Floats, down: Taps, across: Taps) -> Floats:
    wide = np.asarray(sum(values[:, cells] * weights for cells, weights in zip(*across, strict=True)))
    whole = np.empty(size := (down.cells.shape[1], wide.shape[1]), wide.dtype)
    for band in bands_of(size):
        terms = (wide[cells[band]] * weights[band, None] for cells, weights in zip(*down, strict=True))
        whole[band] = sum(terms)
    return whole


def _taps(places: Array, count: int, kind: Filter) -> Taps:
    cells = np.floor(places) + np.array((0, 1) if kind == "bilinear" else (-1, 0, 1, 2))[:, None]
    far = np.abs(cells - places)
    weights = 1 - far
    if kind == "bicubic":
        inner = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far * far + 1
        weights = np.where(far <= 1, inner, _CUBIC * (((far - 5) * far + 8) * far - 4))
    return Taps(cells.clip(0, count - 1).astype(np.intp), weights.astype(np.float32))
