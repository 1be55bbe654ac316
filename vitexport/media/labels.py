"""Class names, from a file in any of the forms in which people keep them."""

import ast
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vitexport.errors import InputError
from vitexport.media.text import SEPARATORS, cells_of, lines_of, read_text

Row = tuple[str | None, str]
"""An index or id, if there is one, and a name."""

_KEY = re.compile(r"\d{1,9}|n\d{8}", re.ASCII)
_PAIR = re.compile(rf"({_KEY.pattern})(?:\s*[:=]\s*|[.)]?\s+)(.+)", re.ASCII)
_CONTAINERS = (
    "id2label",
    "labels",
    "names",
    "classes",
    "class_names",
    "categories",
    "label2id",
    "class_to_idx",
)
_NAME_COLUMNS = (
    "display name",
    "class name",
    "label name",
    "name",
    "label",
    "class",
    "category",
    "description",
)
# The row numbers that pandas adds come last, since they need not be the class indices.
_KEY_COLUMNS = (
    "class id",
    "label id",
    "class index",
    "class idx",
    "label",
    "class",
    "target",
    "id",
    "idx",
    "index",
    "number",
    "wnid",
    "synset",
    "",
)
_TITLES = frozenset({*_NAME_COLUMNS, *_CONTAINERS, "class names", "label names"})


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    ids: tuple[str, ...] | None = None
    """Other names that the classes go by, such as WordNet's."""


