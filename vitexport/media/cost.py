"""How much memory a file will take to decode, from its header alone, so that a server can wait for room."""

import math
from contextlib import suppress

import numpy as np
from PIL import UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from vitexport.bundle import Preprocessing, Size, nearest
from vitexport.media import tiff
from vitexport.media.images import ask_for_draft, has_deep_colours, upright_size
from vitexport.media.kinds import Encoded, is_still, largest_frame, open_image, open_stream
from vitexport.media.preprocess import LONG_STRIP, resized_size
from vitexport.media.sources import Reader

_LEAST = 16 << 20
"""For the decoders' own tables, and the strips that are converted at once."""
_BYTES_A_PIXEL = dict.fromkeys(("JPEG", "MPO", "PNG", "BMP", "GIF", "PPM"), 8)
_BYTES_A_PIXEL |= dict.fromkeys(("HEIF", "WEBP", "AVIF"), 18)
"""Of an opaque image. Pillow holds a pixel in 4, and turning it upright or converting it takes a copy."""
_BYTES_IN_OTHER_FORMATS = 40
_BYTES_FOR_ALPHA = 6
_BYTES_A_BAND = 16
"""Its float32 value, and the copies that are made to check and resize it."""
_BYTES_A_LINE = 64
"""For each row and column: its pointers, and its weights in the resizing filter."""
_FRAMES_IN_A_DECODER = 28
"""H.264 and H.265 refer back to 16 at most, and keep motion vectors that take over half as much again."""


def decoding_cost(file: Encoded, reader: Reader) -> tuple[int, Size]:
    """The most bytes that it takes to make a sample of it, and its size before it is turned upright.

    A file that decoding will refuse takes little, and has one pixel.
    """
    with suppress(Exception):  # Each parser fails in its own way, and decoding will say how.
        height, width, reading = _header(file, reader)
        if 0 < height * width <= file.max_pixels:
            sides = (height, width), (width, height)  # It may lie on its side.
            resizing = max(_resizing(*size, each) for size in sides for each in reader.sizes)
            sample = max(4 * math.prod(each.normalised_shape) for each in reader.sizes)
            return _LEAST + reading + resizing + 2 * sample, (height, width)
    return _LEAST, (1, 1)


def _header(file: Encoded, reader: Reader) -> tuple[int, int, int]:
    """Its height and width, and the bytes that reading it takes."""
    if file.suffix == ".npy":
        return _array(file, reader.preprocessing)
    if file.suffix == ".tif":
        return _tiff(file, reader.preprocessing)
    try:
        return _image(file, reader)
    except UnidentifiedImageError:
        return _by_ffmpeg(file, reader.preprocessing)


def _array(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    major, _ = np.lib.format.read_magic(stream := file.open())
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    values = min(math.prod(shape), len(file.content) // dtype.itemsize)
    height, width = shape[:2] if len(shape) == 2 or shape[-1] == preprocessing.channels else shape[1:]
    return height, width, values * (dtype.itemsize + _BYTES_A_BAND)


def _tiff(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    with tiff.opened(file, as_bands=preprocessing.takes_bands) as part:
        height, width = part.keyframe.imagelength, part.keyframe.imagewidth
        strip = math.prod(part.keyframe.chunks) * part.dtype.itemsize
        decoding = part.nbytes + 2 * (strip + len(file.content))
        if preprocessing.takes_bands:
            return height, width, max(decoding, 2 * part.nbytes + part.size * _BYTES_A_BAND)
        return height, width, max(decoding, part.nbytes + 8 * height * width, 16 * height * width)


def _image(file: Encoded, reader: Reader) -> tuple[int, int, int]:
    with open_image(file) as image:
        each, bands = _BYTES_A_PIXEL.get(str(image.format), _BYTES_IN_OTHER_FORMATS), len(image.getbands())
        copies = 3
        if isinstance(image, JpegImageFile):
            # Unless one scan has all its colours, which the header does not say, it is held in 16 bits too.
            shares = [across * down for _, across, down, _ in image.layer]
            coefficients, (width, height) = math.ceil(2 * sum(shares) / max(shares)), image.size
            is_fast = reader.fast.photos and not reader.preprocessing.takes_bands
            if is_fast and ask_for_draft(image, nearest(reader.sizes, upright_size(image))):
                return height, width, coefficients * height * width + each * image.height * image.width
            each, copies = max(each, 4 + coefficients), 0
        elif image.mode.startswith(("I", "F")) or has_deep_colours(image):
            each = max(each, 9 if image.mode == "RGB" else 14)
        each += _BYTES_FOR_ALPHA * image.has_transparency_data
        each += _BYTES_A_BAND * bands * reader.preprocessing.takes_bands
        return image.height, image.width, each * image.height * image.width + copies * len(file.content)


def _by_ffmpeg(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    with open_stream(file) as (container, stream):
        if is_still(container):
            each, pixels = _BYTES_IN_OTHER_FORMATS, stream.height * stream.width
        elif preprocessing.frames:
            bits = stream.format.padded_bits_per_pixel if stream.format else 64
            each, pixels = _FRAMES_IN_A_DECODER * bits // 8 + 16, largest_frame(file, stream)
        else:
            return 1, 1, 0
        return stream.height, stream.width, each * pixels + 3 * len(file.content)


def _resizing(height: int, width: int, preprocessing: Preprocessing) -> int:
    """Pillow resizes the rows first, and then the columns. Of a long strip, only a part is resized."""
    if preprocessing.antialias != "pillow":  # It takes a copy, and sums three arrays of floats.
        between = min(height * preprocessing.size[1], width * preprocessing.size[0])
        floats = 3 * max(between, math.prod(preprocessing.size))
        return 2 * preprocessing.channels * (height * width + 2 * floats) + _BYTES_A_LINE * (height + width)
    rows, columns = resized_size((height, width), preprocessing)
    most = LONG_STRIP * max(preprocessing.size)
    pixels = min(columns, most) * (height * min(most / max(rows, 1), 1) + min(rows, most))
    return math.ceil(4 * pixels * math.ceil(preprocessing.channels / 2)) + _BYTES_A_LINE * (height + width)
