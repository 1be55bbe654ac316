"""A frame of a file or a camera. It becomes an image only when it is needed, since most are skipped."""

import math
import re
from threading import Lock
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Size
from vitexport.media.bit_depth import to_bytes, white_of
from vitexport.media.fast import is_worth_shrinking, shrink_frame, shrunk_from
from vitexport.media.preprocess import resized_size

if TYPE_CHECKING:
    from av import VideoFrame


class Frame:
    def __init__(
        self,
        decoded: "VideoFrame",
        time: float = 0,
        pixel_shape: float = 1,
        bit_depth: int | None = None,
        source: object = "A frame",
    ) -> None:
        self.time = time
        """Seconds since the first frame."""
        self.arrival = perf_counter()
        self.size: Size = decoded.height, max(1, round(decoded.width * pixel_shape))
        """With square pixels, but not yet upright."""
        self.unscaled: Size | None = None
        """The size that it had, if the hardware has scaled it."""
        self._decoded, self._lock, self._deep = decoded, Lock(), deep_values(decoded)
        # Now, so that a video whose range is wrong gets one error, and not one for each frame.
        self._white = 255 if self._deep is None else white_of(colours_of(self._deep), bit_depth, source)

    @property
    def is_ordinary(self) -> bool:
        """Upright, progressive, and in 8-bit 4:2:0, as nearly all cameras' frames are."""
        is_plain = _orientation(self._decoded) == (False, 0) and not self._decoded.interlaced_frame
        return is_plain and self._decoded.format.name in ("yuv420p", "yuvj420p")

    @property
    def image(self) -> Image.Image:
        """Upright, with square pixels, and made anew each time."""
        return self.shrunk_for(None)

    def shrunk_for(self, recipe: Preprocessing | None) -> Image.Image:
        """The same, but by fast decoding if it is much larger than the recipe needs."""
        with self._lock:  # PyAV's converter belongs to the frame.
            is_mirrored, degrees = _orientation(self._decoded)
            image = self._in_rgb(None if degrees % 90 else recipe, turned=degrees % 180 != 0)
        image = ImageOps.mirror(image) if is_mirrored else image
        image = image.rotate(degrees, expand=True) if degrees else image
        size = self.unscaled or (self.size[::-1] if degrees % 180 else self.size)
        return image if degrees % 90 or not (recipe or self.unscaled) else shrunk_from(size, image)

    def _in_rgb(self, recipe: Preprocessing | None, *, turned: bool) -> Image.Image:
        if self._deep is not None:
            image = Image.fromarray(to_bytes(colours_of(self._deep), self._white)).convert("RGB")
        elif recipe and is_worth_shrinking(self.size, size := resized_size(self.size, recipe, turned=turned)):
            return shrink_frame(self._decoded, size, recipe)
        else:
            image = Image.fromarray(self._decoded.to_ndarray(format="rgb24"))
        return image if image.size == self.size[::-1] else image.resize(self.size[::-1])


def deep_values(frame: "VideoFrame") -> NDArray[Any] | None:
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


def _orientation(frame: "VideoFrame") -> tuple[bool, int]:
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
