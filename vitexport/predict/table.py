"""All of a run's results in one file, a row at a time: embeddings as .npy, and predictions as CSV."""

import csv
import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from io import BytesIO, FileIO, StringIO
from pathlib import Path
from threading import Event
from typing import Any

from numpy.lib.format import write_array_header_1_0

from vitexport.bundle.atomic import replacing
from vitexport.errors import InputError, opt, unwritable
from vitexport.media.output_file import OutputFile, append, marked
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_FIRST = ("source", "time", "end")
_LIVE = ("camera", "timestamp", "latency_ms", "dropped")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@#'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_PARTS_OF_VALUES = re.compile(
    r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}|[ap]m|[\d\Wetz]", re.IGNORECASE
)


def as_rows(
    predictions: Iterator[Prediction], target: Path, width: int, stop: Event, is_live: bool, overwrite: bool
) -> Generator[Prediction, None, None]:
    """Each embedding is given its row.

    A camera's rows cannot be had again, so they are in a readable file at every moment. Those of files
    appear at the end, so that a part is not taken for the whole.
    """
    if target.suffix != ".npy" or target.is_dir():
        raise InputError(f"{target} is not the name of a .npy file.", f"Pass {opt.output('NAME.npy')}")
    claim, path = partial(OutputFile, target, "output", overwrite, takes_empty=True), target
    last, has_rows = Prediction(None, []), False
    try:
        if is_live:
            with claim() as output:
                for last in _rows(predictions, path := output.path, width):
                    output.has_results |= last.row is not None
                    yield last
                output.is_whole = not (last.error or stop.is_set())
            return
        with replacing(target) as new:
            for last in _rows(predictions, new, width):
                has_rows |= last.row is not None
                yield last
            with claim() as output:
                new.replace(output.path)
                output.has_results, output.is_whole = has_rows, not stop.is_set()
    except OSError as error:
        raise unwritable(path, error, "output") from error


def _rows(predictions: Iterator[Prediction], path: Path, width: int) -> Iterator[Prediction]:
    """The header counts a row only once it is there. numpy passes over any bytes after the last."""
    with FileIO(path, "w") as file:
        append(file, _header(count := 0, width))
        for each in predictions:
            if each.embedding is not None:
                append(file, each.embedding.astype("<f4").tobytes())
                each, count = replace(each, row=count), count + 1
                file.seek(0)
                file.write(_header(count, width))
            yield each


def _header(*shape: int) -> bytes:
    write_array_header_1_0(header := BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return marked(header.getvalue())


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
    names, has_worked, is_lost = _FIRST + _LIVE * is_live, False, False
    with OutputFile(target, "csv", overwrite) as output, FileIO(output.path, "w") as file:
        _write(file, [[*names, *task.columns, "error"]], "utf-8-sig")  # Excel reads UTF-8 only so.
        for each in predictions:
            first = [(_time_of_day if name == "timestamp" else _cell)(each.rounded(name)) for name in names]
            rows = (not each.error and task.rows(each)) or [[None] * len(task.columns)]
            _write(file, [[*first, *map(_cell, (*row, each.error))] for row in rows])
            output.has_results = True
            has_worked, is_lost = has_worked or not each.error, is_live and bool(each.error)
            yield each
        output.is_whole = has_worked and not (is_lost or stop.is_set())


def _write(file: FileIO, rows: list[list[Any]], encoding: str = "utf-8") -> None:
    csv.writer(text := StringIO()).writerows(rows)
    try:
        append(file, text.getvalue().encode(encoding, "backslashreplace"))  # A name may be no Unicode at all.
    except OSError as error:
        raise unwritable(file.name, error, "csv") from error


def _cell(value: Any) -> Any:
    return as_text(value) if isinstance(value, str) else value


def _time_of_day(timestamp: float | None) -> str | None:
    moment = datetime.fromtimestamp(timestamp).astimezone() if timestamp else None
    return moment.isoformat(timespec="milliseconds") if moment else None
