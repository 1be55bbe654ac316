"""How much memory a file will take to decode, from its header alone, so that a server can wait for room."""

import math
from contextlib import suppress

import numpy as np
from PIL import Image, UnidentifiedImageError

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.extras import require
from vitexport.media.encoded import Encoded
from vitexport.media.kinds import is_still, open_stream, pillow_formats
from vitexport.media.preprocess import resized_size

_LEAST = 8 << 20
"""For the decoders' own tables and strips."""
_BYTES_A_PIXEL = {"JPEG": 8, "MPO": 8, "PNG": 8, "BMP": 8, "HEIF": 16, "WEBP": 24, "AVIF": 24}
"""Of an opaque image. Pillow holds a pixel in 4, and turning it upright or converting it takes a copy."""
_BYTES_IN_OTHER_FORMATS = 40
_BYTES_A_BAND = 16
"""Its float32 value, and the copies that are made to check and resize it."""
_FRAMES_IN_A_DECODER = 24
"""H.264 and H.265 refer back to 16 at most, and each has its motion vectors beside it."""


def decoding_bytes(file: Encoded, preprocessing: Preprocessing) -> int:
    """An upper bound on what `Sampler.prepare(file)` adds at its peak. Little, for a file that it refuses."""
    sample = 4 * math.prod(preprocessing.normalised_shape)
    least = _LEAST + 3 * len(file.content) + 3 * sample
    with suppress(Exception):  # Each parser fails in its own way, and decoding will say how.
        height, width, needed = _header(file, preprocessing)
        if height * width <= file.max_pixels:
            return least + needed + _resizing(height, width, preprocessing)
    return _LEAST


def _header(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    """Its height and width, and the bytes that reading it takes."""
    if file.suffix == ".npy":
        return _array(file, preprocessing)
    if file.suffix == ".tif":
        return _tiff(file, preprocessing)
    try:
        return _image(file, preprocessing)
    except UnidentifiedImageError:
        return _by_ffmpeg(file, preprocessing)


def _array(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    major, _ = np.lib.format.read_magic(stream := file.open())
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    values = min(math.prod(shape), len(file.content) // dtype.itemsize)
    height, width = shape[:2] if len(shape) == 2 or shape[-1] == preprocessing.channels else shape[1:]
    return height, width, values * _BYTES_A_BAND


def _tiff(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    tifffile = require("tifffile", extra="tiff")
    with tifffile.TiffFile(file.open(), is_ome=False, is_mmstack=False, is_ndtiff=False) as tiff:
        page = tiff.pages.first
        read = tiff.series[0] if preprocessing.takes_bands else page
        if read.size > 4 * file.max_pixels:
            return 1, 1, 0
        pixels, strips = page.imagelength * page.imagewidth, 3 * math.prod(page.chunks) * page.dtype.itemsize
        converting = read.size * _BYTES_A_BAND if preprocessing.takes_bands else 12 * pixels
        return page.imagelength, page.imagewidth, read.nbytes + max(strips, converting)


def _image(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    with Image.open(file.open(), formats=pillow_formats()) as image:
        each, bands = _BYTES_A_PIXEL.get(str(image.format), _BYTES_IN_OTHER_FORMATS), len(image.getbands())
        if image.format in ("JPEG", "MPO") or ";16" in str(image.tile):
            # A progressive JPEG's coefficients are all held, in 16 bits each.
            each = max(each, 2 * bands + 4 if image.format != "PNG" else 3 * bands)
        each += 4 * image.has_transparency_data + _BYTES_A_BAND * bands * preprocessing.takes_bands
        return image.height, image.width, math.ceil(each * image.height * image.width)


def _by_ffmpeg(file: Encoded, preprocessing: Preprocessing) -> tuple[int, int, int]:
    with open_stream(file) as (container, stream):
        pixels = stream.height * stream.width
        if is_still(container):
            return stream.height, stream.width, pixels * _BYTES_IN_OTHER_FORMATS
        if not preprocessing.frames:
            return 1, 1, 0
        held = _FRAMES_IN_A_DECODER * (stream.format.padded_bits_per_pixel if stream.format else 64) // 8
        return stream.height, stream.width, pixels * (held + 16)


def _resizing(height: int, width: int, preprocessing: Preprocessing) -> int:
    """Pillow resizes one axis at a time, with a table of weights. The image may lie on its side."""
    longest = min(max(resized_size((height, width), preprocessing)), 16 * max(preprocessing.size))
    return 4 * max(preprocessing.channels // 3, 1) * (max(height, width) + longest) * (longest + 32)
