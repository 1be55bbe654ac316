"""A numpy array as an image. Unlike a file, it does not say what a fourth channel means."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitexport.errors import InputError, warn

_NOISY_STEP = 32
"""Between neighbours, on average. Random bytes have 85, and a mask has steps only at its edges."""


def from_array(array: NDArray[Any], bgr: bool) -> Image.Image:
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not is_image or array.size == 0:
        raise InputError(
            f"An array of {array.dtype} with shape {array.shape} is not a picture.",
            "Pass uint8 RGB as (height, width, 3). A preprocessed batch goes to run().",
        )
    if array.ndim == 2 or array.shape[2] == 1:
        return Image.fromarray(array.reshape(array.shape[:2]))
    order = [2, 1, 0, 3] if bgr else [0, 1, 2, 3]
    channels = 4 if array.shape[2] == 4 and _has_alpha(array) else 3
    return Image.fromarray(array[..., order[:channels]] if bgr else array[..., :channels])


def _has_alpha(array: NDArray[np.uint8]) -> bool:
    """In a camera's BGRx or RGBx, the fourth byte is padding: zero, or whatever was in memory."""
    first, second, third, fourth = np.moveaxis(array, 2, 0)
    if not np.ptp(fourth):
        return False
    if not np.ptp(first) and first.flat[0] in (0, 255) and np.ptp(second) and np.ptp(third):
        raise InputError(
            "The first of this array's four channels is constant, as in xRGB or ARGB.",
            "Pass its colours alone, as array[..., 1:]. If it is RGBA, pass it as a Pillow image.",
        )
    steps = np.abs(np.diff(fourth.ravel().astype(np.int16)))
    if fourth.max() == 255 and steps.mean() < _NOISY_STEP:
        warn("An array's fourth channel is taken as alpha. If it is padding, pass array[..., :3].")
        return True
    warn("An array's fourth channel is taken as padding. If it is alpha, pass a Pillow image.")
    return False
