"""Every TIFF is read by tifffile. Pillow and FFmpeg each misread some layouts without a word."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from vitexport.errors import InputError, opt, warn
from vitexport.extras import require
from vitexport.media.bands import to_bytes, white_of
from vitexport.media.kinds import MAX_VALUES, Encoded, File, max_pixels, too_large

_MODES = {
    "MINISBLACK": "L",
    "MINISWHITE": "L",
    "PALETTE": "P",
    "RGB": "RGB",
    "SEPARATED": "CMYK",
    "YCBCR": "YCbCr",
    "CIELAB": "LAB",
}
"""Pillow's, for each photometric interpretation."""
_ALPHAS = {1: "a", 2: "A"}
"""In Pillow's modes, for an extra sample that is premultiplied alpha, or plain alpha."""
_JPEGS = (6, 7)
"""The compressions whose decoder turns YCbCr into RGB."""

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Or it prints what it thinks of each tag.


@contextmanager
def opened(path: File, *, as_bands: bool) -> Iterator[Any]:
    """Its first page, or for bands its first series of pages. Nothing is decoded yet."""
    tifffile = require("tifffile", extra="tiff")
    # These kinds of metadata may name other files, which would then be opened.
    settings = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False} if isinstance(path, Encoded) else {}
    with path.open("rb") as stream, tifffile.TiffFile(stream, **settings) as file:
        if not file.pages:
            raise InputError(f"{path} cannot be read: it has no whole page.", "Copy it again.")
        page = file.pages[0]
        part = file.series[0] if as_bands else page
        values = max(part.size, np.prod(page.chunks, dtype=object))
        if page.imagelength * page.imagewidth > max_pixels(path) or values > 4 * max_pixels(path):
            raise too_large(path)
        if as_bands and values > MAX_VALUES:
            raise InputError(f"{path} has more than {MAX_VALUES:,} values.", "Cut it into tiles first.")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file.filehandle.size:
            raise InputError(f"{path} cannot be read: it is cut off.", "Copy it again.")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise InputError(
                f"{path} is compressed as {getattr(page.compression, 'name', page.compression)}, "
                "which the installed imagecodecs cannot decode.",
                "Save it with LZW or Deflate. Fax compression needs Python 3.11 and imagecodecs 2026.3.",
            )
        yield part


def read_values(path: File) -> NDArray[Any]:
    """Channels last. They may be stored as samples, planes or pages."""
    with opened(path, as_bands=True) as series:
        return _channels_last(series)


def read_photo(path: File, bit_depth: int | None) -> Image.Image:
    """In 8 bits and the file's own colours, with its orientation and its profile."""
    with opened(path, as_bands=False) as page:
        if len(pages := page.parent.pages) > 1 and not pages[1].is_reduced:
            warn(f"{path} has several frames or pages, and only the first is used.")
        mode = _mode(page, path)
        pixels = _in_bytes(page, mode, bit_depth, path)
        image = Image.frombytes(mode, pixels.shape[1::-1], np.ascontiguousarray(pixels).data)
        if mode == "P":
            image.putpalette((page.colormap.T >> 8).astype(np.uint8).tobytes())
        image.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile)
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        return image.convert(mode.upper()) if mode in ("La", "RGBa") else image


def _channels_last(part: Any) -> NDArray[Any]:
    values = np.moveaxis(part.asarray(maxworkers=1), [part.axes.index(axis) for axis in "YX"], (0, 1))
    return values.reshape(*values.shape[:2], -1)


def _mode(page: Any, path: File) -> str:
    kind = getattr(page.photometric, "name", page.photometric)
    mode, alpha = _MODES.get(kind), _ALPHAS.get(next(iter(page.extrasamples), 0), "")
    # GDAL calls the bands of a colour image grey, unless they are bytes.
    has_three_greys = (mode, page.samplesperpixel, alpha) == ("L", 3, "")
    if has_three_greys or (mode == "YCbCr" and page.compression in _JPEGS):
        return "RGB"
    if mode is None or page.dtype is None or page.dtype.kind == "c" or page.imagedepth > 1:
        raise InputError(f"{path} holds no grey or colour image, but {kind} data.", "Save it as RGB.")
    if mode == "L" and page.samplesperpixel > 1 + bool(alpha):
        raise InputError(
            f"{path} has {page.samplesperpixel} bands, and does not say that any are colours.",
            f"Save it as RGB, or export with {opt.channels(page.samplesperpixel)}.",
        )
    return mode + alpha * (mode in ("L", "RGB"))


def _in_bytes(page: Any, mode: str, bit_depth: int | None, path: File) -> NDArray[np.uint8]:
    values = _channels_last(page)[..., : Image.getmodebands(mode)]
    if mode == "P":
        return values.astype(np.uint8, casting="safe")
    if mode == "LAB":  # Its a and b are signed, so only their high bytes can be taken.
        return (values >> 8 * (values.itemsize - 1)).astype(np.uint8)
    colours = slice(-1 if mode[-1] in "Aa" else None)
    white = _stated_white(page) or white_of(values[..., colours], bit_depth, path)
    pixels = values if values.dtype == np.uint8 and white == 255 else to_bytes(values, white)
    if page.photometric.name == "MINISWHITE":
        np.invert(pixels[..., colours], out=pixels[..., colours])
    return pixels


def _stated_white(page: Any) -> int | None:
    """A sensor often leaves fewer bits in 16 or 32, so those state nothing."""
    if page.dtype.kind == "f":
        return None
    bits = int(np.max(page.bitspersample)) if np.isscalar(page.bitspersample) else 8
    white = int(np.max(page.tags.valueof(ExifTags.Base.MaxSampleValue, 0)))
    # Some programs put the image's own maximum in that tag, so only a whole number of bits counts.
    if 255 <= white < (1 << bits) - 1 and not white & (white + 1):
        return white
    return (1 << bits) - 1 if bits % 8 else None
