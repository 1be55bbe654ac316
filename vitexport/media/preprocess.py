"""The one preprocessing that serves calibration, checks, images and video."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.records import Size
from vitexport.errors import InputError
from vitexport.media.bands import Bands, Picture
from vitexport.media.bit_depth import to_bytes

LONG_STRIP = 16


def preprocess(image: Picture, recipe: Preprocessing, place: float = 0.5) -> Pixels:
    """An image as a sample or a clip's frame. `place` is the crop's on the long side, from 0 to 1."""
    fitted = _fit(image, recipe, place)
    if isinstance(fitted, Bands):
        if not recipe.normalise_in_graph:
            return _standardise(fitted.values, recipe)
        return to_bytes(np.moveaxis(fitted.values, 0, -1), 1)
    require_rgb("This video", recipe)
    pixels = np.array(fitted) if recipe.channels == 3 else np.array(fitted.convert("L"))[..., None]
    return pixels if recipe.normalise_in_graph else normalise(pixels, recipe)


def require_rgb(video: object, recipe: Preprocessing) -> None:
    if recipe.takes_bands:
        raise InputError(
            f"{video} is read as 8-bit RGB, and the model takes a sensor's own values.",
            "Pass TIFFs, .npy files or arrays.",
        )


def as_sample(frames: Sequence[Pixels], recipe: Preprocessing) -> Pixels:
    """Preprocessed frames in the form that the model takes. For an image model there is one."""
    return np.stack(frames) if recipe.frames else frames[0]


def preprocess_clip(images: Sequence[Picture], recipe: Preprocessing, place: float = 0.5) -> list[Pixels]:
    """A frame that is held, in a still or as padding, is done once."""
    distinct = {id(image): image for image in images}
    done = {key: preprocess(image, recipe, place) for key, image in distinct.items()}
    return [done[id(image)] for image in images]


def sample_of(clip: Sequence[Picture], recipe: Preprocessing) -> Pixels:
    return as_sample(preprocess_clip(clip, recipe), recipe)


def normalise(pixels: Pixels, recipe: Preprocessing) -> Floats:
    """Bytes with the channels last to floats with the channels first, for a sample or a batch."""
    # Channels first before the arithmetic: numpy is slow on rows of three.
    values = np.moveaxis(pixels, -1, -3).astype(np.float32, order="C")
    values /= np.float32(255)
    return _standardise(values, recipe)


def _standardise(values: Floats, recipe: Preprocessing) -> Floats:
    """In place."""
    values -= np.array(recipe.mean, np.float32)[:, None, None]
    values /= np.array(recipe.std, np.float32)[:, None, None]
    return values


def as_image(sample: Pixels, recipe: Preprocessing) -> Image.Image:
    """What the model sees of an image, or of a clip's middle frame."""
    frame = sample[len(sample) // 2] if recipe.frames else sample
    if recipe.takes_bands:
        return Bands(frame).preview()
    if not recipe.normalise_in_graph:
        frame = np.rint(255 * (np.moveaxis(frame, 0, -1) * recipe.std + recipe.mean)).clip(0, 255)
    return Image.fromarray(np.broadcast_to(frame, (*recipe.size, 3)).astype(np.uint8))


def _fit(image: Picture, recipe: Preprocessing, place: float) -> Picture:
    height, width = recipe.size
    resample = filter_of(recipe)
    if recipe.letterbox:
        top, left, rows, columns = recipe.placed((image.height, image.width))
        return image.resize((columns, rows), resample).crop((-left, -top, width - left, height - top))
    full_height, full_width = resized_size((image.height, image.width), recipe)
    to_pixel = round if recipe.crop_rounding == "nearest" else math.floor
    spare_width, spare_height = full_width - width, full_height - height
    across, down = (place, 0.5) if spare_width >= spare_height else (0.5, place)
    left, top = to_pixel(spare_width * across), to_pixel(spare_height * down)
    if full_height * full_width <= LONG_STRIP * height * width:
        return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))

    # Enlarging all of a strip could take gigabytes, so only the part that is kept is resized.
    x, y = image.width / full_width, image.height / full_height
    kept = (left * x, top * y, min((left + width) * x, image.width), min((top + height) * y, image.height))
    return image.resize((width, height), resample, kept)


def filter_of(recipe: Preprocessing) -> Image.Resampling:
    return Image.Resampling[recipe.interpolation.upper()]


def resized_size(size: Size, recipe: Preprocessing, *, turned: bool = False) -> Size:
    """Before the crop. For an image that is stored `turned` on its side, both sizes are as stored.

    The roundings are torchvision's and timm's, with which the weights were evaluated.
    """
    height, width = size
    if turned:
        return resized_size((width, height), recipe)[::-1]
    if recipe.short_side:
        return int(recipe.short_side * height / min(size)), int(recipe.short_side * width / min(size))
    if recipe.cover:
        shrink = min(height / recipe.cover[0], width / recipe.cover[1])
        return round(height / shrink), round(width / shrink)
    return recipe.placed(size)[2:] if recipe.letterbox else recipe.squash or recipe.size
