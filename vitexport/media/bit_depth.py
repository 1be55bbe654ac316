"""Values of more than 8 bits. One rule gives the white of all of a bundle's images that state none.

The values may show that the rule is wrong for them, and suggest the option. They never choose the range,
since a dark image would then be brightened and its neighbours not.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitexport.errors import InputError, opt

_USUAL_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
_OVERSHOOT = 0.25
"""Of the range. Resizing and sharpening take floats a little beyond it."""
_ALL_BUT_HOT_PIXELS = 99.5
_VALUES_AT_ONCE = 1 << 18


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
