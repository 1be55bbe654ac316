"""One image of any source. It is decoded only when it is needed, since most of a camera's are skipped."""

import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock
from time import perf_counter
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitexport.bundle import Manifest, Pixels, Preprocessing, Size
from vitexport.errors import require_choice, warn
from vitexport.media import nv12
from vitexport.media.bands import Picture, to_bytes, white_of
from vitexport.media.preprocess import preprocess, resized_size
from vitexport.names import Decode, Medium

if TYPE_CHECKING:
    import av


HEADROOM = 1.4
"""A cruder filter stops at so many times the size that is needed, and the bundle's own does the rest."""
_DECODINGS, _MEDIA = get_args(Decode), get_args(Medium)
_own = threading.local()


@dataclass(frozen=True)
class Fast:
    """Which inputs are shrunk as they are decoded, so that they never exist in RGB at their full size.

    They come out at the size that the preprocessing resizes to, which then only crops and normalises them.
    """

    photos: bool = False
    frames: bool = False
    arrays: bool = False
    in_hardware: bool = False
    """Whether the frames of files and RTSP cameras come from a Jetson's decoder."""

    @classmethod
    def choose(cls, decode: Decode, manifest: Manifest, *, has_hardware: bool = False) -> "Fast":
        require_choice("decoding", decode, _DECODINGS)
        checks, is_forced = manifest.fast_decoding, decode == "fast"
        for medium, check in checks.items():
            if is_forced and not check.passed:
                warn(f"Fast decoding of {medium} missed its gate for this model: {check.basis}.")
        held = {medium for medium, check in checks.items() if check.passed and decode == "auto"}
        photos, frames = (is_forced or medium in held for medium in _MEDIA)
        return cls(photos, frames, arrays=is_forced, in_hardware=frames and has_hardware)


EXACT = Fast()


def _shrunk(frame: "av.VideoFrame", size: Size, preprocessing: Preprocessing) -> Image.Image:
    """Scaled and converted to RGB in one step."""
    from av.video.reformatter import VideoReformatter

    if not hasattr(_own, "scaler"):  # It keeps its filters from frame to frame, and serves one thread.
        _own.scaler = VideoReformatter()
    kind = "POINT" if preprocessing.interpolation == "nearest" else preprocessing.interpolation.upper()
    # To packed RGB, swscale would halve the colours' resolution and come out a grey level darker.
    planar = _own.scaler.reformat(frame, size[1], size[0], "gbrp", interpolation=kind)
    return Image.fromarray(planar.to_ndarray())


class Frame(ABC):
    def __init__(self, content: Any, source: str | None = None, time: float = math.nan) -> None:
        """`time` is in seconds since its video's first frame, and NaN where it has none."""
        self.source, self.time, self.arrival = source, time, perf_counter()
        self._content, self._lock = content, RLock()
        self._size: Size | None = None
        self._pixels: Pixels | None = None

    @property
    def size(self) -> Size:
        """Upright, and before any shrinking. Boxes and masks are given in these pixels."""
        self._size = self._size or self._measure()
        return self._size

    def pixels(
        self,
        preprocessing: Preprocessing,
        fast: Fast,
        box: tuple[float, ...] | None = None,
        *,
        keeps: bool = False,
        on_gpu: "Callable[[VideoFrame], Any] | None" = None,
    ) -> Pixels:
        """It is preprocessed once, for all its clips. It can be read later only if it `keeps` its content.

        `on_gpu` is offered a decoder's frame, and gives None if it has no engine for it.
        """
        with self._lock:
            if self._pixels is None:
                made = on_gpu(self) if on_gpu and isinstance(self, VideoFrame) and self.is_ordinary else None
                self._pixels = made or preprocess(self.read(preprocessing, fast), preprocessing, box=box)
                self._size, self._content = self.size, self._content if keeps else None
            return self._pixels

    @abstractmethod
    def read(self, preprocessing: Preprocessing | None = None, fast: Fast = EXACT) -> Picture:
        """Upright. If it is decoded `fast`, it comes out at the size that the preprocessing resizes to."""

    @abstractmethod
    def _measure(self) -> Size: ...


