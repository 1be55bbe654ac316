"""The files that `predict` writes. However a run ends, neither its own nor an earlier file is lost.

Each has a mark, so that only such files are replaced, and none is taken for an input. The mark is in the
content, since names prove nothing and not every file system has extended attributes.
"""

import io
import zipfile
from contextlib import suppress
from io import FileIO
from pathlib import Path

from PIL.PngImagePlugin import putchunk

from vitexport.bundle.atomic import claim
from vitexport.errors import InputError, opt, unwritable, warn

MARK = "Written by vitexport"
_TABLE = "\N{BYTE ORDER MARK}source,time,end,".encode()
_NUMPYS_ARRAY, _ARRAY = (b"\x93NUMPY\1\0" + (size - 10).to_bytes(2, "little") for size in (128, 256))
"""A .npy header has no room for a comment, so its mark is its length: 256 bytes, where numpy takes 128."""
_PNG_HEADER = 33
_END_BYTES = 4096


def is_own(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_END_BYTES)
            file.seek(max(file.seek(0, io.SEEK_END) - _END_BYTES, 0))
            return start.startswith((_TABLE, _ARRAY)) or MARK.encode() in start + file.read()
    except OSError:
        return False


def is_free(path: Path) -> bool:
    """Whether writing there loses nothing but earlier results. An empty file only holds the name."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or is_own(path)))


def in_the_way(path: Path, outcome: str = "") -> InputError:
    return InputError(
        f"{path} exists, and is not marked as written by vitexport, so it is left as it was.{outcome}",
        f"Choose another name, or replace it with {opt.overwrite(True)}.",
    )


def marked(content: bytes) -> bytes:
    """For the formats whose writers take no comment from us. Any other is returned as it is."""
    if content.startswith(_NUMPYS_ARRAY):
        header, _, values = content[len(_ARRAY) :].partition(b"\n")
        return (_ARRAY + header).ljust(255) + b"\n" + values
    file = io.BytesIO(content)
    if content.startswith(b"\x89PNG"):
        file.seek(_PNG_HEADER)
        putchunk(file, b"tEXt", b"Software\0" + MARK.encode())
        file.write(content[_PNG_HEADER:])
    elif content.startswith(b"PK"):
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = MARK.encode()
    elif content.startswith(b"BM"):  # It has no metadata, and states its own length.
        return content + MARK.encode()
    return file.getvalue()


class OutputFile:
    """It has a visible name from the start, since nothing can be renamed after a kill.

    That is the target's, or if it is taken NAME-2, and then only a whole run replaces the earlier file.
    """

    def __init__(self, target: Path, option: str, overwrite: bool, *, takes_empty: bool = False) -> None:
        """`option` is the one that names it. An empty file may be another run's, which has just begun."""
        self._target, self._overwrite = target, overwrite
        self.has_results = self.is_whole = False
        """For its writer to set. They decide what becomes of it as the block ends."""
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_held = takes_empty and target.is_file() and not target.stat().st_size
            self.path = target if is_held else claim(target)
        except OSError as error:
            raise unwritable(target, error, option) from error

    def __enter__(self) -> "OutputFile":
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_results:
            self.path.unlink(missing_ok=True)
        elif self.path == self._target:
            return
        elif not self.is_whole:
            outcome = f"{self._target} is left as it was. Its results are in {self.path}."
            warn(f"This run was not whole, so {outcome}")
        elif self._overwrite or is_free(self._target):
            self.path.replace(self._target)
        else:
            raise in_the_way(self._target, f" This run's results are in {self.path}.")


def append(file: FileIO, record: bytes) -> None:
    """All of it or none, also on a full disk. Nothing waits in a buffer, where a kill would lose it."""
    start, rest = file.seek(0, 2), memoryview(record)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        with suppress(OSError):
            file.truncate(start)
        raise
