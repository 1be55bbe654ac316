"""Images and frames of more than 8 bits, scaled to bytes. Pillow's own conversion would clip them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from vitexport.errors import InputError, warn
from vitexport.media.encoded import File
from vitexport.media.kinds import open_stream

if TYPE_CHECKING:
    from av import VideoFrame

_FULL = 65535
_PNG_HEAD = 4096
_UNDERSHOOT = 0.1
_FEW = 0.01
_USUAL_DEPTHS = (8, 10, 12, 14)
_PERCENTILE = 99
_MOST_SAMPLES = 100_000
_NEARLY_BLACK = 1 / 16


def in_bytes(image: Image.Image, bit_depth: int | None, file: File | None = None) -> Image.Image:
    """Any other image is returned as it is. `file` is the one that it was opened from."""
    # How the file stores its pixels, which Pillow forgets once it has loaded them.
    layout = next((str(tile[3]) for tile in getattr(image, "tile", None) or ()), "")
    # It also forgets a TIFF's orientation, which it applies as it loads, and which FFmpeg does not apply.
    turn = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation)
    path = file or Path(str(getattr(getattr(image, "fp", None), "name", "")))
    values: NDArray[Any] | None
    if image.mode == "F" or image.mode.startswith("I"):
        values, turn = np.nan_to_num(np.asarray(image)), None
    elif re.search(r"(RGB|LA)\w*;16[BLN]|, 65535", layout):
        values = _deep_colours(image, path)
        if values is None:
            values, turn = np.asarray(image).astype(np.uint16) * 257, None
    else:
        return image
    colours = values[..., :3] if values.ndim == 3 else values
    highlight = _highlight_of(colours)
    if white := _stated_white(image, path, layout, colours, highlight):
        _note_if_nearly_black(highlight, white, bit_depth)
    else:
        white = white_of(colours, bit_depth)
    if colours.dtype.kind != "u" and (colours < -highlight * _UNDERSHOOT).mean() > _FEW:
        warn("An image has values below 0, which come out black. Save it with values from 0 up.")
    pixels = to_bytes(colours, white)
    if values.ndim == 3 and values.shape[2] == 4:
        alpha = values[..., 3]
        pixels = np.dstack([pixels, to_bytes(alpha, white if alpha.max() <= white else _FULL)])
    scaled = Image.fromarray(pixels)
    scaled.getexif()[ExifTags.Base.Orientation] = turn or image.getexif().get(ExifTags.Base.Orientation, 1)
    return scaled


def deep_values(frame: "VideoFrame", *, with_alpha: bool = False) -> NDArray[Any] | None:
    """The RGB of a 16-bit frame, in which a sensor may have left fewer bits. Other formats state theirs."""
    is_deep = frame.format.components[0].bits == 16
    if not (is_deep and re.match(r"(gray|ya|gbra?p)16|(rgb|bgr)a?[46]", frame.format.name)):
        return None
    return frame.to_ndarray(format="rgba64le" if with_alpha else "rgb48le")


def _deep_colours(image: Image.Image, path: File) -> NDArray[Any] | None:
    """Pillow keeps only the high byte of 16-bit colour, which is 4 bits of a 12-bit image."""
    import av

    image.load()  # First, since FFmpeg would make up what a cut-off file lacks.
    if path.is_file():
        with suppress(av.FFmpegError, InputError), open_stream(path) as (container, stream):
            for frame in container.decode(stream):
                return deep_values(frame, with_alpha=image.mode == "RGBA")
    return None


def _stated_white(
    image: Image.Image, path: File, layout: str, values: NDArray[Any], highest: float
) -> int | None:
    if image.mode == "F" and highest < 512:  # Resizing overshoots a little.
        return 1 if highest < 2 else 255
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        stored = (1 << int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))) - 1
        white = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, stored)))
        # Some programs put the image's own maximum in that tag, so only a whole number of bits counts.
        white = white if white >= max(highest, 255) and not white & (white + 1) else stored
        if white < _FULL:
            return white
    if image.format == "PPM" and re.search(r", (?!65535)\d+\)", layout):
        return _FULL  # Pillow has scaled it by its stated maximum.
    if image.format == "PNG" and (bits := _significant_bits(path)):
        # The format wants such values shifted up. Where the bits below them are in use, they were not.
        is_shifted = highest >= 1 << bits or (values % (1 << 16 - bits)).max() <= 1
        return _FULL if is_shifted else (1 << bits) - 1
    # Older Pillows give that mode to every 16-bit PNG.
    is_widened_byte = image.mode == "I" and image.format not in ("PNG", "PPM") and highest <= 255
    return 255 if is_widened_byte else None


def _significant_bits(path: File) -> int | None:
    """A PNG's sBIT chunk, which Pillow passes over."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        found = re.search(rb"\0\0\0[\1-\4]sBIT([\x08-\x0f])", file.read(_PNG_HEAD).partition(b"IDAT")[0])
    return found[1][0] if found else None


def to_bytes(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    return np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


def _highlight_of(values: NDArray[Any]) -> float:
    """The top of their range, which a few hot pixels do not move. A black background does not count."""
    lit = values[values > 0]
    sample = lit[:: len(lit) // _MOST_SAMPLES | 1]
    return float(np.percentile(sample, _PERCENTILE, method="lower")) if len(sample) else 0.0


def _note_if_nearly_black(highlight: float, white: int, bit_depth: int | None) -> None:
    """A bundle of 16 bits says that dark images are meant to be."""
    if 0 < highlight < white * _NEARLY_BLACK and bit_depth != 16:
        warn(
            f"An image comes out nearly black, since its values are scaled from 0 to {white:,}. If that is "
            "not their range, save it with 8 bits."
        )


def white_of(values: NDArray[Any], bit_depth: int | None) -> int:
    """For values whose file does not say how many bits they use. `bit_depth` is the bundle's.

    It is never guessed, since a dark image would then be brightened and its neighbours not.
    """
    highest = _highlight_of(values)
    stored = 16 if highest < 1 << 16 else 32
    if bit_depth and highest < 1 << bit_depth:
        _note_if_nearly_black(highest, (1 << bit_depth) - 1, bit_depth)
        return (1 << bit_depth) - 1
    if bit_depth:
        warn(f"An image has values beyond the bundle's {bit_depth} bits, and is scaled as {stored} bits.")
    elif highest and (used := next((bits for bits in _USUAL_DEPTHS if highest < 1 << bits), None)):
        warn(
            f"A 16-bit image has hardly a value above {(1 << used) - 1:,}, so it comes out dark. If such "
            f"images have {used} bits, export the model with `bit_depth={used}`. If they are dark, with 16."
        )
    elif stored > 16:
        warn("An image has values beyond 16 bits, and is scaled as 32. Export with `bit_depth=N` if need be.")
    return (1 << stored) - 1