class VideoFrame(Frame):
    """Its content is PyAV's frame, which is not yet RGB."""

    def __init__(
        self,
        decoded: "av.VideoFrame",
        time: float = math.nan,
        pixel_shape: float = 1,
        bit_depth: int | None = None,
        name: object = "A frame",
    ) -> None:
        super().__init__(decoded, time=time)
        self._stored: Size = decoded.height, max(1, round(decoded.width * pixel_shape))
        """With square pixels, but not yet upright."""
        # Now, so that a video whose range is wrong gets one error, and not one for each frame.
        deep = deep_values(decoded)
        self._white = 255 if deep is None else white_of(colours_of(deep), bit_depth, name)

    @property
    def is_ordinary(self) -> bool:
        """Upright, progressive, in 8-bit 4:2:0, and with even sides of square pixels, as nearly all are."""
        frame = self._content
        is_plain = _orientation(frame) == (False, 0) and not frame.interlaced_frame
        is_as_stored = self._stored[1] == frame.width and not (frame.height % 2 or frame.width % 2)
        return is_plain and is_as_stored and frame.format.name in ("yuv420p", "yuvj420p", "nv12")

    def as_nv12(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Of an ordinary one: its luma, its chroma, and the tables that make RGB of them."""
        return *nv12.planes_of(self._content), nv12.colour_tables(self._content)

    @property
    def image(self) -> Image.Image:
        """Upright, with square pixels, and made anew each time."""
        return self.shrunk_for(None)

    def read(self, preprocessing: Preprocessing | None = None, fast: Fast = EXACT) -> Image.Image:
        return self.shrunk_for(preprocessing if fast.frames else None)

    def shrunk_for(self, preprocessing: Preprocessing | None) -> Image.Image:
        """By fast decoding, if it is much larger than the preprocessing needs."""
        with self._lock:  # PyAV's converter belongs to the frame.
            is_mirrored, degrees = _orientation(self._content)
            image = self._in_rgb(None if degrees % 90 else preprocessing, turned=degrees % 180 != 0)
        image = ImageOps.mirror(image) if is_mirrored else image
        return image.rotate(degrees, expand=True) if degrees else image

    def _measure(self) -> Size:
        if (degrees := _orientation(self._content)[1]) % 90:
            return self.image.size[::-1]
        return self._stored[::-1] if degrees % 180 else self._stored

    def _in_rgb(self, preprocessing: Preprocessing | None, *, turned: bool) -> Image.Image:
        size = resized_size(self._stored, preprocessing, turned=turned) if preprocessing else self._stored
        if (deep := deep_values(self._content)) is not None:
            image = Image.fromarray(to_bytes(colours_of(deep), self._white)).convert("RGB")
        elif preprocessing and all(
            own >= HEADROOM * less for own, less in zip(self._stored, size, strict=True)
        ):
            return _shrunk(self._content, size, preprocessing)
        else:
            # From NV12, swscale would blend the chroma in another way than from the same frame in planes.
            planar = (
                self._content.reformat(format="yuv420p")
                if self._content.format.name == "nv12"
                else self._content
            )
            image = Image.fromarray(planar.to_ndarray(format="rgb24"))
        return image if image.size == self._stored[::-1] else image.resize(self._stored[::-1])


def deep_values(frame: "av.VideoFrame") -> NDArray[Any] | None:
    """Of a 16-bit frame, in which a sensor may have left fewer bits. Other formats state theirs.

    It is grey or RGB, with any alpha last, and where possible a view of the frame's own memory.
    """
    if not re.fullmatch(r"((gray|ya|gbra?p)16|(rgb|bgr)(48|a64))[bl]e", frame.format.name):
        return None
    if frame.format.name.startswith(("gbr", "bgr")):
        frame = frame.reformat(format="rgb48le")
    plane, channels = frame.planes[0], len(frame.format.components)
    shape, strides = (frame.height, frame.width, channels), (plane.line_size, 2 * channels, 2)
    return np.ndarray(shape, ">u2" if frame.format.is_big_endian else "<u2", memoryview(plane), 0, strides)


def colours_of(values: NDArray[Any]) -> NDArray[Any]:
    """Without alpha. Grey has no third axis."""
    return values[..., :3] if values.shape[2] > 2 else values[..., 0]


def _orientation(frame: "av.VideoFrame") -> tuple[bool, int]:
    """Whether to mirror it, and how far to turn it then, anticlockwise. `rotation` knows of no mirror."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # Older PyAVs raise on any side data that is newer than they are.
        return False, frame.rotation
    if matrix is None:
        return False, 0
    # A pixel at (x, y) is shown at (ax + cy, bx + dy): libavutil/display.h.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    sign = -1 if a * d < b * c else 1
    return sign < 0, round(-math.degrees(math.atan2(sign * b, sign * a)))
