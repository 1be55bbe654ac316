"""Video files, decoded one upright frame at a time."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.errors import InputError, first_line, warn
from vitexport.media.encoded import File, max_pixels, too_large
from vitexport.media.frames import Frame
from vitexport.media.kinds import kind_of, open_stream
from vitexport.media.video.decoding import Decoder
from vitexport.media.video.demuxing import Demuxer
from vitexport.phrases import counted

_CUT_OFF_SECONDS = 1.0
_WORTH_SEEKING = 100
"""Frames. Fewer are simply decoded."""


def is_video(path: File) -> bool:
    return kind_of(path) in ("video", "playlist")


def read_frames(
    path: Path, *, silent: bool = False, bit_depth: int | None = None
) -> Generator[Frame, None, None]:
    """Every frame that decodes. A warning counts the rest, unless it is a second reading."""
    count, time = 0, 0.0
    with _opened(path) as decoder, progress.task(None if silent else f"Reading {path.name}") as update:
        expected = decoder.demuxer.duration
        try:
            for frame in _frames(decoder, bit_depth, path):
                count, time = count + 1, frame.time
                update(round(time * 1000), round(expected * 1000) if expected else None)
                yield frame
        finally:
            if count and not silent:
                _warn_if_damaged(path, decoder)
    if count == 0:
        raise _unreadable(path, decoder.demuxer.fault)
    if not silent and (decoder.demuxer.fault or _ends_early(count, time, expected)):
        _warn_cut_off(path, count, time)


class Index:
    """A file's frames, counted from its packets: many files state no count, or a wrong one."""

    def __init__(self, path: File, *, silent: bool = True, bit_depth: int | None = None) -> None:
        self.path, self.count, self._bit_depth = path, 0, bit_depth
        stamps = array("q")
        with _opened(path) as decoder:
            demuxer, expected, self._tick = decoder.demuxer, decoder.demuxer.duration, decoder.tick
            for packet in demuxer.packets():
                if not packet.is_discard:
                    self.count += 1
                    stamps.extend(() if packet.pts is None else (packet.pts,))
        if self.count == 0:
            raise _unreadable(path, demuxer.fault)
        ordered = np.unique(stamps)
        self._stamps = ordered if len(ordered) == self.count else None
        time = float(ordered[-1] - ordered[0]) * self._tick if len(ordered) else 0.0
        if not silent and (demuxer.fault or (len(ordered) and _ends_early(self.count, time, expected))):
            _warn_cut_off(path, self.count, time)

    def read(self, start: int, count: int, stride: int) -> list[Frame]:
        """Up to `count` frames from that one on, and at least one."""
        if frames := self._seek(start, count, stride):
            return frames
        taken, last = [], None
        with _opened(self.path) as decoder, closing(_frames(decoder, self._bit_depth, self.path)) as decoded:
            for number, last in enumerate(islice(decoded, start + (count - 1) * stride + 1)):
                if number >= start and (number - start) % stride == 0:
                    taken.append(last)
        if last is None:
            raise _unreadable(self.path, decoder.demuxer.fault)
        _warn_if_damaged(self.path, decoder)
        return taken or [last]  # Not every packet need give a frame.

    def _seek(self, start: int, count: int, stride: int) -> list[Frame]:
        """Nothing, unless it lands on the very frames: some containers can only seek roughly."""
        import av

        if self._stamps is None or start < _WORTH_SEEKING:
            return []
        first, stamps = int(self._stamps[0]), self._stamps[start::stride][:count].tolist()
        with _opened(self.path) as decoder, suppress(av.FFmpegError, OSError):
            decoder.demuxer.container.seek(stamps[0], stream=decoder.demuxer.stream)
            decoded = (frame for frame, _ in decoder.frames())
            if (landed := next(decoded, None)) is None or not landed.key_frame:
                return []
            wanted = (each for each in chain([landed], decoded) if (each.pts or 0) >= stamps[0])
            taken = list(islice(wanted, 0, (count - 1) * stride + 1, stride))
            if [each.pts for each in taken] == stamps and not decoder.is_damaged:
                timed = zip(taken, ((stamp - first) * self._tick for stamp in stamps), strict=True)
                return [Frame(*each, decoder.pixel_shape, self._bit_depth, self.path) for each in timed]
        return []


@contextmanager
def _opened(path: File) -> Iterator[Decoder]:
    import av

    try:
        with open_stream(path) as (container, stream):
            if stream.width * stream.height > max_pixels(path):
                raise too_large(path)
            yield Decoder(Demuxer(path, container, stream))
    except (av.FFmpegError, OSError) as error:
        raise _unreadable(path, first_line(error)) from error


def _frames(decoder: Decoder, bit_depth: int | None, path: File) -> Generator[Frame, None, None]:
    start = None
    for frame, time in decoder.frames():
        start = time if start is None else start
        yield Frame(frame, time - start, decoder.pixel_shape, bit_depth, path)


def _unreadable(path: File, fault: str | None) -> InputError:
    return InputError(f"{path} cannot be read: {fault or 'it has no frames'}.", "Check that it plays.")


def _ends_early(count: int, time: float, expected: float | None) -> bool:
    return expected is not None and count > 1 and time < expected - _CUT_OFF_SECONDS - time / (count - 1)


def _warn_cut_off(path: File, count: int, time: float) -> None:
    warn(f"{path} breaks off after {count} frames, at {time:.2f} s.")


def _warn_if_damaged(path: File, decoder: Decoder) -> None:
    if lost := decoder.lost:
        frames = counted(lost, "frame")
        warn(f"{path} is damaged: left out {frames} that cannot be decoded. The next ones may be distorted.")
    elif decoder.is_damaged:
        warn(f"{path} is damaged, and some of its frames may be distorted.")
