"""The resizings that Pillow lacks: without antialiasing, after a blur, with a margin, or of a box."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from vitexport.bundle import Preprocessing, Size
from vitexport.media.bands import Bands, Picture
from vitexport.taps import Taps


def resized_in_floats(image: Picture, size: Size, corner: Size, preprocessing: Preprocessing) -> Bands:
    """To `size`, but only the part that the input has room for, from that top and left `corner`."""
    own = image.height, image.width
    if isinstance(image, Bands):
        values, white = np.moveaxis(image.values, 0, -1), 1
    else:
        pixels = np.asarray(image if preprocessing.channels == 3 else image.convert("L"))
        values, white = np.atleast_3d(pixels), 255
    taps = [taps_along(axis, own, size, corner[axis], preprocessing) for axis in (0, 1)]
    # First the axis that shrinks more, so that what lies between the two steps is small.
    for axis in sorted((0, 1), key=lambda each: taps[each].cells.shape[1] / own[each]):
        values = taps[axis].along(values, axis)
    return Bands(np.ascontiguousarray(np.moveaxis(values, -1, 0)) / np.float32(white))


def around_box(image: Picture, box: Sequence[float], preprocessing: Preprocessing) -> Picture:
    """ViTPose's affine crop, which never turns. All beyond the outer pixels' centres is black."""
    top, left, *lengths = preprocessing.around(box)
    taps, bounds = [], []
    for start, length, count, own in zip(
        (top, left), lengths, preprocessing.size, (image.height, image.width), strict=True
    ):
        places = np.linspace(start, start + length, count).clip(-1, own)
        cells, weights = Taps.at(places, cubic=False).clamped(own)
        taps.append(Taps(cells - cells.min(), weights * ((places >= 0) & (places <= own - 1))))
        bounds.append((int(cells.min()), int(cells.max()) + 1))
    (y0, y1), (x0, x1) = bounds
    if isinstance(part := image.crop((x0, y0, x1, y1)), Bands):
        return Bands(taps[1].along(taps[0].along(part.values, 1), 2))
    values = taps[1].along(taps[0].along(np.asarray(part), 0), 1)
    return Image.fromarray((values + 0.5).astype(np.uint8))


def taps_along(axis: int, own: Size, size: Size, start: int, preprocessing: Preprocessing) -> Taps:
    before, whole = preprocessing.extended(own)[axis]
    pixels, scale = start + np.arange(min(size[axis], preprocessing.size[axis])), whole / size[axis]
    places = (pixels + 0.5) * scale - 0.5
    if preprocessing.align_corners:
        places = pixels * (whole - 1) / max(size[axis] - 1, 1)
    taps = Taps.at(places, cubic=preprocessing.interpolation == "bicubic")
    if preprocessing.antialias == "gaussian":
        taps = taps.after_gaussian((scale - 1) / 2).mirrored(whole)
    cells, weights = taps.clamped(whole)
    if preprocessing.margin == "square":
        weights = weights * (cells < own[axis])
    return Taps(cells - before, weights).mirrored(own[axis])
