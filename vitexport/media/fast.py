"""Fast decoding: an image is shrunk as it is decoded, so that it never exists in RGB at its full size.

It comes out at the size that the preprocessing resizes to, which then only crops and normalises it.
"""

import math
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from PIL import ExifTags, Image

from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import Decode, Medium
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Size
from vitexport.errors import require_choice, warn
from vitexport.media.preprocess import filter_of, resized_size

if TYPE_CHECKING:
    from av import VideoFrame

HEADROOM = 1.4
"""A cruder filter stops at so many times the size that is needed, and the bundle's own does the rest."""
_TURNED = (5, 6, 7, 8)
_own = threading.local()


@dataclass(frozen=True)
class Fast:
    """Which inputs are decoded fast."""

    photos: bool = False
    frames: bool = False
    arrays: bool = False
    in_hardware: bool = False
    """Whether the frames of files, RTSP and CSI cameras go through a Jetson's decoder and scaler."""

    @classmethod
    def choose(cls, decode: Decode, manifest: Manifest, *, has_hardware: bool = False) -> "Fast":
        require_choice("decoding", decode, get_args(Decode))
        checks, is_forced = manifest.fast_decoding, decode == "fast"
        for medium, check in checks.items():
            if is_forced and not check.passed:
                warn(f"Fast decoding of {medium} missed its gate for this model: {check.basis}.")
        held = {medium for medium, check in checks.items() if check.passed and decode == "auto"}
        photos, frames = (is_forced or medium in held for medium in get_args(Medium))
        return cls(photos, frames, arrays=is_forced, in_hardware=frames and has_hardware)


EXACT = Fast()


def draft_jpeg(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """A large JPEG is decoded at a half, a quarter or an eighth. Any other image is returned as it is."""
    draft = ask_for_draft(image, preprocessing)
    return image.resize(draft[0], filter_of(preprocessing), draft[1]) if draft else image


def ask_for_draft(
    image: Image.Image, preprocessing: Preprocessing
) -> tuple[tuple[int, int], tuple[float, float, float, float]] | None:
    """If it will now be decoded smaller: the size to resize that to, and the box of it that is the image."""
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


def is_worth_shrinking(size: Size, wanted: Size) -> bool:
    return all(side >= HEADROOM * less for side, less in zip(size, wanted, strict=True))


def shrink_frame(frame: "VideoFrame", size: Size, preprocessing: Preprocessing) -> Image.Image:
    """Scaled and converted to RGB in one step."""
    from av.video.reformatter import VideoReformatter

    if not hasattr(_own, "scaler"):  # It keeps its filters from frame to frame, and serves one thread.
        _own.scaler = VideoReformatter()
    kind = "POINT" if preprocessing.interpolation == "nearest" else preprocessing.interpolation.upper()
    # To packed RGB, swscale would halve the colours' resolution and come out a grey level darker.
    planar = _own.scaler.reformat(frame, size[1], size[0], "gbrp", interpolation=kind)
    return Image.fromarray(planar.to_ndarray())
