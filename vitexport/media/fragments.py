"""Fragmented MP4. FFmpeg gives up at the first fragment that is not whole, so those are found beforehand."""

import io
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_HEADER = 8


class Box(NamedTuple):
    kind: bytes
    start: int
    end: int


def whole_length(path: Path) -> int:
    """Up to the end of the last fragment that is whole. 0 if there is none."""
    with _mapped(path) as content:
        ends = (box.end for box in _boxes(content, 0, len(content)) if box.kind in (b"mdat", b"mfra"))
        return max((end for end in ends if end <= len(content)), default=0)


def broken_stretches(path: Path) -> list[range]:
    """Each from a box that is damaged to the next sound fragment. Any other kind of file has none."""
    stretches: list[range] = []
    with _mapped(path) as content:
        size = len(content)
        movie = next((box for box in _boxes(content, 0, size) if box.kind == b"moov"), None)
        if movie is None or content.find(b"mvex", movie.start, movie.end) < 0:
            return []
        at = movie.end
        while at + _HEADER <= size:
            box = next(_boxes(content, at, size), None)
            if box and box.end <= size and (box.kind != b"moof" or _is_sound(content, box)):
                at = box.end
                continue
            following = _next_fragment(content, at + _HEADER)
            if following < size or not (box and box.kind == b"mdat"):  # Frames before a cut can be read.
                stretches.append(range(at, following))
            at = following
    return stretches


class Mended(io.FileIO):
    """The file with each stretch as a `free` box, which keeps every offset as it is."""

    def __init__(self, path: Path, stretches: list[range]) -> None:
        super().__init__(str(path))
        self._headers = {
            each.start: struct.pack(">I4s", min(len(each), 2**32 - 1), b"free") for each in stretches
        }

    def read(self, size: Any = -1) -> bytes:
        start, content = self.tell(), bytearray(super().read(size))
        for at, header in self._headers.items():
            low, high = max(at, start), min(at + _HEADER, start + len(content))
            if low < high:
                content[low - start : high - start] = header[low - at : high - at]
        return bytes(content)


@contextmanager
def _mapped(path: Path) -> Iterator[bytes | mmap.mmap]:
    """Nothing for what cannot be mapped, such as an empty file or a pipe."""
    content = None
    try:
        if path.is_file():
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        pass
    if content is None:
        yield b""
    else:
        with content:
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


def _is_sound(content: bytes | mmap.mmap, box: Box) -> bool:
    """Whether the boxes inside fill it exactly."""
    inner = list(_boxes(content, box.start + _HEADER, min(box.end, len(content))))
    is_filled = bool(inner) and inner[-1].end == box.end <= len(content)
    return is_filled and all(_is_sound(content, each) for each in inner if each.kind == b"traf")


def _next_fragment(content: bytes | mmap.mmap, at: int) -> int:
    while (at := content.find(b"moof", at + 4)) >= 0:
        box = next(_boxes(content, at - 4, len(content)), None)
        if box and _is_sound(content, box):
            return box.start
    return len(content)
