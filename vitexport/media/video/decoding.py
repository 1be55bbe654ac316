"""A stream's packets and frames, read on past damage, and how many frames that damage has cost.

FFmpeg's signs of damage tell lost frames from a pause in the recording: both leave a gap in time.
"""

import logging
import re
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from vitexport.errors import first_line
from vitexport.media.kinds import File, size_of

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream


_MOST_FAULTS_IN_A_ROW = 100
_CUT_OFF_SECONDS = 1.0
_CUT_OFF = re.compile("ended prematurely|partial file")
_SKIPPED = re.compile("EBML number|exceeds containing|Invalid track number|Packet mismatch")
"""What FFmpeg's readers of Matroska, MP4 and FLV log, where they raise no error."""
_SUSPECT = re.compile(f"{_SKIPPED.pattern}|ff asf|packet_")
"""With those of ASF. An unknown track causes them too, so they count only beside a gap in time."""
_READ_ON_OPENING = 150
"""About 5 s of packets."""
_NO_TIMESTAMPS = 0x80
"""FFmpeg's mark on a raw stream, whose duration it only estimates."""
_TS_PACKET_SIZES = (188, 192, 204)
_INDEX_BYTES = 32
"""The most that a fragmented MP4 spends on a packet, in its fragment's header or in the index at the end."""
_B_FRAME = 3
_MOST_B_FRAMES = 16
_MOST_DELAY = _MOST_B_FRAMES + 4
"""The packets that may be read between a frame's own and its coming out."""
_LEAST_STEP = 0.001
_STAMPED_BY_COUNTING = ("avi", "mxf")
"""In these, damage may leave no gap in time, but they then end sooner than they state."""

Log = tuple[int, str, str]
"""Its level, the name of what wrote it, and its text."""

_lock = Lock()
_listeners: list[tuple[int | None, bool]] = []
"""For each, PyAV's settings from before the first."""

logging.getLogger("libav").addHandler(logging.NullHandler())  # Or other threads' errors are printed.


