"""A stream's packets, read on past damage, and where among them there are signs of it.

FFmpeg passes over some damage silently, so the container's own bytes are checked too. That tells lost frames
from a pause in the recording: both leave a gap in time.
"""

import mmap
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vitexport.errors import first_line
from vitexport.media.encoded import File, size_of
from vitexport.media.video import logs
from vitexport.media.video.fragments import damaged_ranges, mapped

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

_MOST_FAULTS_IN_A_ROW = 100
_CUT_OFF_SECONDS = 1.0
_CUT_OFF = re.compile("ended prematurely|partial file")
"""What FFmpeg's readers of Matroska and MP4 log."""
_NO_TIMESTAMPS = 0x80
"""FFmpeg's mark on a raw stream, whose duration it only estimates."""
_BLOCK_HEADER = 4
_MOST_BYTES_WITHIN_A_CLUSTER = 12
_MOST_BYTES_BETWEEN_BLOCKS = 128
_TS_LAYOUTS = ((188, 0), (192, 0), (192, 4), (204, 0))
"""The length of a transport packet, and where its sync byte is."""
_FLV_TAG = re.compile(rb"(?=[\x08\x09\x12].{7}\0\0\0)", re.DOTALL)
_FLV_HEADER = 11
_FLV_VIDEO = 9
_CLUSTER = b"\x1f\x43\xb6\x75"
_A_BLOCK = b"\xa0\xa3"
_AFTER_A_BLOCK = b"\x9b\xfb\xfa\x75\xec\x1c"
"""How the elements begin that may follow a Matroska block's frame: its duration, references and so on."""


class Demuxer:
    def __init__(
        self, path: File, container: "InputContainer", stream: "VideoStream", opening: list[logs.Log]
    ) -> None:
        """`opening` is what FFmpeg logged as it opened the file. It reads a short one to its end then."""
        self.container, self.stream = container, stream
        self.format, self._path = container.format.name, path
        self._ranges = damaged_ranges(self._path) if "mp4" in self.format else []
        self._places, self._sizes = array("q"), array("q")
        self._holes: list[int] = []
        """The numbers of the packets that follow lost data."""
        self._place, self._end, self._is_laced = -1, 0, False
        self.is_damaged = bool(self._ranges)
        self.fault: str | None = None
        """Why the file could not be read to its end."""
        self._is_said_to_be_cut, self._ends_in_a_part = _say_cut_off(opening), False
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
            return self._path.is_file() and all(size % each for size in sizes for each, _ in _TS_LAYOUTS)
        if self.format == "asf" and not self.duration:  # FFmpeg drops it if the file's size is not as stated.
            return self._path.is_file()
        if not (self.duration and self._reached) or self.container.format.flags & _NO_TIMESTAMPS:
            return False
        # A packet need not say how long it lasts.
        return self._reached + self._reached / max(self.count - 1, 1) < self.duration - _CUT_OFF_SECONDS

    @property
    def count(self) -> int:
        return len(self._places)

    def packets(self) -> Iterator["Packet[Any]"]:
        """Those with content. After a fault, FFmpeg looks for the next that is whole."""
        import av

        faults = 0
        while faults < _MOST_FAULTS_IN_A_ROW:
            try:
                for packet in self._of_all_tracks():
                    is_ours = packet.stream.index == self.stream.index
                    if self._is_after_hole(packet) or faults or (is_ours and packet.is_corrupt):
                        self._holes.append(self.count)
                    self.fault, faults = None, 0
                    if is_ours:
                        self.is_damaged |= packet.is_corrupt
                        self._places.append(-1 if packet.pos is None else packet.pos)
                        self._sizes.append(packet.size)
                        yield packet
                    elif self._sizes:  # Sound between two frames is accounted for too.
                        self._sizes[-1] += packet.size
                if self._ranges and self._ranges[-1].stop == size_of(self._path):
                    self.fault = "its last fragment is not whole"
                if not self._resynchronise():
                    return
            except (av.FFmpegError, OSError) as error:
                self.fault, faults = first_line(error), faults + 1

    def has_hole(self, first: int, last: int) -> bool:
        """Whether reading came upon damage between the packets of these numbers."""
        return bisect_left(self._holes, first) < bisect_left(self._holes, last + 1)

    def has_hidden_hole(self, first: int, last: int, frames: int) -> bool:
        """Whether the bytes between them show that FFmpeg has passed over so many frames."""
        places = [place for place in self._places[first : last + 1] if place >= 0]
        if self.format == "mxf":  # Its rate is constant, so it has no pauses.
            return True
        if self.format in ("mpegts", "flv") and places:
            is_broken = _is_broken_flv if self.format == "flv" else _is_broken_ts
            return is_broken(_bytes_between(self._path, places[0], places[-1]))
        if self.format in ("mpeg", "asf"):
            # Only some of their packets have a place. Lost frames leave bytes that no packet accounts for.
            # That is the only sign, so a pause of a few frames may be taken for damage.
            known = np.flatnonzero(np.asarray(self._places) >= 0)
            low, high = known[np.searchsorted(known, [first, last]).clip(0, len(known) - 1)]
            spare = self._places[high] - self._places[low] - sum(self._sizes[low:high])
            return bool(spare >= frames * np.percentile(self._sizes, 25))
        return False

    def _of_all_tracks(self) -> Iterator["Packet[Any]"]:
        packets = self.container.demux()
        while True:
            with logs.listening() as heard:
                packet = next(packets, None)
            self._is_said_to_be_cut |= _say_cut_off(heard)
            if packet is None:
                return
            if packet.size:
                self._ends_in_a_part = packet.is_corrupt
                # A time code is one packet at the start, which lasts as long as the whole file.
                if (stamp := packet.pts or packet.dts) and packet.stream.type != "data":
                    self._reached = max(
                        self._reached, float((stamp + (packet.duration or 0)) * packet.time_base)
                    )
                yield packet

    def _is_after_hole(self, packet: "Packet[Any]") -> bool:
        """Also moves on to that packet."""
        if packet.pos is None:
            return False
        if packet.pos == self._place:  # Matroska laces several audio frames into a block.
            self._end, self._is_laced = self._end + packet.size, True
            return False
        place, end, was_laced = self._place, self._end, self._is_laced
        self._place, self._end, self._is_laced = packet.pos, packet.pos + packet.size, False
        if place < 0 or not self.format.startswith("matroska"):
            return any(place < each.start < packet.pos for each in self._ranges)
        if packet.pos - end > _MOST_BYTES_BETWEEN_BLOCKS:
            return True
        return (
            packet.pos - end > _MOST_BYTES_WITHIN_A_CLUSTER
            and not was_laced
            and _skips_blocks(_bytes_between(self._path, end + _BLOCK_HEADER, packet.pos))
        )

    def _resynchronise(self) -> bool:
        """An FLV tag whose size is damaged sends FFmpeg to the end of the file."""
        if self.format != "flv" or self._place < 0:
            return False
        # Only after a break: an intact file may end in tags that give no packet.
        while (tag := _next_flv_tag(self._path, self._place + 1)) is not None:
            is_after_break = _is_broken_flv(_bytes_between(self._path, self._place, tag))
            self._place = tag
            if is_after_break:
                self.container.seek(tag, unsupported_byte_offset=True)
                self._holes.append(self.count)
                self.is_damaged = True
                return True
        return False


