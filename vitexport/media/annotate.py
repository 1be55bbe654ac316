"""A copy of a video, without its sound, with captions drawn on. Every frame keeps its time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from functools import cache
from itertools import takewhile
from pathlib import Path
from threading import Thread
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from vitexport.errors import InputError, MachineError, first_line
from vitexport.media.frames import Frame
from vitexport.media.newest import Newest
from vitexport.media.video import read_frames

Caption = Sequence[str]

_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICK = Fraction(1, 1000)
_LINES_IN_HEIGHT = 24


class _Writer:
    def __init__(self, container: Any) -> None:
        self._container = container
        self._stream: Any = None
        self._stamp = -1

    @property
    def is_empty(self) -> bool:
        return self._stream is None

    def write(self, frame: Frame, caption: Caption) -> None:
        import av

        image = frame.image
        if self._stream is None:
            codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
            self._stream = self._container.add_stream(
                codec, rate=30, options={"preset": "veryfast", "bf": "0"}
            )
            # Players want 4:2:0, and that wants even sides.
            self._stream.width, self._stream.height = (side + side % 2 for side in image.size)
            self._stream.pix_fmt = "yuv420p"
            self._stream.time_base = self._stream.codec_context.time_base = _TICK
        _draw(image, caption)
        picture = av.VideoFrame.from_image(image)
        picture.time_base = _TICK
        picture.pts = self._stamp = max(round(frame.time / _TICK), self._stamp + 1)
        self._container.mux(self._stream.encode(picture))

    def flush(self) -> None:
        if self._stream is not None:
            self._container.mux(self._stream.encode())


class FileAnnotator:
    """It reads the file a second time, so that no frame has to wait in memory for its answer."""

    def __init__(self, frames: Iterator[Frame], writer: _Writer, duration: float) -> None:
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

    def _write_until(self, time: float) -> None:
        while self._caption is not None and (frame := self._waiting or next(self._frames, None)):
            self._waiting = frame if frame.time >= time else None
            if self._waiting:
                return
            self._writer.write(frame, self._caption)


class LiveAnnotator:
    """Each frame gets the latest caption. Where encoding is too slow for the camera, frames are left out."""

    def __init__(self, writer: _Writer) -> None:
        self._writer = writer
        self._newest: Newest[Frame] = Newest()
        self._caption: Caption = ()
        self._error: BaseException | None = None
        self._thread = Thread(target=self._encode, daemon=True)
        self._thread.start()

    def watching(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self._newest.put(frame)
            yield frame

    def show(self, caption: Caption) -> None:
        self._caption = caption
        if self._error:
            raise self._error

    def close(self) -> None:
        self._newest.close()
        self._thread.join()
        if self._error:
            raise self._error

    def _encode(self) -> None:
        try:
            while taken := self._newest.take():
                self._writer.write(taken[0], self._caption)
        except BaseException as error:
            self._error = error


@contextmanager
def annotating_file(source: Path, target: Path, duration: float) -> Iterator[FileAnnotator]:
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target} is the video itself.", "Give --annotate another name.")
    with _writing(target) as writer, closing(read_frames(source, silent=True)) as frames:
        yield FileAnnotator(frames, writer, duration)


@contextmanager
def annotating_live(target: Path) -> Iterator[LiveAnnotator]:
    with _writing(target) as writer, closing(LiveAnnotator(writer)) as annotator:
        yield annotator


@contextmanager
def _writing(path: Path) -> Iterator[_Writer]:
    """However the run ends, the frames so far are kept: a camera's cannot be had again."""
    import av

    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise InputError(f"{path} is not the name of an MP4, MOV or MKV file.", "Pass --annotate NAME.mp4")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with ExitStack() as cleanup:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {first_line(error)}.", "Choose another place.") from error
        cleanup.callback(partial.unlink, missing_ok=True)
        try:
            container = av.open(str(partial.absolute()), "w", format=_FORMATS[path.suffix.lower()])
            writer = _Writer(container)
            try:
                yield writer
            finally:
                with container:
                    writer.flush()
                if not writer.is_empty:
                    partial.replace(path)
        except av.FFmpegError as error:
            raise MachineError(
                f"Cannot write {path}: {first_line(error)}.", "Free some disk space."
            ) from error


def _draw(image: Image.Image, caption: Caption) -> None:
    size = max(min(image.size) // _LINES_IN_HEIGHT, 10)
    draw, margin, pitch = ImageDraw.Draw(image, "RGBA"), size // 3, size + size // 3
    lines = [" ".join(line.split())[:80] for line in caption[: image.height // 2 // pitch or 1]]
    if lines:
        width = max(draw.textlength(line, _font(size)) for line in lines)
        draw.rectangle((0, 0, width + 2 * margin, len(lines) * pitch + margin), (0, 0, 0, 170))
    for row, line in enumerate(lines):
        draw.text((margin, margin + row * pitch), line, "white", _font(size))


@cache
def _font(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own has only ASCII.
    except OSError:
        return ImageFont.load_default(size)
