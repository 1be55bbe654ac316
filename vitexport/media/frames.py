"""A frame of a file or a camera. It becomes a picture only when it is needed, since most are skipped."""

from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

from PIL import Image

if TYPE_CHECKING:
    from av import VideoFrame


class Frame:
    def __init__(self, time: float, render: Callable[[], Image.Image]) -> None:
        self.time = time
        """Seconds since the first frame."""
        self._render, self._lock = render, Lock()

    @classmethod
    def decoded(cls, frame: "VideoFrame", time: float, pixel_shape: float) -> "Frame":
        return cls(time, partial(_as_shown, frame, pixel_shape))

    @property
    def image(self) -> Image.Image:
        """Upright, with square pixels, and made anew each time."""
        with self._lock:  # PyAV's converter belongs to the frame.
            return self._render()


def with_square_pixels(image: Image.Image, pixel_shape: float) -> Image.Image:
    return (
        image if pixel_shape == 1 else image.resize((max(1, round(image.width * pixel_shape)), image.height))
    )


def _as_shown(frame: "VideoFrame", pixel_shape: float) -> Image.Image:
    image = with_square_pixels(Image.fromarray(frame.to_ndarray(format="rgb24")), pixel_shape)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
