"""A stream's packets, read on past damage, and where among them FFmpeg saw signs of it.

The signs tell lost frames from a pause in the recording: both leave a gap in time.
"""

import re
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vitexport.errors import first_line
from vitexport.media.encoded import File, size_of
from vitexport.media.video import logs

if TYPE_CHECKING:
    from av import Packet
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
"""The most that the index at the end of a fragmented MP4 spends on a packet."""


class Demuxer:
    def __init__(
        self, path: File, container: "InputContainer", stream: "VideoStream", opening: list[logs.Log]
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
        self._all_packets = self._place = self._end = 0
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
        if "mp4" in self.format and not self.stream.frames:  # Its duration ends at the first broken fragment.
            unread = size_of(self._path) - self._end if self._path.is_file() else 0
            if unread > _INDEX_BYTES * (self._all_packets + 8):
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
                return
            except (av.FFmpegError, OSError) as error:
                self.fault, faults = first_line(error), faults + 1

    def has_hole(self, first: int, last: int) -> bool:
        """Whether reading came upon damage between the packets of these numbers."""
        return bisect_left(self._holes, first) < bisect_left(self._holes, last + 1)

    def _of_all_tracks(self) -> Iterator["Packet[Any]"]:
        packets = self.container.demux()
        while True:
            packet = None
            # At the end, PyAV trips over any track that only appeared on the way, as damage may make one.
            with logs.listening() as heard, suppress(IndexError):
                packet = next(packets, None)
            self._is_said_to_be_cut |= _says(heard, _CUT_OFF)
            self.is_damaged |= _says(heard, _SKIPPED)
            if _says(heard, _SUSPECT):
                insort(self._holes, self.count)
            if packet is None:
                return
            if packet.size:
                self._ends_in_a_part, self._place = packet.is_corrupt, packet.pos or self._place
                self._all_packets += 1
                self._end = max(self._end, self._place + packet.size)
                # A time code is one packet at the start, which lasts as long as the whole file.
                if (stamp := packet.pts or packet.dts) and packet.stream.type != "data":
                    self._reached = max(
                        self._reached, float((stamp + (packet.duration or 0)) * packet.time_base)
                    )
                yield packet


def _says(heard: list[logs.Log], words: re.Pattern[str]) -> bool:
    return any(words.search(text) for *_, text in heard)
