"""A copy of a video, without its sound, with captions drawn on. Every frame keeps its time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path
from threading import Thread
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from vitexport.errors import InputError
from vitexport.media.frames import Frame
from vitexport.media.live.feed import LatestQueue
from vitexport.media.video.reading import read_frames
from vitexport.media.video.recording import Recording, recording

Caption = Sequence[str]

_LINES_IN_HEIGHT = 24


class FileAnnotator:
    """It reads the file a second time, so that no frame has to wait in memory for its prediction."""

    def __init__(self, frames: Iterator[Frame], writer: Recording, duration: float) -> None:
        self._frames, self._writer = takewhile(lambda frame: frame.time < duration, frames), writer
        self._waiting: Frame | None = None
        self._caption: Caption | None = None
        self._end = 0.0

    def show(self, caption: Caption, start: float, end: float | None) -> None:
        """A frame's caption holds until the next. Where clips overlap, each has its half of the overlap."""
        self._write_until(max((start + self._end) / 2, start))
        self._caption, self._end = caption, end or start

    def finish(self) -> None:
        self._write_until(math.inf)
        self._writer.is_whole = True

    def _write_until(self, time: float) -> None:
        while self._caption is not None and (frame := self._waiting or next(self._frames, None)):
            self._waiting = frame if frame.time >= time else None
            if self._waiting:
                return
            self._writer.write(_captioned(frame.image, self._caption), frame.time)


class LiveAnnotator:
    """Each frame gets the latest caption. Where encoding is too slow for the camera, frames are left out."""

    def __init__(self, writer: Recording) -> None:
        self._writer = writer
        self._latest: LatestQueue[Frame] = LatestQueue()
        self._caption: Caption = ()
        self._error: BaseException | None = None
        self._thread = Thread(target=self._encode, daemon=True)
        self._thread.start()

    def watching(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self._latest.put(frame)
            yield frame

    def show(self, caption: Caption) -> None:
        self._caption = caption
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
                self._writer.write(_captioned(frame.image, self._caption), frame.time)
        except BaseException as error:
            self._error = error


@contextmanager
def annotating_file(
    source: Path, target: Path, duration: float, bit_depth: int | None
) -> Iterator[FileAnnotator]:
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target} is the video itself.", "Give `annotate` another name.")
    with (
        recording(target) as writer,
        closing(read_frames(source, silent=True, bit_depth=bit_depth)) as frames,
    ):
        yield FileAnnotator(frames, writer, duration)


@contextmanager
def annotating_live(target: Path) -> Iterator[LiveAnnotator]:
    with recording(target) as writer, closing(LiveAnnotator(writer)) as annotator:
        yield annotator


def _captioned(image: Image.Image, caption: Caption) -> Image.Image:
    size = max(min(image.size) // _LINES_IN_HEIGHT, 10)
    draw, margin, pitch = ImageDraw.Draw(image, "RGBA"), size // 3, size + size // 3
    lines = [" ".join(line.split())[:80] for line in caption[: image.height // 2 // pitch or 1]]
    if lines:
        width = max(draw.textlength(line, _font(size)) for line in lines)
        draw.rectangle((0, 0, width + 2 * margin, len(lines) * pitch + margin), (0, 0, 0, 170))
    for row, line in enumerate(lines):
        draw.text((margin, margin + row * pitch), line, "white", _font(size))
    return image


@cache
def _font(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own has only ASCII.
    except OSError:
        return ImageFont.load_default(size)
