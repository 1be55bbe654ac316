"""List files: the path of an image or a video in each row, and perhaps its class."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from vitexport.data.text import DELIMITERS, column_name, lines_of, read_text, rows_of
from vitexport.errors import InputError
from vitexport.media.kinds import kind_by_name, kind_of

_CLASS_COLUMNS = (
    *("label", "class", "class name", "category", "target"),
    *("class id", "label id", "category id", "wnid", "synset"),
)
_NOT_CLASSES = ("", "id", "index", "fold", "split", "set", "subset", "width", "height")
_PATH_AND_CLASS = re.compile(r'"?(.+?\.\w{2,5})"?\s+(?!.*\.[a-zA-Z]\w{1,4}"?$)"?(.+?)"?')
"""Parted by spaces, which either may hold. What ends in a suffix is all path."""
_FIX = "Under at most one header, write each row as a path with its suffix, and any class: dogs/1.jpg,207"


class Listed(NamedTuple):
    path: Path
    class_name: str | None


def read_list(file: Path) -> list[Listed]:
    """Paths are relative to the list's folder, or else to the current one."""
    if kind_of(file) in ("image", "video", "array"):
        raise InputError(f"{file} is not a list of images.", "Name a folder, or a text or CSV file of paths.")
    rows = _rows(lines_of(read_text(file)), file)
    header = rows.pop(0) if rows and _path_column(rows[0], file) is None else []
    if not rows:
        raise InputError(f"{file} lists no images.", _FIX)
    at = _path_column(rows[0], file) or 0
    class_at = _class_column(header, at, file) if header[1:] else at - 1 if at else 1
    listed = []
    for row in rows:
        if _path_column(row[at : at + 1], file) is None:
            raise InputError(f"This row of {file} names no image: {','.join(row):.80}.", _FIX)
        name = row[class_at] if class_at is not None and class_at < len(row) else None
        listed.append(Listed(_locate(row[at], file), name or None))
    return listed


def _rows(lines: list[str], file: Path) -> list[list[str]]:
    """A path may hold commas too, so a row of a table has a path in one cell, and is no path itself."""
    start = lines[:2]
    if start and not os.path.exists(_locate(start[-1], file)):  # noqa: PTH110 (it never raises)
        for delimiter in DELIMITERS:
            has_path = _path_column(rows_of(start, delimiter)[-1], file) is not None
            if has_path and all(delimiter in line for line in start):
                return rows_of(lines, delimiter)
    return [_parted_by_spaces(line, file) for line in lines]


def _parted_by_spaces(line: str, file: Path) -> list[str]:
    """Where the path has no suffix, it ends where it names a file."""
    if pair := _PATH_AND_CLASS.fullmatch(line):
        return list(pair.groups())
    gaps = re.finditer(r"\s+", line)
    rows = [[line.strip('"')], *([line[: gap.start()], line[gap.end() :]] for gap in gaps)]
    return next((row for row in rows if _path_column(row[:1], file) == 0), rows[0])


def _path_column(row: list[str], file: Path) -> int | None:
    """By its name, so that a missing file is reported, or else by what is in the file."""
    are_paths = (kind_by_name(cell) or (cell and kind_of(_locate(cell, file))) for cell in row)
    return next((at for at, is_path in enumerate(are_paths) if is_path), None)


def _class_column(header: list[str], path_at: int, file: Path) -> int | None:
    titles = list(map(column_name, header))
    named = [titles.index(title) for title in _CLASS_COLUMNS if title in titles]
    others = [at for at, title in enumerate(titles) if at != path_at and title not in _NOT_CLASSES]
    if len(others) > 1 and not named:
        raise InputError(
            f"The header of {file} does not say which column is the class.", "Name that column 'label'."
        )
    return next(iter(named or others), None)


def _locate(name: str, file: Path) -> Path:
    spellings = dict.fromkeys((name, name.replace("\\", "/")))
    places = [base / os.path.expanduser(each) for base in (file.parent, Path()) for each in spellings]  # noqa: PTH111
    return next(filter(os.path.exists, places), places[0])
