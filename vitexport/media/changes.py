"""Which patches of a model's input differ from an earlier one.

Each patch is compared in cells of a few pixels. A cell's mean hides most sensor noise, and the patch's most
changed cell shows a small object, which the mean over a whole patch would not.
"""

import numpy as np

from vitexport.bundle import Floats, Pixels, Preprocessing, Size

_CELLS_A_SIDE = 4


def cell_of(patch: Size) -> Size:
    """Each side divides the patch's, and is as near a quarter of it as it can be."""
    height, width = (
        min(
            (it for it in range(1, side + 1) if side % it == 0), key=lambda it: abs(it - side / _CELLS_A_SIDE)
        )
        for side in patch
    )
    return height, width


def cell_means(pixels: Pixels, preprocessing: Preprocessing, patch: Size) -> Floats:
    """Of one frame, in grey levels, as (channels, rows, columns)."""
    height, width = cell = cell_of(patch)
    rows, columns = np.floor_divide(preprocessing.size, cell)
    planes = as_planes(pixels, preprocessing)[:, : rows * height, : columns * width]
    # Down first: numpy sums whole rows far faster than a few neighbours.
    bands = planes.reshape(len(planes), rows, height, -1).sum(axis=2, dtype=np.float32)
    sums = np.sum([bands[..., first::width] for first in range(width)], axis=0)
    return sums * grey_levels(preprocessing) / np.float32(height * width)


def as_planes(pixels: Pixels, preprocessing: Preprocessing) -> Pixels:
    return np.moveaxis(pixels, -1, 0) if preprocessing.normalise_in_graph else pixels


def grey_levels(preprocessing: Preprocessing) -> Floats:
    """For each channel, how many a step of 1 in the input is."""
    levels = (
        np.ones(preprocessing.channels)
        if preprocessing.normalise_in_graph
        else 255 * np.array(preprocessing.std)
    )
    return levels.astype(np.float32).reshape(-1, 1, 1)


def by_patch(means: Floats, patch: Size) -> Floats:
    """As (rows of patches, columns of patches, cells)."""
    down, across = (side // each for side, each in zip(patch, cell_of(patch), strict=True))
    rows, columns = means.shape[1] // down, means.shape[2] // across
    cells = means[:, : rows * down, : columns * across].reshape(-1, rows, down, columns, across)
    return cells.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)


def change(now: Floats, before: Floats) -> Floats:
    """Of each patch, from two results of `by_patch`."""
    return np.abs(now - before).max(axis=-1)
