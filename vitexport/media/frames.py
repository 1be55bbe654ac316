"""A frame of a file or a camera. It becomes an image only when it is needed, since most are skipped."""

import math
from threading import Lock
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Size
from vitexport.media.bit_depth import deep_values, to_bytes, white_of
from vitexport.media.fast import is_worth_shrinking, shrink_frame, shrunk_from
from vitexport.media.preprocess import resized_size

if TYPE_CHECKING:
    from av import VideoFrame


class Frame:
    def __init__(
        self, decoded: "VideoFrame", time: float = 0, pixel_shape: float = 1, bit_depth: int | None = None
    ) -> None:
        self.time = time
        """Seconds since the first frame."""
        self.arrival = perf_counter()
        self.size: Size = decoded.height, max(1, round(decoded.width * pixel_shape))
        """With square pixels, but not yet upright."""
        self.unscaled: Size | None = None
        """The size that it had, if the hardware has scaled it."""
        self._decoded, self._bit_depth, self._lock = decoded, bit_depth, Lock()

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
        if (deep := deep_values(self._decoded)) is not None:
            image = Image.fromarray(to_bytes(deep, white_of(deep, self._bit_depth)))
        elif recipe and is_worth_shrinking(self.size, size := resized_size(self.size, recipe, turned=turned)):
            return shrink_frame(self._decoded, size, recipe)
        else:
            image = Image.fromarray(self._decoded.to_ndarray(format="rgb24"))
        return image if image.size == self.size[::-1] else image.resize(self.size[::-1])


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
