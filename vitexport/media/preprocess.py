"""The one preprocessing that serves calibration, checks, pictures and video."""

import numpy as np
from PIL import Image

from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Preprocessing

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_LONG_STRIP = 16


def preprocess(image: Image.Image, recipe: Preprocessing) -> Floats:
    """An RGB picture as one normalised sample: 3, height, width."""
    pixels = np.asarray(_fit(image, recipe), dtype=np.float32) / np.float32(255)
    pixels = (pixels - np.array(recipe.mean, np.float32)) / np.array(recipe.std, np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def _fit(image: Image.Image, recipe: Preprocessing) -> Image.Image:
    height, width = recipe.size
    resample = _FILTERS[recipe.interpolation]
    if recipe.short_side is None:
        return image.resize((width, height), resample)

    # The rounding is torchvision's, with which the weights were evaluated.
    full_width, full_height = (int(recipe.short_side * side / min(image.size)) for side in image.size)
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    if max(image.size) <= _LONG_STRIP * min(image.size):
        return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))

    # Enlarging all of a strip could take gigabytes, so only the part that is kept is resized.
    x, y = image.width / full_width, image.height / full_height
    return image.resize(
        (width, height), resample, (left * x, top * y, (left + width) * x, (top + height) * y)
    )