class Demuxer:
    def __init__(
        self, path: File, container: "InputContainer", stream: "VideoStream", opening: list[Log]
    ) -> None:
        """`opening` is what FFmpeg logged as it opened the file. It reads a short one to its end then."""
        self.container, self.stream = container, stream
        self.format, self._path = container.format.name, path
        self.count = 0
        """Of this stream's packets so far."""
        self.is_damaged = _says(opening, _SKIPPED)
        self.fault: str | None = None
        """Why the file could not be read to its end."""
        self._holes = list(range(_READ_ON_OPENING)) if _says(opening, _SUSPECT) else []
        """The numbers of the packets that follow lost data."""
        self._is_said_to_be_cut, self._ends_in_a_part = _says(opening, _CUT_OFF), False
        self.has_lost_fragments, self._place = False, 0
        self._packets = array("q")
        """Of each of an MP4's: where it starts and ends, whether it is of this stream, and its stamp."""
        self._reached = 0.0
        """The latest second of any picture, sound or subtitle."""

    @property
    def duration(self) -> float | None:
        """As the file states it. Some state only that of their longest track."""
        container, stream = self.container, self.stream
        # FFmpeg shortens an AVI's duration to fit the file's size, but leaves its count of frames.
        ticks = stream.frames if self.format == "avi" else stream.duration
        if ticks and stream.time_base:
            return float(ticks * stream.time_base)
        return container.duration / 1e6 if container.duration else None

    @property
    def is_cut_off(self) -> bool:
        """Once it has been read to its end. Sound may outlast the picture, so every track counts."""
        if self.fault or self._is_said_to_be_cut or self._ends_in_a_part:
            return True
        if self.format == "mpegts":  # It states no length, but all its packets have the same.
            sizes = size_of(self._path), size_of(self._path) - self._place
            return self._path.is_file() and all(size % each for size in sizes for each in _TS_PACKET_SIZES)
        if self.format == "asf" and not self.duration:  # FFmpeg drops it if the file's size is not as stated.
            return self._path.is_file()
        if self._is_fragmented and self._path.is_file():  # Its duration ends at the first broken fragment.
            ends = self._packets[1::4]
            if size_of(self._path) - max(ends) > _INDEX_BYTES * (len(ends) + 8):
                return True
        if not (self.duration and self._reached) or self.container.format.flags & _NO_TIMESTAMPS:
            return False
        # A packet need not say how long it lasts.
        return self._reached + self._reached / max(self.count - 1, 1) < self.duration - _CUT_OFF_SECONDS

    def packets(self) -> Iterator["Packet[Any]"]:
        """Those with content. After a fault, FFmpeg looks for the next that is whole."""
        import av

        faults = 0
        while faults < _MOST_FAULTS_IN_A_ROW:
            try:
                for packet in self._of_all_tracks():
                    is_ours = packet.stream.index == self.stream.index
                    if faults or (is_ours and packet.is_corrupt):
                        insort(self._holes, self.count)
                    self.fault, faults = None, 0
                    if is_ours:
                        self.is_damaged |= packet.is_corrupt
                        self.count += 1
                        yield packet
                break
            except (av.FFmpegError, OSError) as error:
                self.fault, faults = first_line(error), faults + 1
        if self._is_fragmented and (lost := _after_lost_fragments(self._packets)):
            self._holes = sorted(self._holes + lost)
            self.is_damaged = self.has_lost_fragments = True

    @property
    def _is_fragmented(self) -> bool:
        """Its header then counts none of its frames, or only the first fragment's."""
        return "mp4" in self.format and self.count > self.stream.frames

    def has_hole(self, first: int, last: int) -> bool:
        """Whether reading came upon damage between the packets of these numbers."""
        return bisect_left(self._holes, first) < bisect_left(self._holes, last + 1)

    def _of_all_tracks(self) -> Iterator["Packet[Any]"]:
        packets = self.container.demux()
        while True:
            packet = None
            # At the end, PyAV trips over any track that only appeared on the way, as damage may make one.
            with listening() as heard, suppress(IndexError):
                packet = next(packets, None)
            self._is_said_to_be_cut |= _says(heard, _CUT_OFF)
            self.is_damaged |= _says(heard, _SKIPPED)
            if _says(heard, _SUSPECT):
                insort(self._holes, self.count)
            if packet is None:
                return
            if packet.size:
                self._ends_in_a_part, self._place = packet.is_corrupt, packet.pos or self._place
                if "mp4" in self.format:
                    is_ours = packet.stream.index == self.stream.index
                    self._packets.extend((self._place, self._place + packet.size, is_ours, packet.dts or 0))
                # A time code is one packet at the start, which lasts as long as the whole file.
                if (stamp := packet.pts or packet.dts) and packet.stream.type != "data":
                    end = float((stamp + (packet.duration or 0)) * packet.time_base)
                    self._reached = max(self._reached, end)
                yield packet


def _after_lost_fragments(packets: "array[int]") -> list[int]:
    """The numbers of the stream's packets that follow one. FFmpeg passes over it without a word.

    It leaves far more bytes unread than the other fragments' headers have, just where time jumps.
    """
    rows = np.reshape(packets, (-1, 4))
    starts, ends, is_ours, stamps = rows[rows[:, 0].argsort()].T
    unread, steps = starts - np.append(0, ends[:-1]), np.diff(stamps[is_ours == 1])
    firsts = np.flatnonzero(unread > 0)
    usual = 2 * np.percentile(unread[firsts], 50, method="lower")
    is_large = unread[firsts] > usual + _INDEX_BYTES * np.diff(firsts, append=len(rows))
    numbers = (np.cumsum(is_ours) - is_ours)[firsts[is_large]].tolist()
    return [each for each in numbers if 0 < each <= len(steps) and steps[each - 1] > 1.5 * np.median(steps)]


def _says(heard: list[Log], words: re.Pattern[str]) -> bool:
    return any(words.search(text) for *_, text in heard)


@contextmanager
def listening() -> Iterator[list[Log]]:
    """To FFmpeg's complaints on this thread. Some, such as a Matroska file's early end, it only logs.

    PyAV's log is the whole program's, and slows its decoders, so it is on only so long.
    """
    from av import logging as log

    with _lock:
        _listeners.append(_listeners[0] if _listeners else (log.get_level(), log.get_skip_repeated()))
        log.set_level(max(log.get_level() or 0, log.INFO))
        log.set_skip_repeated(False)  # The next file may have the same fault.
    try:
        with log.Capture() as heard:
            yield heard
    finally:
        with _lock:
            level, skips = _listeners.pop()
            if not _listeners:
                log.set_level(level)
                log.set_skip_repeated(skips)


