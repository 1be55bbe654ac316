"""Video files, decoded one upright frame at a time."""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vitexport import progress
from vitexport.errors import InputError, first_line, warn
from vitexport.media.frames import Frame

if TYPE_CHECKING:
    from av.container import InputContainer

SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .wmv .flv .3gp .ogv .h264 .y4m".split()  # noqa: SIM905
)
_CUT_OFF_SECONDS = 1.0
_COVER_ART = 0x400
"""FFmpeg's mark on a stream that is only a sound file's picture."""
_WORTH_SEEKING = 100
"""Frames. Fewer are simply decoded."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_frames(path: Path, *, silent: bool = False) -> Generator[Frame, None, None]:
    """Every frame. A file that breaks off gives what it has, with a warning unless it is a second reading."""
    import av  # It loads all of FFmpeg, which pictures do not need.

    count, time, expected, fault = 0, 0.0, None, None
    try:
        with _opened(path) as container, progress.task(None if silent else f"Reading {path.name}") as update:
            expected = _duration(container)
            for frame in _decode(container):
                count, time = count + 1, frame.time
                update(round(time * 1000), round(expected * 1000) if expected else None)
                yield frame
    except (av.FFmpegError, OSError) as error:
        fault = first_line(error)
    if count == 0:
        raise _unreadable(path, fault)
    if not silent and (fault or _ends_early(count, time, expected)):
        _warn_cut_off(path, count, time)


class Index:
    """A file's frames, counted from its packets: many files state no count, or a wrong one."""

    def __init__(self, path: Path, *, silent: bool = True) -> None:
        import av

        self.path, self.count, fault, expected, tick = path, 0, None, None, 0.0
        stamps = array("q")
        try:
            with _opened(path) as container:
                stream, expected = container.streams.video[0], _duration(container)
                tick = float(stream.time_base or 0)
                for packet in container.demux(stream):
                    if packet.size and not packet.is_discard:
                        self.count += 1
                        stamps.extend(() if packet.pts is None else (packet.pts,))
        except (av.FFmpegError, OSError) as error:
            fault = first_line(error)
        if self.count == 0:
            raise _unreadable(path, fault)
        ordered = np.unique(stamps)
        self._stamps = ordered if len(ordered) == self.count else None
        time = float(ordered[-1] - ordered[0]) * tick if len(ordered) else 0.0
        if not silent and (fault or (len(ordered) and _ends_early(self.count, time, expected))):
            _warn_cut_off(path, self.count, time)

    def read(self, start: int, count: int, stride: int) -> list[Frame]:
        """Up to `count` frames from that one on, and at least one."""
        if frames := self._seek(start, count, stride):
            return frames
        taken, last = [], None
        with closing(read_frames(self.path, silent=True)) as decoded:
            for number, last in enumerate(islice(decoded, start + (count - 1) * stride + 1)):
                if number >= start and (number - start) % stride == 0:
                    taken.append(last)
        assert last is not None
        return taken or [last]  # Not every packet need give a frame.

    def _seek(self, start: int, count: int, stride: int) -> list[Frame]:
        """Nothing, unless it lands on the very frame: some containers can only seek roughly."""
        import av

        if self._stamps is None or start < _WORTH_SEEKING:
            return []
        first, target = int(self._stamps[0]), int(self._stamps[start])
        with suppress(av.FFmpegError, OSError), _opened(self.path) as container:
            stream = container.streams.video[0]
            container.seek(target, stream=stream)
            tick, shape = float(stream.time_base or 0), float(stream.sample_aspect_ratio or 1)
            decoded = container.decode(stream)
            key_frame = next(decoded, None)
            if key_frame and key_frame.key_frame and key_frame.pts is not None and key_frame.pts <= target:
                wanted = (each for each in chain([key_frame], decoded) if (each.pts or 0) >= target)
                frames = islice(wanted, 0, (count - 1) * stride + 1, stride)
                return [Frame.decoded(each, ((each.pts or 0) - first) * tick, shape) for each in frames]
        return []


@contextmanager
def _opened(path: Path) -> Iterator["InputContainer"]:
    import av

    # An absolute path cannot pass for a URL, and the list keeps a playlist from fetching one.
    with av.open(
        str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="replace"
    ) as container:
        if not container.streams.video or container.streams.video[0].disposition.value & _COVER_ART:
            raise InputError(f"{path} has no video stream.", "Pass a picture or a video.")
        yield container


def _unreadable(path: Path, fault: str | None) -> InputError:
    return InputError(f"{path} cannot be read: {fault or 'it has no frames'}.", "Check that it plays.")


def _ends_early(count: int, time: float, expected: float | None) -> bool:
    return expected is not None and count > 1 and time < expected - _CUT_OFF_SECONDS - time / (count - 1)


def _warn_cut_off(path: Path, count: int, time: float) -> None:
    warn(f"{path} breaks off after {count} frames, at {time:.2f} s.")


def _duration(container: "InputContainer") -> float | None:
    stream = container.streams.video[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # With sound beside it, the container's length need not be the picture's.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


def _decode(container: "InputContainer") -> Iterator[Frame]:
    stream = container.streams.video[0]
    rate = float(stream.guessed_rate or 25)
    pixel_shape = float(stream.sample_aspect_ratio or 1)
    start = None
    for index, frame in enumerate(container.decode(stream)):
        time = index / rate if frame.pts is None else frame.time  # Raw streams have no clock.
        start = time if start is None else start
        yield Frame.decoded(frame, time - start, pixel_shape)
