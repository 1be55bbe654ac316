"""Predictions as a CSV file, with a row for each class, box or value."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from io import FileIO, StringIO
from pathlib import Path
from threading import Event
from typing import Any

from vitexport.bundle.reading import StrPath
from vitexport.errors import InputError, unwritable
from vitexport.media.output_file import OutputFile, append
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_FIRST = ("source", "time", "end")
_LIVE = ("camera", "timestamp", "latency_ms", "dropped")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@#'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_PARTS_OF_VALUES = re.compile(
    r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}|[ap]m|[\d\Wetz]", re.IGNORECASE
)


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run, or turn into a number, a date or a truth value.

    Text that has one already gets another, so a program gets each back by removing one.
    """
    has_digit = any(map(str.isdigit, cell))
    is_value = cell.strip().lower() in ("true", "false") or (has_digit and not _PARTS_OF_VALUES.sub("", cell))
    return f"'{cell}" if is_value or _STARTS_A_FORMULA.match(cell) else cell


def tabulating(
    predictions: Iterator[Prediction],
    target: StrPath | None,
    task: Task,
    stop: Event | None = None,
    is_live: bool = False,
    overwrite: bool = False,
) -> Iterator[Prediction]:
    """The rows are on disk as they come, since a camera's cannot be had again."""
    if target is None:
        yield from predictions
        return
    target, names = Path(target), _FIRST + _LIVE * is_live
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise InputError(f"{target} is not the name of a .csv file.", "Pass `csv='NAME.csv'`")
    table, has_results, is_lost, is_whole = _Table(target, overwrite), False, False, False
    try:
        table.write([[*names, *task.columns, "error"]])
        for each in predictions:
            line = replace(each, embedding=None).to_dict()
            first = [(_time_of_day if name == "timestamp" else _cell)(line.get(name)) for name in names]
            rows = [] if each.error else task.rows(each)
            table.write(
                [[*first, *map(_cell, (*row, each.error))] for row in rows or [[None] * len(task.columns)]]
            )
            has_results, is_lost = has_results or not each.error, is_live and bool(each.error)
            yield each
        is_whole = has_results and not (is_lost or (stop and stop.is_set()))
    finally:
        table.close(is_whole)


def _cell(value: Any) -> Any:
    return as_text(value) if isinstance(value, str) else value


def _time_of_day(timestamp: float | None) -> str | None:
    return (
        datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="milliseconds")
        if timestamp
        else None
    )


class _Table:
    def __init__(self, target: Path, overwrite: bool) -> None:
        self._output, self._writes = OutputFile(target, "csv", overwrite), 0
        self._file = FileIO(self._output.path, "w")

    def write(self, rows: list[list[Any]]) -> None:
        csv.writer(text := StringIO()).writerows(rows)
        # Excel reads UTF-8 only after a byte order mark. A file's name may be no Unicode at all.
        start = b"" if self._writes else codecs.BOM_UTF8
        try:
            append(self._file, start + text.getvalue().encode(errors="backslashreplace"))
        except OSError as error:
            raise unwritable(self._output.path, error, "csv") from error
        self._writes += 1

    def close(self, is_whole: bool) -> None:
        self._file.close()
        self._output.settle(has_results=self._writes > 1, is_whole=is_whole)