def _say_cut_off(heard: list[logs.Log]) -> bool:
    return any(_CUT_OFF.search(text) for *_, text in heard)


def _bytes_between(path: File, start: int, end: int) -> bytes:
    if not path.is_file():  # A pipe cannot be read twice.
        return b""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(max(end - start, 0))


def _is_broken_ts(content: bytes) -> bool:
    """From a video packet on: a sync byte is missing, or that stream's continuity counter skips."""
    for length, sync in _TS_LAYOUTS:
        rows = np.frombuffer(content, np.uint8, len(content) // length * length).reshape(-1, length)
        heads = rows[:, sync : sync + 4].astype(int)
        if (heads[:, 0] == 0x47).all():
            streams = (heads[:, 1] & 0x1F) << 8 | heads[:, 2]
            counters = heads[(streams == streams[:1]) & (heads[:, 3] & 0x10 > 0), 3]
            return bool((np.diff(counters) % 16 > 1).any())
    return True


def _is_broken_flv(content: bytes) -> bool:
    """From one tag up to another: they do not follow each other, or a frame is of no type."""
    at: int | None = 0
    while at is not None and at < len(content):
        if content[at] == _FLV_VIDEO and content[at + _FLV_HEADER : at + _FLV_HEADER + 1] == b"\0":
            return True
        at = _flv_tag_end(content, at)
    return at is None


def _next_flv_tag(path: File, start: int) -> int | None:
    """The first whole one at or after `start`."""
    with mapped(path) as content:
        while found := _FLV_TAG.search(content, start):
            if _flv_tag_end(content, found.start()):
                return found.start()
            start = found.start() + 1
    return None


def _skips_blocks(between: bytes) -> bool:
    """For the bytes between two of Matroska's frames. After damage, FFmpeg goes on at the next cluster."""
    before, *clusters = between.split(_CLUSTER)
    expected = _AFTER_A_BLOCK if clusters else _AFTER_A_BLOCK + _A_BLOCK
    return len(clusters) > 1 or bool(before and before[0] not in expected)


def _flv_tag_end(content: bytes | mmap.mmap, at: int) -> int | None:
    """A tag states its size both before and after its data."""
    size = _FLV_HEADER + int.from_bytes(content[at + 1 : at + 4], "big")
    return at + size + 4 if content[at + size : at + size + 4] == size.to_bytes(4, "big") else None
