"""Class names from text, CSV, JSON or YAML. Each form becomes a table, and one rule reads all tables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from vitexport.data.text import DELIMITERS, column_name, document_of, lines_of, read_text, rows_of
from vitexport.errors import InputError, warn

_INDEX, _WORDNET_ID = r"[0-9]{1,9}(?:\.0+)?", r"n[0-9]{8}"
"""pandas writes the integers of a column that once had a gap as 2.0."""
_INDEX_TITLE = r"(.+ |class|label)?(id|idx|index|no|nr|num|number)|label|class|category|target"
_NAME_TITLES = (
    "(display|class|label|category) ?(name|label)s?",
    "names?",
    "labels?|class(es)?|category",
    ".+ name",
)
"""The surest first."""
_ONE_COLUMN_HEADER = "|".join([*_NAME_TITLES[:-1], f"({_INDEX_TITLE}) (name|label|class)"])
_CONTAINERS = (
    *("id2label", "names", "labels", "classes", "class_names", "categories"),
    *("label2id", "class_to_idx"),
)
_STRUCTURED = r"""\A\s*(\{|\[\s*["'{\[]|- \w|\w+ ?= ?[\[{(])|^names:"""
"""JSON, YAML or Python, whatever the file is called."""
_NUMBERED = (
    rf"[\[(]?(?P<key>[0-9]+|{_WORDNET_ID})(?:[.)\]]? +(?:[-:=>]+ +)?|[:=] *)(?!to \d)(?P<name>.+)",
    r"(?!\d+ )(?P<name>.+?)(?: +(?:[-:=>]+ +)?|[:=] *)(?P<key>[0-9]+)",
)
_CVAT_ROW = r"(.+?):(?:\d+,\d+,\d+)?:[^:]*:[^:]*"
"""In its labelmap.txt: a name, a colour, parts and actions."""
_FIX = "Give it a name on each line, or two columns under the header id,name."


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    ids: tuple[str, ...] | None = None
    """Other names that the classes go by, such as WordNet's."""


class _Column(NamedTuple):
    title: str
    cells: Sequence[str]

    def holds(self, pattern: str) -> bool:
        return all(re.fullmatch(pattern, cell) for cell in self.cells)

    def is_titled(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, column_name(self.title)))

    @property
    def numbers(self) -> list[int]:
        return [int(float(cell)) for cell in self.cells]

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.cells)), key=self.numbers.__getitem__)

    def counts_from(self, *firsts: int) -> bool:
        """In any order."""
        ranges = [list(range(first, first + len(self.cells))) for first in firsts]
        return self.holds(_INDEX) and sorted(self.numbers) in ranges


class _Unclear(Exception):
    """What follows the file's name in the message."""


