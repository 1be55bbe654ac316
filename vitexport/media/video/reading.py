"""Video files, decoded one upright frame at a time."""

from array import array
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from vitexport import progress
from vitexport.errors import InputError, first_line, warn
from vitexport.media.frames import VideoFrame
from vitexport.media.kinds import File, kind_of, max_pixels, open_stream, too_large
from vitexport.media.video.decoding import Decoder, Demuxer, listening
from vitexport.phrases import counted

T = TypeVar("T")
Report = Callable[[str], None]
"""It is told in a sentence what a video has lost."""

_WORTH_SEEKING = 100
"""Frames. Fewer are simply decoded."""


def is_video(path: File) -> bool:
    return kind_of(path) in ("video", "playlist")


def read_frames(
    path: Path, *, report: Report | None = warn, bit_depth: int | None = None
) -> Generator[VideoFrame, None, None]:
    """Every frame that decodes. `report` is told of the rest, and is None for a second reading."""
    count, time = 0, 0.0
    with _opened(path) as decoder, progress.task(f"Reading {path.name}" if report else None) as update:
        expected = decoder.demuxer.duration
        try:
            for frame in _frames(decoder, bit_depth, path):
                count, time = count + 1, frame.time
                update(round(time * 1000), round(expected * 1000) if expected else None)
                yield frame
        finally:
            if count and report:
                _report_damage(path, decoder, report)
        if count and report and decoder.demuxer.is_cut_off:
            report(_cut_off(path, count, time, expected))
    if count == 0:
        raise _unreadable(path, decoder.demuxer.fault)


class Index:
    """A file's frames, counted from its packets: many files state no count, or a wrong one."""

    def __init__(self, path: File, *, report: Report | None = None, bit_depth: int | None = None) -> None:
        """`report` is told if it is cut off, and of damage to the frames that are read."""
        self.path, self.count, self._bit_depth, self._report = path, 0, bit_depth, report or warn
        stamps = array("q")
        with _opened(path) as decoder:
            demuxer, expected, self._tick = decoder.demuxer, decoder.demuxer.duration, decoder.tick
            for packet in demuxer.packets():
                if not packet.is_discard:
                    self.count += 1
                    stamps.extend(() if packet.pts is None else (packet.pts,))
            is_cut_off = demuxer.is_cut_off
        if self.count == 0:
            raise _unreadable(path, demuxer.fault)
        ordered = np.unique(stamps)
        self._stamps = ordered if len(ordered) == self.count else None
        self.is_intact = not (is_cut_off or demuxer.has_hole(0, self.count) or demuxer.is_damaged)
        """As far as can be seen without decoding it."""
        if report and is_cut_off:
            time = float(ordered[-1] - ordered[0]) * self._tick if len(ordered) else 0.0
            report(_cut_off(path, self.count, time, expected))
        if report and demuxer.has_lost_fragments:  # It shows only once all of the file has been read.
            report(f"{path} is damaged, and some of its frames are missing.")

    def read(self, start: int, count: int, stride: int, keep: Callable[[VideoFrame], T]) -> list[T]:
        """What `keep` makes of up to `count` frames from that one on, and of at least one.

        It gets each as it is decoded, so a clip's frames need not all be held at their full size.
        """
        if kept := self._seek(start, count, stride, keep):
            return kept
        last = None
        with _opened(self.path) as decoder, closing(_frames(decoder, self._bit_depth, self.path)) as decoded:
            for number, last in enumerate(islice(decoded, start + (count - 1) * stride + 1)):
                if number >= start and (number - start) % stride == 0:
                    kept.append(keep(last))
        if last is None:
            raise _unreadable(self.path, decoder.demuxer.fault)
        _report_damage(self.path, decoder, self._report)
        return kept or [keep(last)]  # Not every packet need give a frame.

    def _seek(self, start: int, count: int, stride: int, keep: Callable[[VideoFrame], T]) -> list[T]:
        """Nothing, unless it lands on the very frames: some containers can only seek roughly."""
        import av

        if self._stamps is None or start < _WORTH_SEEKING:
            return []
        first, stamps, kept = int(self._stamps[0]), self._stamps[start::stride][:count].tolist(), []
        with _opened(self.path) as decoder, suppress(av.FFmpegError, OSError):
            decoder.demuxer.container.seek(stamps[0], stream=decoder.demuxer.stream)
            decoded = (frame for frame, _ in decoder.frames())
            if (landed := next(decoded, None)) is None or not landed.key_frame:
                return []
            wanted = (each for each in chain([landed], decoded) if (each.pts or 0) >= stamps[0])
            for stamp, frame in zip(stamps, islice(wanted, 0, None, stride), strict=False):
                if frame.pts != stamp:
                    return []
                time = (stamp - first) * self._tick
                kept.append(keep(VideoFrame(frame, time, decoder.pixel_shape, self._bit_depth, self.path)))
            if len(kept) == len(stamps) and not decoder.is_damaged:
                return kept
        return []


@contextmanager
def _opened(path: File) -> Iterator[Decoder]:
    import av

    try:
        with ExitStack() as stack:
            with listening() as heard:
                container, stream = stack.enter_context(open_stream(path))
            if stream.width * stream.height > max_pixels(path):
                raise too_large(path)
            yield Decoder(Demuxer(path, container, stream, heard))
    except (av.FFmpegError, OSError) as error:
        raise _unreadable(path, first_line(error)) from error


def _frames(decoder: Decoder, bit_depth: int | None, path: File) -> Generator[VideoFrame, None, None]:
    start = None
    for frame, time in decoder.frames():
        start = time if start is None else start
        yield VideoFrame(frame, time - start, decoder.pixel_shape, bit_depth, path)


def _unreadable(path: File, fault: str | None) -> InputError:
    return InputError(f"{path} cannot be read: {fault or 'it has no frames'}.", "Check that it plays.")


def _cut_off(path: File, count: int, time: float, stated: float | None) -> str:
    of_all = f" of {stated:.2f} s" if stated and stated > time + 1 else ""
    return f"{path} breaks off after {counted(count, 'frame')}, at {time:.2f} s{of_all}."


def _report_damage(path: File, decoder: Decoder, report: Report) -> None:
    if lost := decoder.lost:
        frames = counted(lost, "frame")
        report(
            f"{path} is damaged: left out {frames} that cannot be decoded. The next ones may be distorted."
        )
    elif decoder.is_damaged:
        report(f"{path} is damaged, and some of its frames may be missing or distorted.")
