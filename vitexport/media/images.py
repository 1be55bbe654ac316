"""Any ordinary picture, as the upright 8-bit RGB picture that a viewer would show."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vitexport.errors import InputError, first_line

Picture = str | PathLike[str] | Image.Image | NDArray[Any]

MAX_PIXELS = 150_000_000
# Listed, since Pillow also opens formats that are not photos, some by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .avif .tif .tiff .bmp .gif .ppm .pgm .pbm .pnm .jp2 .heic .heif".split()  # noqa: SIM905
)


def to_rgb(picture: Picture, *, bgr: bool = False) -> Image.Image:
    """`bgr` says that an array is in OpenCV's order. Files and Pillow images know their own."""
    if isinstance(picture, Image.Image):
        return _as_shown(picture)
    if isinstance(picture, np.ndarray):
        return _from_array(picture, bgr)
    if isinstance(picture, str | PathLike):
        return read_image(Path(picture))
    raise InputError(
        f"A {type(picture).__name__} is not a picture.", "Pass a path, a Pillow image or an RGB array."
    )


def read_image(path: Path) -> Image.Image:
    too_large = InputError(f"{path} has more than {MAX_PIXELS:,} pixels.", "Scale it down first.")
    Image.init()
    formats = [name for name in (*_FORMATS, "HEIF") if name in Image.OPEN]
    try:
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            return _as_shown(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.", "Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a folder.", "Name one picture.") from error
    except UnidentifiedImageError as error:
        problem = "is empty" if path.stat().st_size == 0 else "is not a picture in a known format"
        if path.suffix.lower() in (".heic", ".heif"):
            problem = "is HEIC, which Pillow cannot read"
        raise InputError(f"{path} {problem}.", "Use JPEG, PNG, WebP, AVIF, TIFF, BMP or GIF.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.", "Copy it again.") from error


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16 bits to 255 instead of scaling them.
        values = np.asarray(image)
        is_widened_byte = image.mode == "I" and values.max() <= 255
        image = Image.fromarray(
            np.rint(values / (1 if is_widened_byte else 257)).clip(0, 255).astype(np.uint8)
        )
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        values = values * 255 if values.max() <= 1 else values
        image = Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(array: NDArray[Any], bgr: bool) -> Image.Image:
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not is_picture or array.size == 0:
        raise InputError(
            f"An array of {array.dtype} with shape {array.shape} is not a picture.",
            "Pass uint8 RGB as (height, width, 3). A preprocessed batch goes to run().",
        )
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if bgr and array.ndim == 3:
        array = array[..., [2, 1, 0, 3][: array.shape[2]]]
    return _as_shown(Image.fromarray(array))
