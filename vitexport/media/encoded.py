"""An image or video file that is in memory. It is read by the same code as one on disk."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from vitexport.errors import InputError

MAX_PIXELS = 150_000_000
MAX_VALUES = 500_000_000
"""In all of an image's bands."""
_SUFFIXES = {
    ".npy": (0, (b"\x93NUMPY",)),
    ".tif": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    ".heic": (4, (b"ftypheic", b"ftypheix")),
}
"""The formats that Pillow alone does not read, each with where its signature is."""
_SIGNATURE_BYTES = 12


@dataclass(frozen=True, eq=False)
class Encoded:
    """It has those of a path's methods that the readers call."""

    content: bytes = field(repr=False)
    source: str | None = None
    """Only ever shown: it may be a stranger's text."""
    max_pixels: int = MAX_PIXELS

    def __str__(self) -> str:
        return self.source or "The data"

    @property
    def suffix(self) -> str:
        return next(
            (name for name, (at, marks) in _SUFFIXES.items() if self.content.startswith(marks, at)), ""
        )

    def is_file(self) -> bool:
        return True

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BytesIO(self.content)


File = Path | Encoded


def file_of(given: Any) -> File | None:
    """For a path, a file's bytes or an open file."""
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if isinstance(given, bytes | bytearray | memoryview):
        return Encoded(bytes(given))
    if not callable(getattr(given, "read", None)):
        return given if isinstance(given, Encoded) else None
    if getattr(given, "closed", False):
        raise InputError(f"This {type(given).__name__} is closed.", "Pass it while it is open.")
    with suppress(AttributeError, OSError):  # From its start, as Pillow reads one. A pipe has none.
        given.seek(0)
    if isinstance(given, io.TextIOBase) or not isinstance(content := given.read(), bytes):
        raise InputError(
            f"This {type(given).__name__} does not give bytes.", "Open the file in binary mode, with 'rb'."
        )
    name = getattr(given, "name", None)
    return Encoded(content, os.fspath(name) if isinstance(name, str | os.PathLike) else None)


def true_suffix(file: File) -> str:
    """Of those few formats, whatever it is called. A pipe is not looked at, which would use it up."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return Encoded(stream.read(_SIGNATURE_BYTES)).suffix


def size_of(file: File) -> int:
    return len(file.content) if isinstance(file, Encoded) else file.stat().st_size


def max_pixels(file: File) -> int:
    return file.max_pixels if isinstance(file, Encoded) else MAX_PIXELS


def too_large(file: File) -> InputError:
    return InputError(f"{file} has more than {max_pixels(file):,} pixels.", "Scale it down first.")