@dataclass(frozen=True)
class LabelFile:
    """Read early, and parsed once the class count is known, which tells a header from a class."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "LabelFile":
        return cls(path, read_text(path))

    def parse(self, classes: int) -> Labels:
        rows = _structured(self.text, self.path)
        if rows is None:
            rows = _tabular(lines_of(self.text), classes)
        require_count(len(rows), classes, str(self.path))
        return _ordered(rows, self.path)


def require_count(count: int, classes: int, where: str) -> None:
    if count != classes:
        raise InputError(
            f"{where} has {count:,} labels, and the model has {classes:,} classes.",
            "Give one for each class, in the order of the model's outputs.",
        )


def _structured(text: str, path: Path) -> list[Row] | None:
    """JSON, or the Python dict or list that often passes for it."""
    text = re.sub(r"^\w+\s*[=:]\s*(?=[\[{(])", "", text.strip())  # classes = [...]
    is_json = path.suffix.lower() == ".json"
    if is_json or text.startswith(("[", "{", "(")):
        for parse in (json.loads, ast.literal_eval):
            try:
                content = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError):
                continue
            if (rows := _rows_of(content)) is not None:
                return rows
        if is_json or text.startswith(("{", '["', "[\n", "[\r")):
            raise InputError(f"{path} is not a JSON list or map of labels.", 'Write it as ["cat", "dog"].')
    return None


def _rows_of(content: object) -> list[Row] | None:
    if isinstance(content, Mapping):
        if len(content) == 1 and isinstance(only := next(iter(content.values())), Mapping):
            return _rows_of(only)  # As pandas writes one column.
        for name in _CONTAINERS:
            if isinstance(content.get(name), Mapping | list):
                return _rows_of(content[name])
        if all(isinstance(value, int) for value in content.values()):
            return [(str(index), str(name)) for name, index in content.items()]
        entries = [(str(key), _entry(value)) for key, value in content.items()]
        # {"0": ["n01440764", "tench"]} has both an index and an id. The index decides the order.
        if all(key.isdecimal() and entry and entry[0] for key, entry in entries):
            rows = [entry for _, entry in sorted(entries, key=lambda pair: int(pair[0]))]
        else:
            rows = [entry and (key, entry[1]) for key, entry in entries]
    elif isinstance(content, list | tuple):
        rows = [_entry(value) for value in content]
    else:
        return None
    return None if None in rows else [row for row in rows if row]


def _entry(value: object) -> Row | None:
    match value:
        case str() | int():
            return None, str(value)
        case (str() | int() as key, str(name)):
            return str(key), name
        case {**fields}:
            columns = {plain_name(str(name)): str(field) for name, field in fields.items()}
            names = [columns[column] for column in _NAME_COLUMNS if column in columns]
            keys = [columns[column] for column in _KEY_COLUMNS if _KEY.fullmatch(columns.get(column, ""))]
            return (keys[0] if keys else None, names[0]) if names else None
    return None


def _tabular(lines: list[str], classes: int) -> list[Row]:
    if len(lines) > classes:
        lines = [line for line in lines if not re.match(r"#(\s|$|TYPE )", line)]
    if len(lines) == 1 and classes > 1:
        return [(None, name) for name in max((cells_of(lines[0], each) for each in SEPARATORS), key=len)]
    one_too_many = len(lines) == classes + 1
    # "0" is what pandas calls a column that has no name.
    titles = [
        plain_name(_whole(line)).rstrip(":") in _TITLES | ({"0"} if one_too_many else set()) for line in lines
    ]
    if titles[:1] == [True] and (one_too_many or not any(titles[1:])):
        lines = lines[1:]
    elif one_too_many and (rows := _under_header(lines[0], lines[1:])):
        return rows
    if all(re.match(r"[-*] \S", line) for line in lines):
        lines = [line[2:] for line in lines]
    return _keyed(lines) or [(None, _whole(line)) for line in lines]


def _under_header(header: str, lines: list[str]) -> list[Row] | None:
    for separator in SEPARATORS:
        columns = [plain_name(cell) for cell in cells_of(header, separator)]
        table = [cells_of(line, separator) for line in lines]
        if len(columns) < 2 or any(len(row) != len(columns) for row in table):
            continue
        keyed = {name for at, name in enumerate(columns) if all(_KEY.fullmatch(row[at]) for row in table)}
        names = [columns.index(name) for name in _NAME_COLUMNS if name in columns and name not in keyed]
        keys = [columns.index(name) for name in _KEY_COLUMNS if name in keyed]
        if names and (keys or len(columns) > 2 or not keyed):
            return [(row[keys[0]] if keys else None, row[names[0]]) for row in table]
    return None if _keyed([header, *lines]) else _keyed(lines)


def _keyed(lines: Sequence[str]) -> list[Row] | None:
    """Rows of an index or id and a name, in either order. Commas after the first belong to the name."""
    for separator in SEPARATORS:
        table = [cells_of(line, separator) for line in lines]
        if not all(len(row) > 1 for row in table):
            continue
        joint = ", " if separator == "," else f"{separator} "
        if all(_KEY.fullmatch(row[0]) for row in table):
            start = 2 if all(len(row) > 2 and _KEY.fullmatch(row[1]) for row in table) else 1
            return [(row[0], joint.join(row[start:])) for row in table]
        if all(_KEY.fullmatch(row[-1]) for row in table):
            return [(row[-1], joint.join(row[:-1])) for row in table]

    pairs = [(found[1], _whole(found[2])) for line in lines if (found := _PAIR.fullmatch(line))]
    if len(pairs) != len(lines):
        pairs = [
            (found[2], _whole(found[1]))
            for line in lines
            if (found := re.fullmatch(r"(.+?):?\s+(\d+)", line))
        ]
    # "1 euro" and "2 euro" are names, not numbered rows.
    are_names = len({name for _, name in pairs}) * 2 <= len(pairs)
    keys = [key for key, _ in pairs]
    counts = "0" in keys or _first_index(keys) is not None or all(len(key) > 7 for key in keys)
    return list(pairs) if len(pairs) == len(lines) and counts and not are_names else None


def _whole(line: str) -> str:
    """Without the quotes and empty cells that a spreadsheet adds."""
    line = line.rstrip(f"{SEPARATORS} ")
    quoted = re.fullmatch(r""""((?:[^"]|"")*)"|'([^']*)'""", line)
    return (quoted[1] or quoted[2] or "").replace('""', '"') if quoted else line


def _first_index(keys: Sequence[str | None]) -> int | None:
    """0 or 1, if the keys count up from that in some order."""
    numbers = sorted(int(key) for key in keys if key and key.isdecimal())
    return next((first for first in (0, 1) if numbers == list(range(first, first + len(keys)))), None)


def _ordered(rows: list[Row], path: Path) -> Labels:
    keys = [key for key, _ in rows]
    if _first_index(keys) is not None:
        return Labels(tuple(name for _, name in sorted(rows, key=lambda row: int(row[0] or 0))))
    names, ids = tuple(name for _, name in rows), tuple(key for key in keys if key)
    if len(set(ids)) < len(ids):
        twice = next(key for index, key in enumerate(ids) if key in ids[:index])
        raise InputError(f"{path} gives {twice} to two classes.", "Give each class an index of its own.")
    return Labels(names, ids if len(ids) == len(names) else None)


def plain_name(name: str) -> str:
    """As names are compared: `Golden_Retriever` is `golden retriever`, however its accents are stored."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())
