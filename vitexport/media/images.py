"""Any ordinary image, as the upright 8-bit RGB image that a viewer would show."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vitexport.errors import InputError, first_line, warn
from vitexport.media.arrays import from_array
from vitexport.media.deep_images import in_bytes
from vitexport.media.frames import Frame
from vitexport.media.kinds import HEIF_SUFFIXES, is_still, kind_of, open_stream, pillow_formats

Picture = str | PathLike[str] | Image.Image | NDArray[Any]

MAX_PIXELS = 150_000_000


def to_rgb(picture: Picture, *, bgr: bool = False, bit_depth: int | None = None) -> Image.Image:
    """`bgr` says that an array is in OpenCV's order. Files and Pillow images know their own."""
    if isinstance(picture, Image.Image):
        return _as_shown(picture, bit_depth)
    if isinstance(picture, np.ndarray):
        return _as_shown(from_array(picture, bgr), None)
    if isinstance(picture, str | PathLike):
        return read_image(Path(picture), bit_depth)
    raise InputError(
        f"A {type(picture).__name__} is not a picture.", "Pass a path, a Pillow image or an RGB array."
    )


def read_image(path: Path, bit_depth: int | None = None) -> Image.Image:
    """`bit_depth` is the preprocessing's."""
    try:
        # Given a name, Pillow maps a plain TIFF into memory, and scrambles it if it lies on its side.
        with path.open("rb") as file, Image.open(file, formats=pillow_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path)
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a phone's JPEG.
                warn(f"{path} has several frames or pages, and only the first is used.")
            return _as_shown(image, bit_depth)
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.", "Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a folder.", "Name one picture.") from error
    except UnidentifiedImageError as error:
        if still := _by_ffmpeg(path, bit_depth):
            return still
        problem = (
            "is empty"
            if path.stat().st_size == 0
            else "is not a picture or video that Pillow or FFmpeg can read"
        )
        if path.suffix.lower() in HEIF_SUFFIXES:
            problem = "is HEIC, which Pillow cannot read"
        raise InputError(f"{path} {problem}.", "Use JPEG, PNG, WebP, AVIF, TIFF, BMP or GIF.") from error
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.", "Copy it again.") from error


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} has more than {MAX_PIXELS:,} pixels.", "Scale it down first.")


def _by_ffmpeg(path: Path, bit_depth: int | None) -> Image.Image | None:
    """For the formats that Pillow lacks."""
    import av

    if path.is_file() and kind_of(path) == "image":
        with suppress(av.FFmpegError, InputError), open_stream(path) as (container, stream):
            if is_still(container) and stream.width * stream.height <= MAX_PIXELS:
                for frame in container.decode(stream):
                    return Frame.decoded(frame, 0, 1, bit_depth).image
    return None


def _as_shown(image: Image.Image, bit_depth: int | None) -> Image.Image:
    image = in_bytes(image, bit_depth)
    image = ImageOps.exif_transpose(image) or image
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not image.getchannel("A").getbbox():
            warn("An image is wholly transparent, so it is read as white. If it is BGRx, save it as RGB.")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
