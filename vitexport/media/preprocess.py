"""The one preprocessing that serves calibration, checks, images and video."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Pixels, Preprocessing, Size
from vitexport.errors import InputError
from vitexport.media.bands import Bands, Picture, by_channel, to_bytes

LONG_STRIP = 16


def preprocess(image: Picture, preprocessing: Preprocessing, place: float = 0.5) -> Pixels:
    """An image as a sample or a clip's frame. `place` is the crop's on the long side, from 0 to 1."""
    fitted = _fit(image, preprocessing, place)
    if isinstance(fitted, Bands):
        if not preprocessing.normalise_in_graph:
            return _standardise(fitted.values, preprocessing)
        return to_bytes(np.moveaxis(fitted.values, 0, -1), 1)
    require_rgb("This video", preprocessing)
    pixels = np.asarray(fitted) if preprocessing.channels == 3 else np.asarray(fitted.convert("L"))[..., None]
    return pixels.copy() if preprocessing.normalise_in_graph else normalise(pixels, preprocessing)


def require_rgb(video: object, preprocessing: Preprocessing) -> None:
    if preprocessing.takes_bands:
        raise InputError(
            f"{video} is read as 8-bit RGB, and the model takes a sensor's own values.",
            "Pass TIFFs, .npy files or arrays.",
        )


def preprocess_clip(
    images: Sequence[Picture], preprocessing: Preprocessing, place: float = 0.5
) -> list[Pixels]:
    """A frame that is held, in a still or as padding, is done once."""
    distinct = {id(image): image for image in images}
    done = {key: preprocess(image, preprocessing, place) for key, image in distinct.items()}
    return [done[id(image)] for image in images]


def sample_of(clip: Sequence[Picture], preprocessing: Preprocessing) -> Pixels:
    frames = preprocess_clip(clip, preprocessing)
    return np.stack(frames) if preprocessing.frames else frames[0]


def normalise(pixels: Pixels, preprocessing: Preprocessing) -> Floats:
    """Bytes with the channels last to floats with the channels first, for a sample or a batch."""
    # Channels first before the arithmetic: numpy is slow on rows of three.
    values = pixels.swapaxes(-1, -2).swapaxes(-2, -3).astype(np.float32, order="C")
    values /= np.float32(255)
    return _standardise(values, preprocessing)


def _standardise(values: Floats, preprocessing: Preprocessing) -> Floats:
    """In place."""
    values -= by_channel(preprocessing.mean)
    values /= by_channel(preprocessing.std)
    return values


def as_image(sample: Pixels, preprocessing: Preprocessing) -> Image.Image:
    """What the model sees of an image, or of a clip's middle frame."""
    frame = sample[len(sample) // 2] if preprocessing.frames else sample
    if preprocessing.takes_bands:
        return Bands(frame).preview()
    if not preprocessing.normalise_in_graph:
        values = np.moveaxis(frame, 0, -1) * preprocessing.std + preprocessing.mean
        frame = np.rint(255 * values).clip(0, 255)
    return Image.fromarray(np.broadcast_to(frame, (*preprocessing.size, 3)).astype(np.uint8))


def _fit(image: Picture, preprocessing: Preprocessing, place: float) -> Picture:
    height, width = preprocessing.size
    resample = filter_of(preprocessing)
    if preprocessing.letterbox:
        top, left, rows, columns = preprocessing.placed((image.height, image.width))
        return image.resize((columns, rows), resample).crop((-left, -top, width - left, height - top))
    full_height, full_width = resized_size((image.height, image.width), preprocessing)
    to_pixel = round if preprocessing.crop_rounding == "nearest" else math.floor
    spare_width, spare_height = full_width - width, full_height - height
    across, down = (place, 0.5) if spare_width >= spare_height else (0.5, place)
    left, top = to_pixel(spare_width * across), to_pixel(spare_height * down)
    if full_height * full_width <= LONG_STRIP * height * width:
        return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))

    # Enlarging all of a strip could take gigabytes, so only the part that is kept is resized.
    x, y = image.width / full_width, image.height / full_height
    kept = (left * x, top * y, min((left + width) * x, image.width), min((top + height) * y, image.height))
    return image.resize((width, height), resample, kept)


def filter_of(preprocessing: Preprocessing) -> Image.Resampling:
    return Image.Resampling[preprocessing.interpolation.upper()]


def resized_size(size: Size, preprocessing: Preprocessing, *, turned: bool = False) -> Size:
    """Before the crop. For an image that is stored `turned` on its side, both sizes are as stored.

    The roundings are torchvision's and timm's, with which the weights were evaluated.
    """
    height, width = size
    if turned:
        return resized_size((width, height), preprocessing)[::-1]
    if short := preprocessing.short_side:
        return int(short * height / min(size)), int(short * width / min(size))
    if preprocessing.cover:
        shrink = min(height / preprocessing.cover[0], width / preprocessing.cover[1])
        return round(height / shrink), round(width / shrink)
    if preprocessing.letterbox:
        return preprocessing.placed(size)[2:]
    return preprocessing.squash or preprocessing.size
