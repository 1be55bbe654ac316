"""A decoder's frame as NV12, and the exact path from there to a model's input as tables and matrices.

Each is read off the exact path itself, so it has that path's filter, antialiasing and colours.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vitexport.bundle import Array, Floats, Preprocessing, Size
from vitexport.media.preprocess import crop_of, filter_of
from vitexport.media.resizing import taps_along

if TYPE_CHECKING:
    import av

_PROBE, _LEVELS = 512, 256


def planes_of(frame: "av.VideoFrame") -> tuple[Array, Array]:
    """Of 8-bit 4:2:0: the luma, which is the frame's own memory, and the pairs of U and V."""
    height, width = frame.height // 2, frame.width // 2

    def view(plane: int, *shape: int) -> Array:
        stored = frame.planes[plane]
        return np.ndarray(shape, np.uint8, memoryview(stored), 0, (stored.line_size, 1))

    luma = view(0, frame.height, frame.width)
    if frame.format.name == "nv12":
        return luma, view(1, height, 2 * width)
    pairs = np.multiply(view(2, height, width), 256, dtype="<u2")  # Far quicker than writing alternate bytes.
    pairs += view(1, height, width)
    return luma, pairs.view(np.uint8)


def colour_tables(frame: "av.VideoFrame") -> Floats:
    """For each of Y, U and V, and each of R, G and B: what each of the 256 levels adds."""
    return _tables(frame.format.name.replace("nv12", "yuv420p"), frame.colorspace, frame.color_range)


@cache
def _tables(kind: str, colorspace: int, color_range: int) -> Floats:
    """A fit to FFmpeg's conversion. It rounds each term, so a matrix would be up to two levels off."""
    import av

    stored = np.random.default_rng(0).integers(0, _LEVELS, (_PROBE * 3 // 2, _PROBE), np.uint8)
    probe = av.VideoFrame.from_ndarray(stored, format=kind)
    probe.colorspace, probe.color_range = colorspace, color_range
    chroma = stored[_PROBE:].reshape(2, _PROBE // 2, -1).repeat(2, 1).repeat(2, 2)
    terms = np.stack([stored[:_PROBE], *chroma]).reshape(3, -1) + _LEVELS * np.arange(3)[:, None]
    count, tables = 3 * _LEVELS, []
    for channel in probe.to_ndarray(format="rgb24").reshape(-1, 3).T:
        is_unclipped = (channel > 0) & (channel < _LEVELS - 1)
        met = terms[:, is_unclipped]
        together = np.bincount((count * met[:, None] + met).ravel(), minlength=count**2).reshape(count, count)
        sums = np.bincount(met.ravel(), np.tile(channel[is_unclipped], 3), count)
        # Least squares. A constant may move from one table to another, so the smallest are taken.
        tables.append(np.linalg.solve(together + 1e-6 * np.eye(count), sums).reshape(3, _LEVELS))
    return np.stack(tables, axis=1).astype(np.float32)


def resizes_rows_first(frame: Size, preprocessing: Preprocessing) -> bool:
    """Pillow clips between its two steps, and which comes first depends on the sizes and on its release."""
    (height, width), resample = crop_of(frame, preprocessing)[0], filter_of(preprocessing)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, frame, np.uint8))
    columns_first = noise.resize((width, frame[0]), resample).resize((width, height), resample)
    return noise.resize((width, height), resample) != columns_first


def resizing_matrix(axis: int, frame: Size, preprocessing: Preprocessing) -> Floats:
    """For each of the input's rows, or with axis 1 its columns, the weights of the frame's."""
    full, corner, kept = crop_of(frame, preprocessing)
    if preprocessing.antialias == "pillow":
        resized = Image.fromarray(np.eye(frame[axis], dtype=np.float32)).resize(
            (frame[axis], full[axis]), filter_of(preprocessing)
        )
        weights = np.asarray(resized.crop((0, corner[axis], frame[axis], corner[axis] + kept[axis])))
    else:
        weights = taps_along(axis, frame, full, corner[axis], preprocessing).as_matrix(frame[axis])
    before = preprocessing.boxed(frame)[axis] if preprocessing.letterbox else 0
    return np.pad(weights, ((before, preprocessing.size[axis] - before - len(weights)), (0, 0)))
