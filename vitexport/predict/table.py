"""Predictions as a CSV file, with a row for each class, box or value."""

import csv
import re
from collections.abc import Iterator
from datetime import datetime
from io import FileIO, StringIO
from pathlib import Path
from threading import Event
from typing import Any

from vitexport.errors import InputError, opt, unwritable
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
    predictions: Iterator[Prediction], target: Path, task: Task, stop: Event, is_live: bool, overwrite: bool
) -> Iterator[Prediction]:
    """The rows are on disk as they come, since a camera's cannot be had again."""
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise InputError(f"{target} is not the name of a .csv file.", f"Pass {opt.csv('NAME.csv')}")
    output, names = OutputFile(target, "csv", overwrite), _FIRST + _LIVE * is_live
    has_rows = has_results = is_lost = is_whole = False
    try:
        with FileIO(output.path, "w") as file:
            _write(file, [[*names, *task.columns, "error"]], "utf-8-sig")  # Excel reads UTF-8 only so.
            for each in predictions:
                first = [
                    (_time_of_day if name == "timestamp" else _cell)(each.rounded(name)) for name in names
                ]
                rows = (not each.error and task.rows(each)) or [[None] * len(task.columns)]
                _write(file, [[*first, *map(_cell, (*row, each.error))] for row in rows])
                has_rows, has_results, is_lost = (
                    True,
                    has_results or not each.error,
                    is_live and bool(each.error),
                )
                yield each
        is_whole = has_results and not (is_lost or stop.is_set())
    finally:
        output.settle(has_results=has_rows, is_whole=is_whole)


def _write(file: FileIO, rows: list[list[Any]], encoding: str = "utf-8") -> None:
    csv.writer(text := StringIO()).writerows(rows)
    try:
        append(file, text.getvalue().encode(encoding, "backslashreplace"))  # A name may be no Unicode at all.
    except OSError as error:
        raise unwritable(file.name, error, "csv") from error


def _cell(value: Any) -> Any:
    return as_text(value) if isinstance(value, str) else value


def _time_of_day(timestamp: float | None) -> str | None:
    return (
        datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="milliseconds")
        if timestamp
        else None
    )
