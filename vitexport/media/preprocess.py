"""The one preprocessing that serves calibration, checks, images and video."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Pixels, Preprocessing, Size
from vitexport.errors import InputError
from vitexport.media.bands import Bands, Picture, by_channel, to_bytes
from vitexport.media.resizing import around_box, resized_in_floats

LONG_STRIP = 16
_GREY = 114


def preprocess(
    image: Picture, preprocessing: Preprocessing, place: float = 0.5, box: Sequence[float] | None = None
) -> Pixels:
    """An image as a sample or a clip's frame. `place` is the crop's on the long side, from 0 to 1.

    The `box` is for a preprocessing that takes one.
    """
    if not isinstance(image, Bands):
        require_rgb("This video", preprocessing)
    if preprocessing.box_margin:
        box = box or (0, 0, image.width, image.height)
        return _as_sample(around_box(image, box, preprocessing), preprocessing)
    sample = _as_sample(_fit(image, preprocessing, place), preprocessing)
    if not preprocessing.letterbox:
        return sample
    top, left, rows, columns = preprocessing.boxed((image.height, image.width))
    level = _GREY / 255 * (preprocessing.padding == "grey")
    colour = preprocessing.mean if preprocessing.padding == "mean" else (level,) * preprocessing.channels
    pixel = _as_sample(Bands(np.array(colour, np.float32).reshape(-1, 1, 1)), preprocessing)
    whole = np.empty(preprocessing.sample_shape[-3:], sample.dtype)
    planes = whole.transpose(2, 0, 1) if preprocessing.normalise_in_graph else whole
    whole[:] = pixel
    inside = sample.transpose(2, 0, 1) if preprocessing.normalise_in_graph else sample
    planes[:, top : top + rows, left : left + columns] = inside
    return whole


def _as_sample(fitted: Picture, preprocessing: Preprocessing) -> Pixels:
    if isinstance(fitted, Bands):
        if not preprocessing.normalise_in_graph:
            return _standardise(fitted.values, preprocessing)
        return to_bytes(np.moveaxis(fitted.values, 0, -1), 1)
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


def crop_of(image: Size, preprocessing: Preprocessing, place: float = 0.5) -> tuple[Size, Size, Size]:
    """The size that an image is resized to, and the top left corner and the size of what is kept of that."""
    full_height, full_width = full = _before_crop(image, preprocessing)
    height, width = kept = full if preprocessing.letterbox else preprocessing.size
    to_pixel = _as_torchvision if preprocessing.crop_rounding == "nearest" else math.floor
    spare_width, spare_height = full_width - width, full_height - height
    across, down = (place, 0.5) if spare_width >= spare_height else (0.5, place)
    return full, (to_pixel(spare_height * down), to_pixel(spare_width * across)), kept


def _fit(image: Picture, preprocessing: Preprocessing, place: float) -> Picture:
    """A letterbox is still without its padding."""
    full, (top, left), (height, width) = crop_of((image.height, image.width), preprocessing, place)
    (full_height, full_width), resample = full, filter_of(preprocessing)
    if preprocessing.antialias != "pillow":
        return resized_in_floats(image, full, (top, left), preprocessing)
    if full_height * full_width <= LONG_STRIP * height * width:
        return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))

    # Enlarging all of a strip could take gigabytes, so only the part that is kept is resized.
    x, y = image.width / full_width, image.height / full_height
    kept = (left * x, top * y, min((left + width) * x, image.width), min((top + height) * y, image.height))
    return image.resize((width, height), resample, kept)


def _as_torchvision(margin: float) -> int:
    """A crop that is larger than the image is padded, with the odd pixel last."""
    return round(margin) if margin > 0 else math.ceil(margin)


def filter_of(preprocessing: Preprocessing) -> Image.Resampling:
    return Image.Resampling[preprocessing.interpolation.upper()]


def resized_size(size: Size, preprocessing: Preprocessing, *, turned: bool = False) -> Size:
    """What an image may be shrunk to in advance. For one stored `turned` on its side, both are as stored."""
    if preprocessing.antialias != "pillow":  # It needs the very pixels.
        return size
    return _before_crop(size[::-1], preprocessing)[::-1] if turned else _before_crop(size, preprocessing)


def _before_crop(size: Size, preprocessing: Preprocessing) -> Size:
    """The roundings are torchvision's and timm's, with which the weights were evaluated."""
    height, width = size
    if short := preprocessing.short_side:
        return int(short * height / min(size)), int(short * width / min(size))
    if preprocessing.cover:
        shrink = min(height / preprocessing.cover[0], width / preprocessing.cover[1])
        return round(height / shrink), round(width / shrink)
    if preprocessing.letterbox:
        return preprocessing.boxed(size)[2:]
    return preprocessing.squash or preprocessing.size
