"""Any image, as the upright 8-bit RGB image that a viewer would show, or as a sensor's own bands."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from vitexport.bundle import Preprocessing, Size
from vitexport.errors import InputError, VitexportError, first_line, warn
from vitexport.media import bands, kinds, tiff
from vitexport.media.bands import Bands, to_bytes, white_of
from vitexport.media.frames import HEADROOM, VideoFrame, colours_of, deep_values
from vitexport.media.kinds import Encoded, File, file_of, has_heif, true_suffix
from vitexport.media.preprocess import filter_of, resized_size

if TYPE_CHECKING:
    import av


ImageLike = str | PathLike[str] | Image.Image | NDArray[Any] | bytes | IO[bytes] | Encoded

_TIFF_BITS = ExifTags.Base.BitsPerSample
_TURNED = (5, 6, 7, 8)
_NOISY_STEP = 32
"""Between neighbours, on average. Random bytes have 85, and a mask has steps only at its edges."""


def built_in_folder() -> Path:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "calibration", package.parent / "calibration"
    return in_wheel if in_wheel.is_dir() else in_checkout


def to_rgb(
    image: "ImageLike | av.VideoFrame", *, bgr: bool = False, bit_depth: int | None = None
) -> Image.Image:
    """`bgr` says that an array is in OpenCV's order. Files and Pillow images know their own."""
    if isinstance(image, Image.Image):
        # Pillow has not yet dropped the low bits of one that it has only opened, or misread its layout.
        is_deep = has_deep_colours(image) or np.max(getattr(image, "tag_v2", {}).get(_TIFF_BITS, 8)) > 8
        if is_deep and getattr(image, "tile", None) and not image.tell() and getattr(image, "filename", ""):
            return read_image(Path(image.filename), bit_depth)  # type: ignore[attr-defined]
        image = _in_bytes(image, bit_depth, "The image")
        return _in_srgb(_on_white(ImageOps.exif_transpose(image) or image))
    if isinstance(image, np.ndarray):
        return _in_srgb(_on_white(from_array(image, bgr)))
    if file := file_of(image):
        return read_image(file, bit_depth)
    import av

    if isinstance(image, av.VideoFrame):
        return VideoFrame(image, bit_depth=bit_depth).image
    raise not_an_image(image)


def not_an_image(given: object) -> InputError:
    return InputError(
        f"This {type(given).__name__} is not an image.",
        "Pass a path, a file's bytes, a Pillow image or an RGB array.",
    )


def is_array_file(path: File) -> bool:
    return path.suffix.lower() == ".npy"


def read_bands(path: File, preprocessing: Preprocessing) -> Bands:
    if isinstance(path, Path) and path.parent == built_in_folder():
        return bands.from_photo(read_image(path), preprocessing)
    with _reading(path, "Use a TIFF, or a .npy file of numbers."):
        if is_array_file(path):
            # One on disk is mapped, so that it is read only once its size has been accepted.
            array = np.load(path.open()) if isinstance(path, Encoded) else open_memmap(path, "r")
            return bands.to_bands(array, preprocessing, str(path))
        if true_suffix(path) == ".tif":
            return bands.to_bands(tiff.read_values(path), preprocessing, str(path), channels_last=True)
        with kinds.open_image(path) as image:
            return bands.from_image(image, preprocessing, str(path))


def read_image(
    path: File, bit_depth: int | None = None, shrink_for: Preprocessing | None = None
) -> Image.Image:
    """`bit_depth` is the preprocessing's. With `shrink_for`, a large JPEG is decoded fast."""
    with _reading(path, "Copy it again."):
        if isinstance(path, Path) and path.is_fifo():  # Its start is read more than once.
            path = Encoded(path.read_bytes(), str(path))
        if true_suffix(path) == ".tif":
            return _as_shown(tiff.read_photo(path, bit_depth))
        with suppress(UnidentifiedImageError), kinds.open_image(path) as image:
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a phone's JPEG.
                warn(f"{path} has several frames or pages, and only the first is used.")
            if has_deep_colours(image):
                return _as_shown(_deep_colours(image, path, bit_depth))
            if shrink_for and (draft := ask_for_draft(image, shrink_for)):
                return _as_shown(image.resize(draft[0], filter_of(shrink_for), draft[1]))
            return _as_shown(_in_bytes(image, bit_depth, path))
        if still := _by_ffmpeg(path):
            return VideoFrame(still, bit_depth=bit_depth, name=path).image
        raise _unrecognised(path)


