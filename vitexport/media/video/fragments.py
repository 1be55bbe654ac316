"""Fragmented MP4. FFmpeg gives up at the first fragment that is not whole, so those are found beforehand."""

import io
import mmap
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitexport.media.encoded import Encoded, File

_HEADER = 8
_LEADING_FIELDS, _SAMPLE_FIELDS, _HAS_DURATIONS, _HAS_SIZES = 0x005, 0xF00, 0x100, 0x200


class Box(NamedTuple):
    kind: bytes
    start: int
    end: int


def whole_length(path: Path) -> int:
    """Up to the end of the last fragment that is whole. 0 if there is none."""
    with mapped(path) as content:
        ends = (box.end for box in _boxes(content, 0, len(content)) if box.kind in (b"mdat", b"mfra"))
        return max((end for end in ends if end <= len(content)), default=0)


def damaged_ranges(path: File) -> list[range]:
    """Each from a box that is damaged to the next intact fragment. Any other kind of file has none."""
    ranges: list[range] = []
    with mapped(path) as content:
        size = len(content)
        movie = next((box for box in _boxes(content, 0, size) if box.kind == b"moov"), None)
        if movie is None or content.find(b"mvex", movie.start, movie.end) < 0:
            return []
        at = movie.end
        while at + _HEADER <= size:
            box = next(_boxes(content, at, size), None)
            if box and box.end <= size and (box.kind != b"moof" or _is_intact(content, box)):
                at = box.end
                continue
            following = _next_fragment(content, at + _HEADER)
            if following < size or not (box and box.kind == b"mdat"):  # Frames before a cut can be read.
                ranges.append(range(at, following))
            at = following
    return ranges


class RepairedFile(io.RawIOBase):
    """The file with each damaged range as a `free` box, which keeps every offset as it is."""

    def __init__(self, path: File, ranges: list[range]) -> None:
        self._file = path.open("rb")
        self._headers = {
            each.start: struct.pack(">I4s", min(len(each), 2**32 - 1), b"free") for each in ranges
        }

    def read(self, size: Any = -1) -> bytes:
        start, content = self.tell(), bytearray(self._file.read(size))
        for at, header in self._headers.items():
            low, high = max(at, start), min(at + _HEADER, start + len(content))
            if low < high:
                content[low - start : high - start] = header[low - at : high - at]
        return bytes(content)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A damaged file's offsets may be anything.
            return -1

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def mapped(path: File) -> Iterator[bytes | mmap.mmap]:
    """Nothing for what cannot be mapped, such as an empty file or a pipe."""
    content: bytes | mmap.mmap = path.content if isinstance(path, Encoded) else b""
    with ExitStack() as cleanup:
        with suppress(OSError, ValueError):
            if isinstance(path, Path) and path.is_file():
                file = cleanup.enter_context(path.open("rb"))
                content = cleanup.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        yield content


def _boxes(content: bytes | mmap.mmap, at: int, end: int) -> Iterator[Box]:
    """Until a header makes no sense. The last may reach beyond `end`."""
    while at + _HEADER <= end:
        size, kind = struct.unpack_from(">I4s", content, at)
        if size == 1:
            size = int.from_bytes(content[at + _HEADER : at + 2 * _HEADER], "big")
        elif size == 0 and kind == b"mdat":
            size = end - at
        if size < _HEADER or not kind.strip().isalnum():
            return
        yield Box(kind, at, at + size)
        at += size


def _is_intact(content: bytes | mmap.mmap, fragment: Box) -> bool:
    """Whether its index is whole, and lists no more bytes than its data has."""
    parts = _parts(content, fragment)
    tracks = [_parts(content, each) for each in parts if each.kind == b"traf"]
    data = next(_boxes(content, fragment.end, len(content)), None)
    if not (parts and all(tracks) and data):
        return False
    listed = sum(_listed_bytes(content, each) for track in tracks for each in track if each.kind == b"trun")
    return data.kind != b"mdat" or listed <= data.end - data.start


def _parts(content: bytes | mmap.mmap, box: Box) -> list[Box]:
    """None unless they fill it exactly."""
    inner = list(_boxes(content, box.start + _HEADER, min(box.end, len(content))))
    return inner if inner and inner[-1].end == box.end <= len(content) else []


def _listed_bytes(content: bytes | mmap.mmap, run: Box) -> int:
    """A `trun` box's flags say which fields come before its samples, and which each of them has."""
    words = np.frombuffer(content[run.start : run.end - (run.end - run.start) % 4], ">u4")
    flags = int(words[2]) if len(words) > 2 else 0
    if not flags & _HAS_SIZES:
        return 0
    first = 4 + (flags & _LEADING_FIELDS).bit_count() + bool(flags & _HAS_DURATIONS)
    return int(words[first :: (flags & _SAMPLE_FIELDS).bit_count()].sum(dtype=np.int64))


def _next_fragment(content: bytes | mmap.mmap, at: int) -> int:
    while (at := content.find(b"moof", at + 4)) >= 0:
        box = next(_boxes(content, at - 4, len(content)), None)
        if box and _is_intact(content, box):
            return box.start
    return len(content)
