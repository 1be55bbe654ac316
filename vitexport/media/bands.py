"""Values that an 8-bit grey or RGB image cannot hold: more bits, or any number of bands.

One rule gives the white of all of a bundle's images that state none. The values may show that the rule is
wrong for them, and suggest the option. They never choose the range, since a dark image would then be
brightened and its neighbours not.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitexport.bundle import Floats, Preprocessing
from vitexport.errors import InputError, opt, warn
from vitexport.media.kinds import MAX_VALUES
from vitexport.phrases import counted

_USUAL_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
_OVERSHOOT = 0.25
"""Of the range. Resizing and sharpening take floats a little beyond it."""
_ALL_BUT_HOT_PIXELS = 99.5
_VALUES_AT_ONCE = 1 << 18
_PHOTO_MEAN, _PHOTO_STD = 0.45, 0.25
_FAR_OVER_1 = 4
"""Reflectances pass 1 and standardised bands go below 0, so only a far miss counts."""


def white_of(values: NDArray[Any], bit_depth: int | None, name: object) -> int:
    """`bit_depth` is the bundle's. Without it, integers have 16 bits and floats go up to 1."""
    is_float = values.dtype.kind == "f"
    if values.dtype.itemsize == 1:
        return 1 if values.dtype.kind == "b" else int(np.iinfo(values.dtype).max)
    if bit_depth is None and (is_float or values.dtype.itemsize > 2) and _are_widened_bytes(values):
        return 255
    white = (1 << bit_depth) - 1 if bit_depth else 1 if is_float else min(65535, np.iinfo(values.dtype).max)
    lowest, highest = _extent(values)
    if lowest < -_OVERSHOOT * highest:
        raise InputError(
            f"{name} has values down to {lowest:g}, and black is 0.",
            f"Save it with values from 0 up, or export with {opt.channels}, "
            f"{opt.mean} and {opt.std} in its own units.",
        )
    bits = next((each for each in _USUAL_DEPTHS if highest < 1 << each), 32)
    fix = f"If such images have {bits} bits, export the model with {opt.bit_depth(bits)}."
    if highest > white * (1 + _OVERSHOOT * is_float):
        fix += " Or save them with values in that range."
    elif is_float and bit_depth and 0 < highest <= 1:
        fix = f"If such images go up to 1, export the model without {opt.bit_depth}."
    elif not (is_float or bit_depth) and highest and bits < 16:
        fix += f" If they are only dark, with {opt.bit_depth(16)}."
    else:
        return white
    raise InputError(f"{name} has values up to about {highest:g}, and the model's white is {white:,}.", fix)


