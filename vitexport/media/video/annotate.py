"""A copy of a video, without its sound, with predictions drawn on. Every frame keeps its time."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path
from threading import Thread

from PIL import Image

from vitexport.errors import InputError
from vitexport.media.frames import Frame
from vitexport.media.live.feed import LatestQueue
from vitexport.media.video.reading import read_frames
from vitexport.media.video.recording import Recording, recording

Drawing = Callable[[Image.Image], Image.Image]
"""It puts one prediction on a frame."""


class FileAnnotator:
    """It reads the file a second time, so that no frame has to wait in memory for its prediction."""

    def __init__(self, frames: Iterator[Frame], writer: Recording, duration: float) -> None:
        self._frames, self._writer = takewhile(lambda frame: frame.time < duration, frames), writer
        self._waiting: Frame | None = None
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


class LiveAnnotator:
    """Each frame gets the latest drawing. Where encoding is too slow for the camera, frames are left out."""

    def __init__(self, writer: Recording) -> None:
        self._writer = writer
        self._latest: LatestQueue[Frame] = LatestQueue()
        self._drawing: Drawing = lambda image: image
        self._error: BaseException | None = None
        self._thread = Thread(target=self._encode, daemon=True)
        self._thread.start()

    def watching(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self._latest.put(frame)
            yield frame

    def show(self, drawing: Drawing) -> None:
        self._drawing = drawing
        if self._error:
            raise self._error

    def finish(self) -> None:
        self._writer.is_whole = True

    def close(self) -> None:
        self._latest.close()
        self._thread.join()
        if self._error:
            raise self._error

    def _encode(self) -> None:
        try:
            while taken := self._latest.take():
                (frame,), _ = taken
                self._writer.write(self._drawing(frame.image), frame.time)
        except BaseException as error:
            self._error = error


@contextmanager
def annotating_file(
    source: Path, target: Path, duration: float, bit_depth: int | None, overwrite: bool
) -> Iterator[FileAnnotator]:
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target} is the video itself.", "Give `annotate` another name.")
    with (
        recording(target, overwrite) as writer,
        closing(read_frames(source, report=None, bit_depth=bit_depth)) as frames,
    ):
        yield FileAnnotator(frames, writer, duration)


@contextmanager
def annotating_live(target: Path, overwrite: bool) -> Iterator[LiveAnnotator]:
    with recording(target, overwrite) as writer, closing(LiveAnnotator(writer)) as annotator:
        yield annotator
