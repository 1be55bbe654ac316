"""A camera's newest frame with its latest result drawn on. It costs nothing until somebody looks."""

from collections.abc import Iterator
from threading import Lock

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.media.fast import original_size
from vitexport.media.frames import Frame
from vitexport.media.video.annotate import Drawing
from vitexport.serving.http.replies import as_jpeg

_SHORT_SIDE = 360
_SHRINKING = Preprocessing(
    size=(_SHORT_SIDE, _SHORT_SIDE), short_side=_SHORT_SIDE, interpolation="bilinear", mean=(0,), std=(1,)
)


class Preview:
    def __init__(self) -> None:
        self._frame: Frame | None = None
        self._drawing: Drawing = lambda image: image
        self._drawn: tuple[Frame, bytes] | None = None
        self._lock = Lock()

    def watching(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self._frame = frame
            yield frame

    def show(self, drawing: Drawing) -> None:
        self._drawing = drawing

    def jpeg(self) -> bytes | None:
        """Each frame is drawn at most once, however many are looking."""
        with self._lock:
            if (frame := self._frame) is None:
                return None
            if self._drawn is None or self._drawn[0] is not frame:
                image = frame.shrunk_for(_SHRINKING)
                # A Jetson's scaler may have squashed it.
                height, width = original_size(image)
                scale = min(_SHORT_SIDE / min(height, width), 3 * _SHORT_SIDE / max(height, width))
                image = image.resize((max(round(scale * width), 1), max(round(scale * height), 1)))
                self._drawn = frame, as_jpeg(self._drawing(image))
            return self._drawn[1]