class Decoder:
    """It gives the frames rising times."""

    def __init__(self, demuxer: Demuxer) -> None:
        self.demuxer, stream = demuxer, demuxer.stream
        self.tick, self.pixel_shape = float(stream.time_base or 0), float(stream.sample_aspect_ratio or 1)
        self._stated_end = (stream.frames or stream.duration or 0) * self.tick
        self._packets = self._refused = 0
        self._has_bad_frames = self._has_clock = self._is_interlaced = self._is_done = False
        self._last_stamp = 0.0
        self._times = array("d")
        self._packets_read = array("q")
        """By the time that each frame came out."""

    @property
    def is_damaged(self) -> bool:
        return self._has_bad_frames or self.demuxer.is_damaged

    def frames(self) -> Iterator[tuple["VideoFrame", float]]:
        """Each with its time on the stream's own clock."""
        step, shift = 1 / float(self.demuxer.stream.guessed_rate or 25), 0.0
        for frame in self._restamped():
            last = self._times[-1] if self._times else None
            if frame.pts is None:  # Raw streams have no clock.
                time = 0.0 if last is None else last + step
            else:
                self._has_clock, time = True, frame.pts * self.tick + shift
            if last is not None and time < last - step / 2:  # Recordings that were joined each begin again.
                shift, time = shift + last + step - time, last + step
            elif last is not None and time <= last:
                time = last + _LEAST_STEP
            self._times.append(time)
            self._packets_read.append(self.demuxer.count)
            yield frame, time
        self._is_done = True

    @property
    def lost(self) -> int:
        """The frames that damage has cost so far."""
        steps = np.diff(self._times) if len(self._times) > 1 else np.ones(1)
        step = float(np.median(steps))
        gaps = (np.rint(steps / step) - 1).clip(0)
        missing = int(gaps.sum())
        # Before the end, the decoder still holds some packets.
        undecoded = self._packets - len(self._times) if self._is_done and not self._is_interlaced else 0
        # Neither sign is enough alone: frame rates vary, and a packet may be a field or a hidden frame.
        lost = undecoded if self.is_damaged or not self._has_clock else min(missing, undecoded)
        holes = (int(gap) for at, gap in enumerate(gaps) if gap and self._is_hole(at))
        # A stamp that FFmpeg has guessed too late leaves a gap, which a later one closes.
        lost = max(lost, min(sum(holes), round(float(steps.sum()) / step) - len(steps)))
        if self.demuxer.format in _STAMPED_BY_COUNTING and self._is_done and len(self._times) > 1:
            lost += max(round((self._stated_end - self._last_stamp) / step) - 1, 0)
        return max(lost, self._refused)

    def _is_hole(self, after: int) -> bool:
        """A gap in time with no sign of damage near it is a pause."""
        first, last = max(self._packets_read[after] - _MOST_DELAY, 0), self._packets_read[after + 1]
        return self.demuxer.format == "mxf" or self.demuxer.has_hole(first, last)  # MXF has no pauses.

    def _restamped(self) -> Iterator["VideoFrame"]:
        """AVI stamps frames as they are stored, and B-frames are stored after the frame that follows them."""
        run: list[VideoFrame] = []
        for frame in self._decoded():
            run.append(frame)
            if frame.pict_type != _B_FRAME or len(run) > _MOST_B_FRAMES:
                yield from _with_sorted_stamps(run)
                run = []
        yield from _with_sorted_stamps(run)

    def _decoded(self) -> Iterator["VideoFrame"]:
        for packet in self.demuxer.packets():
            self._packets += not packet.is_discard
            stamp = packet.dts if self.demuxer.format == "avi" else packet.pts or packet.dts
            self._last_stamp = max(self._last_stamp, (stamp or 0) * self.tick)
            yield from self._decode(packet)
        yield from self._decode(None)

    def _decode(self, packet: "Packet[Any] | None") -> list["VideoFrame"]:
        import av

        try:
            frames = self.demuxer.stream.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self._refused += packet is not None
            self._has_bad_frames = True
            return []
        self._has_bad_frames |= any(frame.is_corrupt for frame in frames)
        self._is_interlaced |= any(frame.interlaced_frame for frame in frames)
        return frames


def _with_sorted_stamps(run: list["VideoFrame"]) -> list["VideoFrame"]:
    stamps = sorted(frame.pts for frame in run if frame.pts is not None)
    if len(stamps) == len(run):
        for frame, stamp in zip(run, stamps, strict=True):
            frame.pts = stamp
    return run