def to_bytes(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    """A strip at a time, since the floats of a large image would take gigabytes. NaN is black."""
    pixels = np.empty(values.shape, np.uint8)
    for strip, scaled in zip(_strips(values), _strips(pixels), strict=True):
        scaled[:] = np.rint(np.nan_to_num(strip.astype(np.float32) * (255 / white)).clip(0, 255))
    return pixels


def _are_widened_bytes(values: NDArray[Any]) -> bool:
    """Whether it is exactly an 8-bit image, saved in a wider type. One of only 0 and 1 is not."""
    strips = _strips(values)
    return all(np.array_equal(each, np.rint(each.clip(0, 255))) for each in strips) and values.max() > 1


def _extent(values: NDArray[Any]) -> tuple[float, float]:
    """Of a sample, without a few hot pixels. A black background does not count."""
    step = math.isqrt(values.size // _VALUES_AT_ONCE) | 1
    sample = values[::step, ::step].astype(np.float64)
    lit = sample[np.isfinite(sample) & (sample != 0)]
    if not lit.size:
        return 0, 0
    lowest, highest = np.percentile(lit, (100 - _ALL_BUT_HOT_PIXELS, _ALL_BUT_HOT_PIXELS), method="nearest")
    return lowest, highest


def _strips(values: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(values, values.size // _VALUES_AT_ONCE + 1)


@dataclass(frozen=True)
class Bands:
    """It has those of a Pillow image's methods that the preprocessing calls."""

    values: Floats
    """Channels first, in the units that the mean and the std apply to."""

    @property
    def height(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def resize(self, *arguments: Any) -> "Bands":
        return self._each("resize", *arguments)

    def crop(self, box: tuple[int, int, int, int]) -> "Bands":
        return self._each("crop", box)

    def transpose(self, method: Image.Transpose) -> "Bands":
        return self._each("transpose", method)

    def tobytes(self) -> bytes:
        return self.values.tobytes()

    def preview(self) -> Image.Image:
        """For the eye: each colour is the mean of a third of the bands, and the contrast is stretched."""
        groups = np.array_split(self.values, 3) if len(self.values) > 2 else [self.values] * 3
        colours = np.stack([each.mean(axis=0) for each in groups], axis=-1)
        low, high = np.percentile(colours[::3, ::3], (1, 99))
        return Image.fromarray((255 * (colours - low) / (high - low or 1)).clip(0, 255).astype(np.uint8))

    def _each(self, method: str, *arguments: Any) -> "Bands":
        return Bands(np.stack([getattr(Image.fromarray(band), method)(*arguments) for band in self.values]))


Picture = Image.Image | Bands


def as_rgb(picture: Picture) -> Image.Image:
    return picture.preview() if isinstance(picture, Bands) else picture


def from_image(image: Image.Image, preprocessing: Preprocessing, name: str) -> Bands:
    upright = ImageOps.exif_transpose(image) or image
    values = np.asarray(upright.convert() if upright.mode == "P" else upright)
    return to_bands(values, preprocessing, name, channels_last=True)


def to_bands(
    array: NDArray[Any], preprocessing: Preprocessing, name: str = "The array", *, channels_last: bool = False
) -> Bands:
    """Integers are scaled to 0 to 1 by their type, unless the preprocessing is in the files' own units."""
    if array.dtype.kind not in "buif" or not 0 < array.size <= MAX_VALUES:
        raise InputError(
            f"{name} holds {array.size:,} values of {array.dtype}.", f"Pass 1 to {MAX_VALUES:,} real numbers."
        )
    planes = _channels_first(array, preprocessing.channels, name, channels_last)
    values = np.array(planes, np.float32, order="C")
    if array.dtype.kind in "ui" and not preprocessing.own_units:
        if not preprocessing.bit_depth and array.dtype.itemsize > 1 and array.dtype.name != "uint16":
            raise InputError(
                f"{name} holds {array.dtype}, which does not say what its range is.",
                f"Save it as uint8, uint16 or floats, or export with {opt.bit_depth('N')}.",
            )
        values /= white_of(np.moveaxis(planes, 0, -1), preprocessing.bit_depth, name)
    elif not preprocessing.own_units and np.abs(values).mean(where=np.isfinite(values)) > _FAR_OVER_1:
        raise InputError(
            f"{name} has floats far above 1, and the model's mean and std are for 0 to 1.",
            f"Scale them, or export with {opt.channels}, {opt.mean} and {opt.std} in the files' own units.",
        )
    if not (known := np.isfinite(values)).all():
        warn("An image has NaN or infinite values, which are read as their channel's mean.")
        values = np.where(known, values, by_channel(preprocessing.mean))
    return Bands(values)


def from_photo(image: Image.Image, preprocessing: Preprocessing) -> Bands:
    """A built-in photo as a stand-in. Each band mixes the colours in its own way, at the model's scale."""
    places = np.linspace(0, 2, preprocessing.channels)
    mixes = (1 - np.abs(places[:, None] - np.arange(3))).clip(min=0).astype(np.float32)
    bands = np.einsum("bc,yxc->byx", mixes, np.asarray(image, np.float32) / 255)
    scaled = by_channel(preprocessing.std) * (bands - _PHOTO_MEAN) / _PHOTO_STD
    return Bands(np.ascontiguousarray(by_channel(preprocessing.mean) + scaled))


@cache
def by_channel(values: tuple[float, ...]) -> Floats:
    return np.array(values, np.float32).reshape(-1, 1, 1)


def _channels_first(array: NDArray[Any], channels: int, name: str, channels_last: bool) -> NDArray[Any]:
    shape = array.shape
    if array.ndim == 2 and channels == 1:
        return array[None]
    is_first, is_last = (array.ndim == 3 and shape[axis] == channels for axis in (0, -1))
    if is_first and is_last and not channels_last:
        raise InputError(
            f"{name} has shape {shape}, so its channels may be first or last.",
            "Save it as a TIFF, which says.",
        )
    if is_last or (is_first and not channels_last):
        return np.moveaxis(array, -1, 0) if is_last else array
    raise InputError(
        f"{name} has shape {shape}, and the model takes {counted(channels, 'channel')}.",
        f"Pass a TIFF or a .npy file with {channels}, or export with {opt.channels('N')}.",
    )
