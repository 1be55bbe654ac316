"""List files: an image's or a video's path on each row, with or without its class."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from vitexport.data.text import SEPARATORS, cells_of, column_name, lines_of, read_text
from vitexport.errors import InputError
from vitexport.media.kinds import kind_by_name, kind_of

_CLASS_COLUMNS = (
    *("label", "class", "class name", "category", "target"),
    *("class id", "label id", "category id", "wnid", "synset"),
)
_NOT_CLASSES = ("", "id", "index", "fold", "split", "set", "subset", "width", "height")
_QUOTES = "^[\"']|[\"']$"
_LONGEST_ROW = 4096


@dataclass(frozen=True)
class Listed:
    path: Path
    class_name: str | None


def read_list(file: Path) -> list[Listed]:
    """Paths are relative to the list's folder, or else to the current one."""
    if file.suffix.lower() == ".json" or kind_of(file) in ("image", "video", "array"):
        raise InputError(f"{file} is not a list of images.", "Name a folder, or a text or CSV file of paths.")
    lines = lines_of(read_text(file))
    while len(lines) > 1 and lines[0].startswith("#") and _parse(lines[1], "", file) is None:
        del lines[0]  # A comment above the header, such as PowerShell's.
    header = lines.pop(0) if lines and _parse(lines[0], "", file) is None else ""
    listed = []
    for line in lines:
        if (found := _parse(line, header, file)) is not None:
            listed.append(found)
        elif not line.startswith("#"):
            raise InputError(
                f"This row of {file} names no image: {line[:80]}",
                "Write each row as a path with its suffix, and any class after it: dogs/1.jpg,207",
            )
    if not listed:
        raise InputError(f"{file} lists no images.", "Write an image's path on each row.")
    return listed


def _parse(line: str, header: str, file: Path) -> Listed | None:
    if len(line) > _LONGEST_ROW:
        return None
    whole = line.rstrip(f"{SEPARATORS} ").strip('"')
    if _is_image(whole, file) and os.path.exists(path := _locate(whole, file)):  # noqa: PTH110 (it never raises)
        return Listed(path, None)
    if line.startswith("#"):
        return None

    readings = [found for separator in SEPARATORS if (found := _by_cells(line, header, separator, file))]
    readings += _by_spaces(line, file)
    if _is_image(whole, file):
        readings.append(Listed(_locate(whole, file), None))
    # A name may hold spaces, commas and semicolons, so the reading whose file exists is the right one.
    existing = (reading for reading in readings if os.path.exists(reading.path))  # noqa: PTH110
    return next(existing, readings[0] if readings else None)


def _by_cells(line: str, header: str, separator: str, file: Path) -> Listed | None:
    cells = cells_of(line, separator)
    at = next((index for index, cell in enumerate(cells) if _is_image(cell, file)), None)
    if at is None or len(cells) == 1:
        return None
    has_header = header and not header.startswith("#")
    columns = [column_name(cell) for cell in cells_of(header, separator)] if has_header else []
    named = [columns.index(name) for name in _CLASS_COLUMNS if name in columns]
    others = [name for index, name in enumerate(columns) if index != at and name not in _NOT_CLASSES]
    if columns[1:] and not named and not others:
        return Listed(_locate(cells[at], file), None)
    if len(others) > 1 and not named:
        raise InputError(
            f"The header of {file} does not say which column is the class.", "Name that column 'label'."
        )
    named = named or [columns.index(name) for name in others if columns[1:]]
    class_at = named[0] if named else at + 1 if at + 1 < len(cells) else at - 1
    return Listed(_locate(cells[at], file), cells[class_at] or None if class_at < len(cells) else None)


def _by_spaces(line: str, file: Path) -> list[Listed]:
    """The path and then the class, parted at any space; or a class of one word and then the path."""
    splits = [(line[: gap.start()], line[gap.end() :]) for gap in re.finditer(r"\s+", line)]
    pairs = [*reversed(splits), *(split[::-1] for split in splits[:1])]
    unquoted = ((re.sub(_QUOTES, "", path), re.sub(_QUOTES, "", name)) for path, name in pairs)
    return [Listed(_locate(path, file), name) for path, name in unquoted if name and _is_image(path, file)]


def _is_image(text: str, file: Path) -> bool:
    """By its name, so that a missing file is reported, or else by what is in it."""
    return bool(kind_by_name(text) or (text and kind_of(_locate(text, file))))


def _locate(name: str, file: Path) -> Path:
    spellings = dict.fromkeys((name, name.replace("\\", "/")))
    places = [base / os.path.expanduser(each) for base in (file.parent, Path()) for each in spellings]  # noqa: PTH111
    return next(filter(os.path.exists, places), places[0])
