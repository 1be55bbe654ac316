"""A mark inside each file that `predict` writes. It replaces only such files, and takes none for an input.

The mark is in the content, since names prove nothing and not every file system has extended attributes.
"""

import io
import zipfile
from pathlib import Path

from PIL.PngImagePlugin import putchunk

from vitexport.errors import InputError, opt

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