@dataclass(frozen=True)
class LabelFile:
    """Read early, and parsed once the model's class count is known."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "LabelFile":
        return cls(path, read_text(path).replace("\N{NO-BREAK SPACE}", " "))

    def parse(self, classes: int) -> Labels:
        lines = lines_of(self.text)
        is_structured = self.path.suffix.lower() in (".json", ".yaml", ".yml")
        try:
            if is_structured or re.search(_STRUCTURED, "\n".join(lines), re.MULTILINE):
                return _labels(_from_document(document_of(self.text, self.path, _FIX)), classes, self.path)
            return _labels(_from_lines(lines, classes), classes, self.path)
        except _Unclear as error:
            raise InputError(f"{self.path} {error}.", _FIX) from error


def require_count(names: Sequence[str], classes: int, where: object) -> None:
    if len(names) != classes:
        span = f" They run from {names[0]!r:.60} to {names[-1]!r:.60}." if len(names) else ""
        raise InputError(
            f"{where} has {len(names):,} labels, and the model has {classes:,} classes.{span}",
            "Give one for each class, in the order of the model's outputs, with no title or total.",
        )


def _from_document(content: Any, titles: Sequence[str] = ()) -> list[_Column]:
    def is_list_of(kind: type, values: Any) -> bool:
        return isinstance(values, list) and all(isinstance(each, kind) for each in values)

    if isinstance(content, dict):
        for key in _CONTAINERS:
            if is_list_of(str, content.get(key)):  # Their indices may be in a list beside them.
                beside = [_Column(*each) for each in content.items() if is_list_of(str, each[1])]
                indices = [each.cells for each in beside if each.title != key and each.counts_from(0, 1)]
                return [_Column("name", content[key])] + [
                    _Column("id", each) for each in indices if len(each) == len(content[key])
                ]
            if isinstance(inner := content.get(key), dict | list):
                return _from_document(inner, ("id", "name") if key == "id2label" else ())
        content = [[key, *it] if isinstance(it, list) else [key, it] for key, it in content.items()]
    if is_list_of(str, content):
        return [_Column("name", content)]
    if is_list_of(dict, content):
        titles = [title for title, value in content[0].items() if isinstance(value, str)]
        content = [[each.get(title) for title in titles] for each in content]
    if not (is_list_of(list, content) and all(is_list_of(str, row) for row in content)):
        raise _Unclear(f"is not a list or map of labels, and has none under {', '.join(_CONTAINERS)}")
    return _columns(titles, content)


def _from_lines(lines: list[str], classes: int) -> list[_Column]:
    cvat = [found[1] for line in lines if (found := re.fullmatch(_CVAT_ROW, line))]
    if cvat and len(cvat) == len(lines) and "," in "".join(lines):
        return [_Column("name", cvat)]
    for delimiter in DELIMITERS:
        # A comma and a space, as in "tench, Tinca tinca", are part of a name, unless beside a number.
        mark = r',(?! )|(^n?\d+|"), |, \d+$' if delimiter == "," else re.escape(delimiter)
        is_used = [bool(re.search(mark, line)) for line in lines]
        if 2 * sum(is_used) > len(lines) or (len(lines) == 1 < classes and delimiter in lines[0]):
            rows = rows_of(lines, delimiter)
            break
    else:
        rows = rows_of(lines, "\t")
    if len(rows) == 1 < classes:  # As DeepStream has them.
        return [_Column("name", rows[0])]
    if max(map(len, rows), default=1) == 1:
        return _from_one_column([row[0] for row in rows], classes)
    if len(rows[0]) == 1 and any(map(_is_title, rows[1])):
        raise _Unclear(f"has the title {lines[0]!r:.60} above its header")
    has_keys = [any(re.fullmatch(f"{_INDEX}|{_WORDNET_ID}", cell) for cell in row) for row in rows]
    # pandas heads a Series with an empty cell and a 0.
    if (has_keys[0] and rows[0] != ["", "0"]) or not (any(map(_is_title, rows[0])) or all(has_keys[1:])):
        return _columns((), rows)
    if wide := [row for row in rows if len(row) > len(rows[0])]:
        raise _Unclear(f"has more cells in the row {wide[0]!r:.80} than in its header, {lines[0]!r:.60}")
    return _columns(rows[0], rows[1:])


def _from_one_column(lines: list[str], classes: int) -> list[_Column]:
    if lines and re.fullmatch(_ONE_COLUMN_HEADER, column_name(lines[0])):
        lines = lines[1:]
    for pattern in _NUMBERED:
        pairs = [found for line in lines if (found := re.fullmatch(pattern, line))]
        keys, names = (_Column(title, [each[title] for each in pairs]) for title in ("key", "name"))
        # "10 cents" and "20 cents" are names, and so are "1 euro" and "2 euro".
        are_keys = keys.holds(_WORDNET_ID) or keys.counts_from(0, 1) or len(lines) < classes
        if len(pairs) == len(lines) and are_keys and 4 * len(set(names.cells)) >= 3 * len(lines):
            return [keys, names]
    return [_Column("name", lines)]


def _is_title(cell: str) -> bool:
    return _Column(cell, ()).is_titled("|".join((_INDEX_TITLE, *_NAME_TITLES)))


def _columns(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> list[_Column]:
    """Without the empty ones."""
    pairs = zip_longest(titles, zip_longest(*rows, fillvalue=""), fillvalue="")
    columns = [_Column(title, cells) for title, cells in pairs]
    named = [each for each in columns if each.is_titled("|".join(_NAME_TITLES))]
    if named and not any(any(each.cells) for each in named):  # Another column would stand in for it.
        raise _Unclear(f"has nothing in its column {named[0].title!r}")
    return [each for each in columns if any(each.cells)]


def _labels(columns: list[_Column], classes: int, path: Path) -> Labels:
    index = _index_column(columns)
    ids = next((each for each in columns if each.holds(_WORDNET_ID) and len(columns) > 1), None)
    names = _name_column([each for each in columns if each is not index and each is not ids]).cells
    rows = index.order if index else range(len(names))
    numbers = index.numbers if index else []
    if len(set(numbers)) < len(numbers):
        raise _Unclear(f"gives the index {max(numbers, key=numbers.count)} to two classes")
    if index and not index.counts_from(0, 1):
        if max(numbers) == classes - 1:
            warn(f"{path} names {len(names):,} of the {classes:,} classes. The rest go by their indices.")
            by_index = dict(zip(numbers, names, strict=True))
            return Labels(tuple(by_index.get(each, str(each)) for each in range(classes)))
        if len(names) != classes or numbers != sorted(numbers):
            raise _Unclear(f"has indices with gaps, up to {max(numbers)}, for classes 0 to {classes - 1}")
    require_count(names, classes, path)
    return Labels(tuple(names[row] for row in rows), ids and tuple(ids.cells[row] for row in rows))


def _index_column(columns: list[_Column]) -> _Column | None:
    """By its title. Without one, it must be all that there is beside the names."""
    numeric = [each for each in columns if each.cells and each.holds(_INDEX) and len(columns) > 1]
    titled = [each for each in numeric if each.is_titled(_INDEX_TITLE)]
    others = [each for each in columns if not each.holds(_WORDNET_ID)]
    if not titled and len(others) == 2:
        untitled = [each for each in numeric if each.title in ("", "key")]
        titled = [each for each in untitled if each.counts_from(0)] or untitled
    for column in () if titled else columns:
        wrong = [cell for cell in column.cells if not re.fullmatch(_INDEX, cell)]
        if 0 < 2 * len(wrong) <= len(column.cells) and (column.is_titled(_INDEX_TITLE) or not column.title):
            raise _Unclear(f"has {wrong[0]!r:.60} among its indices, as a title or a second header would")
    index = next((each for each in titled if each.counts_from(0, 1)), titled[0] if titled else None)
    for rival in titled or [each for each in numeric if each.title]:
        if rival.counts_from(0, 1) and rival.order != (index.order if index else sorted(rival.order)):
            raise _Unclear(f"puts the classes in two orders: see {rival.title or list(rival.cells[:3])!r}")
    return index


def _name_column(columns: list[_Column]) -> _Column:
    """By its title, or as the only one that is left."""
    texts = [each for each in columns if not each.holds(_INDEX)]
    named = [each for each in columns if each in texts or not each.is_titled(_INDEX_TITLE)]
    found = [each for title in _NAME_TITLES for each in named if each.is_titled(title)]
    found = found or [each for each in texts if len(texts) == 1]
    found = found or [each for each in columns if len(columns) == 1 and not each.title]
    if not found:
        first = [each.title or each.cells[0] for each in columns]
        raise _Unclear(f"does not say which column has the names: it starts with {first!r:.80}")
    if "" in found[0].cells:
        raise _Unclear(f"has no name for the class in row {found[0].cells.index('') + 1}")
    return found[0]