@contextmanager
def _reading(path: File, fix: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.", "Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a folder.", "Name one image.") from error
    except (VitexportError, Warning):
        raise
    except Exception as error:  # Each library's parser, and each of Pillow's plugins, fails in its own way.
        if isinstance(error, MemoryError) and not is_array_file(path):  # A .npy header may state any size.
            raise
        reason = "it is not an image" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise InputError(f"{path} cannot be read: {reason}.", fix) from error


def _unrecognised(path: File) -> InputError:
    problem = "is not an image or video that Pillow or FFmpeg can read"
    fix = "Use JPEG, PNG, WebP, AVIF, TIFF, BMP or GIF."
    if kinds.size_of(path) == 0:
        problem = "is empty"
    elif (true_suffix(path) or path.suffix.lower()) in kinds.HEIF_SUFFIXES and not has_heif():
        problem, fix = "is HEIC, which needs the heic extra", "Install it with: pip install 'vitexport[heic]'"
    elif kinds.kind_of(path) == "video":
        problem = "is a video, where one image is needed"
    return InputError(f"{path} {problem}.", fix)


def ask_for_draft(
    image: Image.Image, preprocessing: Preprocessing
) -> tuple[tuple[int, int], tuple[float, float, float, float]] | None:
    """A large JPEG is decoded at a half, a quarter or an eighth.

    If this one now will be: the size to resize that to, and the box of it that is the image.
    """
    if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
        return None
    stored = image.size
    height, width = resized_size(stored[::-1], preprocessing, turned=_is_turned(image))
    drafted = image.draft(None, (math.ceil(HEADROOM * width), math.ceil(HEADROOM * height)))
    return None if drafted is None or image.size == stored else ((width, height), drafted[1])


def upright_size(image: Image.Image) -> Size:
    """Of a JPEG that has only been opened."""
    return image.size if _is_turned(image) else image.size[::-1]


def _is_turned(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in _TURNED


def _by_ffmpeg(path: File) -> "av.VideoFrame | None":
    """For what Pillow lacks."""
    import av

    if path.is_file() and kinds.kind_of(path) == "image":
        with suppress(av.FFmpegError, InputError), kinds.open_stream(path) as (container, stream):
            if kinds.is_still(container) and stream.width * stream.height <= kinds.max_pixels(path):
                return next(container.decode(stream), None)
    return None


def has_deep_colours(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, which is 4 bits of a 12-bit image."""
    return image.mode in ("RGB", "RGBA") and bool(re.search(r";16[BLN]|, 65535\)", _storage(image)))


def _storage(image: Image.Image) -> str:
    """How the file stores its pixels, which Pillow forgets once it has loaded them."""
    return next((str(tile[3]) for tile in getattr(image, "tile", None) or ()), "")


def _deep_colours(image: Image.Image, path: File, bit_depth: int | None) -> Image.Image:
    image.verify()  # FFmpeg would make up what a cut-off file lacks.
    if (frame := _by_ffmpeg(path)) is None or (values := deep_values(frame)) is None:
        raise InputError(f"{path} cannot be read: FFmpeg cannot decode its 16 bits.", "Copy it again.")
    pixels = to_bytes(values, white_of(colours_of(values), bit_depth, path))
    del frame, values  # They are twice as large as the image.
    return _in_place_of(image, pixels)


def _in_bytes(image: Image.Image, bit_depth: int | None, name: object) -> Image.Image:
    """Pillow's own conversion would clip deep grey. Any other image is returned as it is."""
    if not image.mode.startswith(("I", "F")):
        return image
    is_stated = image.format == "PPM" and re.search(r", (?!65535)\d{3,}\)", _storage(image))
    # Pillow widens these formats' 16 bits to 32, and scales a PGM by the maximum that it states.
    values = np.asarray(image, np.uint16 if image.mode == "I" and image.format in ("PNG", "PPM") else None)
    return _in_place_of(image, to_bytes(values, 65535 if is_stated else white_of(values, bit_depth, name)))


def _in_place_of(image: Image.Image, pixels: NDArray[np.uint8]) -> Image.Image:
    """With its orientation and profile. A colour that it marks as transparent is of the old depth."""
    scaled = Image.fromarray(pixels)
    scaled.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return scaled


def _as_shown(image: Image.Image) -> Image.Image:
    """It may change the image, since a copy of a large one is 250 MB."""
    ImageOps.exif_transpose(image, in_place=True)
    return _in_srgb(_on_white(image))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    layer = image if image.mode in ("LA", "RGBA") else image.convert("LA" if image.mode == "La" else "RGBA")
    if not layer.getchannel("A").getbbox():
        warn("An image is wholly transparent, so it is read as white. If it is BGRx, save it as RGB.")
    shown = Image.new("L" if Image.getmodebase(image.mode) == "L" else "RGB", image.size, "white")
    shown.paste(layer, mask=layer)
    shown.info["icc_profile"] = image.info.get("icc_profile")
    return shown


def from_array(array: NDArray[Any], bgr: bool) -> Image.Image:
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not is_image or array.size == 0:
        raise InputError(
            f"An array of {array.dtype} with shape {array.shape} is not an image.",
            "Pass uint8 RGB as (height, width, 3). A preprocessed batch goes to run().",
        )
    if array.ndim == 2 or array.shape[2] == 1:
        return Image.fromarray(array.reshape(array.shape[:2]))
    fourth = "" if array.shape[2] == 3 else "A" if _has_alpha(array) else "X"
    # Pillow swaps the channels as it copies them, which costs nothing more.
    mode, layout = "RGBA" if fourth == "A" else "RGB", ("BGR" if bgr else "RGB") + fourth
    return Image.frombytes(mode, array.shape[1::-1], np.ascontiguousarray(array).data, "raw", layout)


def _has_alpha(array: NDArray[np.uint8]) -> bool:
    """In a camera's BGRx or RGBx, the fourth byte is padding: zero, or whatever was in memory."""
    first, second, third, fourth = np.moveaxis(array, 2, 0)
    if not np.ptp(fourth):
        return False
    if not np.ptp(first) and first.flat[0] in (0, 255) and np.ptp(second) and np.ptp(third):
        raise InputError(
            "The first of this array's four channels is constant, as in xRGB or ARGB.",
            "Pass its colours alone, as array[..., 1:]. If it is RGBA, pass it as a Pillow image.",
        )
    steps = np.abs(np.diff(fourth.ravel().astype(np.int16)))
    if fourth.max() == 255 and steps.mean() < _NOISY_STEP:
        warn("An array's fourth channel is taken as alpha. If it is padding, pass array[..., :3].")
        return True
    warn("An array's fourth channel is taken as padding. If it is alpha, pass a Pillow image.")
    return False


def _in_srgb(image: Image.Image) -> Image.Image:
    """By its ICC profile, for an image without alpha. The result has none, so it is not converted twice."""
    profile = image.info.get("icc_profile")
    if not profile:
        return image if image.mode == "RGB" else image.convert("RGB")
    own = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
    transform = _to_srgb(profile, own.mode)
    shown = transform.apply(own) if transform else own.convert("RGB")
    shown.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return shown


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for one of sRGB's own many profiles, which would cost time and change nothing.

    None too for one that is broken, or is for other colours than the image has. Viewers pass over those.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    colours = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
