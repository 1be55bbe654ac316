"""A copy of a video, without its sound, with predictions drawn on. Every frame keeps its time."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from itertools import takewhile
from threading import Thread

from PIL import Image

from vitexport.media.frames import VideoFrame
from vitexport.media.live.feed import LatestQueue
from vitexport.media.video.recording import Recording

Drawing = Callable[[Image.Image], Image.Image]
"""It puts one prediction on a frame."""


class FileAnnotator:
    """It reads the file a second time, so that no frame has to wait in memory for its prediction."""

    def __init__(self, frames: Iterator[VideoFrame], writer: Recording, duration: float) -> None:
        self._frames, self._writer = takewhile(lambda frame: frame.time < duration, frames), writer
        self._waiting: VideoFrame | None = None
        self._drawing: Drawing | None = None
        self._end = 0.0

    def show(self, drawing: Drawing, start: float, end: float | None) -> None:
        """A frame's drawing holds until the next. Where clips overlap, each has its half of the overlap."""
        self._write_until(max((start + self._end) / 2, start))
        self._drawing, self._end = drawing, end or start

    def finish(self) -> None:
        self._write_until(math.inf)
        self._writer.is_whole = self._drawing is not None

    def _write_until(self, time: float) -> None:
        while self._drawing is not None and (frame := self._waiting or next(self._frames, None)):
            self._waiting = frame if frame.time >= time else None
            if self._waiting:
                return
            self._writer.write(self._drawing(frame.image), frame.time)


class Viewer:
    """It sees all of one camera's frames, and how to draw the latest result on them."""

    def __init__(self) -> None:
        self.latest: LatestQueue[VideoFrame] = LatestQueue()
        self.drawing: Drawing = lambda image: image

    def watch(self, frame: VideoFrame) -> VideoFrame:
        self.latest.put(copy(frame))
        return frame

    def show(self, drawing: Drawing) -> None:
        self.drawing = drawing


class LiveAnnotator(Viewer):
    """Each frame gets the latest drawing. Where encoding is too slow for the camera, frames are left out."""

    def __init__(self, writer: Recording) -> None:
        super().__init__()
        self._writer = writer
        self._error: BaseException | None = None
        self._thread = Thread(target=self._encode, daemon=True)
        self._thread.start()

    def show(self, drawing: Drawing) -> None:
        super().show(drawing)
        if self._error:
            raise self._error

    def close(self) -> None:
        self.latest.close()
        self._thread.join()
        if self._error:
            raise self._error

    def _encode(self) -> None:
        try:
            while taken := self.latest.take():
                (frame,), _ = taken
                self._writer.write(self.drawing(frame.image), frame.time)
        except BaseException as error:
            self._error = error
