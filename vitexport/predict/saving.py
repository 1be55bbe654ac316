"""What `stream` writes: a file for each mask, depth or set of outputs, the embeddings, or a table."""

import csv
import os
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from io import BytesIO, FileIO, StringIO
from itertools import count
from pathlib import Path, PurePath
from threading import Event
from typing import Any

from numpy.lib.format import write_array_header_1_0

from vitexport.atomic import replacing
from vitexport.bundle import StrPath
from vitexport.errors import InputError, opt, unwritable
from vitexport.media.output_file import OutputFile, append, in_the_way, is_free, is_own, marked
from vitexport.predict.analytics import Analytics
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_FILES = (".npy", ".npz", ".png")
_LONGEST_STEM = 200
"""In bytes. File systems stop at 255."""
_FIRST = ("source", "time", "end")
_LIVE = ("camera", "timestamp", "latency_ms", "dropped")
_STARTS_A_FORMULA = re.compile(r"\s*[=+\-@#'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_PARTS_OF_VALUES = re.compile(
    r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}|[ap]m|[\d\Wetz]", re.IGNORECASE
)


def require_savable(output: StrPath | None, task: Task) -> None:
    if output is not None and not (task.suffix or task.manifest.embedding_size):
        raise InputError(
            f"{opt.output} is for embeddings, masks, depths and raw outputs, and this model gives none.",
            f"Export it with {opt.features(True)}, "
            f"or leave out {opt.output} and save the predictions themselves.",
        )
    if output is not None and task.suffix and (Path(output).is_file() or Path(output).suffix in _FILES):
        raise InputError(
            f"Each result gets a file of its own, and {output} is no folder.", f"Pass {opt.output('DIR')}."
        )


def without_own(names: list[str], *targets: StrPath | None) -> list[str]:
    """A shell's `photos/*` also names what an earlier run has written to the same place."""
    places = {Path(os.path.realpath(each)) for each in targets if each is not None}

    def is_result(name: str) -> bool:
        path = Path(os.path.realpath(name))
        return not places.isdisjoint((path, path.parent)) and path.is_file() and is_own(path)

    return [name for name in names if not (places and is_result(name))] or names


def saving(
    predictions: Iterator[Prediction],
    task: Task,
    output: StrPath | None,
    csv: StrPath | None,
    overwrite: bool,
    stop: Event,
    columns: Sequence[str] = (),
    *,
    has_cameras: bool = False,
    is_live: bool = False,
) -> Generator[Prediction, None, None]:
    """What `is_live` cannot be had again. A table gets the `columns` after its task's own."""
    with ExitStack() as stack:
        if output is not None and task.suffix:
            predictions = _each_to_a_file(predictions, task, Names(Path(output), task.suffix), overwrite)
        elif output is not None and (width := task.manifest.embedding_size):
            rows = as_rows(predictions, Path(output), width, stop, is_live, overwrite)
            predictions = stack.enter_context(closing(rows))
        if csv is not None:
            predictions = _as_table(predictions, Path(csv), task, columns, stop, has_cameras, overwrite)
        yield from predictions


def _each_to_a_file(
    predictions: Iterator[Prediction], task: Task, names: "Names", overwrite: bool
) -> Iterator[Prediction]:
    for each in predictions:
        if not each.error:
            task.save(each, content := BytesIO())
            write(path := names.of(each), content.getvalue(), "output", overwrite)
            each = replace(each, file=str(path))
        yield each


class Names:
    """After the source, with a frame's time. No two results of a run share one, and no frame's is kept."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._images: Counter[str] = Counter()
        """For each name that an image has had or wanted, the last number that was tried for it."""
        self._videos: Counter[str] = Counter()
        """How many have had each stem."""
        self._last_frame: tuple[str | None, int] | None = None

    def of(self, prediction: Prediction) -> Path:
        stem = os.fsdecode(os.fsencode(PurePath(prediction.source or "frame").stem)[:_LONGEST_STEM])
        if prediction.timestamp:
            stem = stem if prediction.camera is None else f"camera{prediction.camera}"
            return self._of_moment(stem, datetime.fromtimestamp(prediction.timestamp, timezone.utc))
        if prediction.time is not None:
            return self._path(self._of_frame(stem, prediction.source, round(1000 * prediction.time)))
        return self._path(self._of_image(stem))

    def _of_moment(self, stem: str, moment: datetime) -> Path:
        """A live frame cannot be had again, so none is replaced, even if the clock is set back."""
        stem += f".{moment:%Y%m%dT%H%M%S}.{moment.microsecond // 1000:03}Z"
        paths = (self._path(_numbered(stem, number)) for number in count(1))
        return next(path for path in paths if not path.exists())

    def _of_frame(self, stem: str, source: str | None, milliseconds: int) -> str:
        """Under one number, a stem's times only rise."""
        last, self._last_frame = self._last_frame, (source, milliseconds)
        self._videos[key := stem.casefold()] += last is None or last[0] != source or last[1] >= milliseconds
        while (name := _numbered(f"{stem}.{milliseconds:08d}", self._videos[key])).casefold() in self._images:
            self._videos[key] += 1
        return name

    def _of_image(self, stem: str) -> str:
        for number in count(self._images[stem.casefold()] + 1):
            key = (name := _numbered(stem, number)).casefold()
            frame = re.fullmatch(r"(.*)\.\d{8,}(?:-(\d+))?", key, re.DOTALL)
            if key not in self._images and not (frame and int(frame[2] or 1) <= self._videos[frame[1]]):
                break
        self._images[key], self._images[stem.casefold()] = 1, number
        return name

    def _path(self, name: str) -> Path:
        return self._folder / (name + self._suffix)


def _numbered(stem: str, number: int) -> str:
    return stem if number == 1 else f"{stem}-{number}"


def write(path: Path, content: bytes, option: str, overwrite: bool) -> None:
    try:
        if not (overwrite or is_free(path)):
            raise in_the_way(path)
        with replacing(path) as new:
            new.write_bytes(marked(content))
    except OSError as error:
        raise unwritable(path, error, option) from error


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
    try:
        if is_live:
            with claim() as output:
                is_down = False
                for each in _npy_rows(predictions, path := output.path, width):
                    output.has_results, is_down = output.has_results or not each.error, bool(each.error)
                    yield each
                output.is_whole = not (is_down or stop.is_set())
        else:
            with replacing(target) as new:
                rows = yield from _npy_rows(predictions, new, width)
                with claim() as output:
                    new.replace(output.path)
                    output.has_results, output.is_whole = rows > 0, not stop.is_set()
    except OSError as error:
        raise unwritable(path, error, "output") from error


def _npy_rows(predictions: Iterator[Prediction], path: Path, width: int) -> Generator[Prediction, None, int]:
    """It returns how many. The header counts one only once it is there, and numpy ignores any excess."""
    with FileIO(path, "w") as file:
        append(file, _npy_header(count := 0, width))
        for each in predictions:
            if each.embedding is not None:
                append(file, each.embedding.astype("<f4").tobytes())
                each, count = replace(each, row=count), count + 1
                file.seek(0)
                file.write(_npy_header(count, width))
            yield each
    return count


def _npy_header(*shape: int) -> bytes:
    write_array_header_1_0(header := BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return marked(header.getvalue())


def as_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run, or turn into a number, a date or a truth value.

    Text that has one already gets another, so a program gets each back by removing one.
    """
    has_digit = any(map(str.isdigit, cell))
    is_value = cell.strip().lower() in ("true", "false") or (has_digit and not _PARTS_OF_VALUES.sub("", cell))
    return f"'{cell}" if is_value or _STARTS_A_FORMULA.match(cell) else cell


def _as_table(
    predictions: Iterator[Prediction],
    target: Path,
    task: Task,
    columns: Sequence[str],
    stop: Event,
    is_live: bool,
    overwrite: bool,
) -> Iterator[Prediction]:
    """The rows are on disk as they come, since a camera's cannot be had again."""
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise InputError(f"{target} is not the name of a .csv file.", f"Pass {opt.csv('NAME.csv')}")
    names, has_worked, is_lost = _FIRST + _LIVE * is_live, False, False
    with OutputFile(target, "csv", overwrite) as output, FileIO(output.path, "w") as file:
        header = [*names, *task.columns, *map(as_text, columns), "error"]
        _write_rows(file, [header], "utf-8-sig")  # Excel reads UTF-8 only so.
        for each in predictions:
            first = [(_time_of_day if name == "timestamp" else _cell)(each.rounded(name)) for name in names]
            rows = [] if each.error else list(_rows(each, task, columns)) if columns else task.rows(each)
            rows = rows or [[None] * (len(task.columns) + len(columns))]
            _write_rows(file, [[*first, *map(_cell, (*row, each.error))] for row in rows])
            output.has_results = True
            has_worked, is_lost = has_worked or not each.error, is_live and bool(each.error)
            yield each
        output.is_whole = has_worked and not (is_lost or stop.is_set())


def columns_of(analytics: Analytics, then: object) -> list[str]:
    counts = dict.fromkeys(f"{each.name} {key}" for each in analytics.regions for key in each.counts)
    tracks, events = ["track"] * analytics.needs_tracks, ["events"] * bool(counts)
    return [*tracks, *["then", "then_score"] * (then is not None), *events, *counts]


def _rows(prediction: Prediction, task: Task, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
    """A track that has left without a box gets a row of its own, as do the counts of an empty frame."""
    counts = {
        f"{name} {key}": it for name, each in (prediction.counts or {}).items() for key, it in each.items()
    }
    events: dict[int | None, list[str]] = {}
    for event in prediction.events or ():
        events.setdefault(event.track, []).append(f"{event.name} {event.direction}")
    boxes, empty = prediction.boxes or [], [None] * len(task.columns)
    rows = [(row, box.track, box.then) for row, box in zip(task.rows(prediction), boxes, strict=True)]
    seen = {each.track for each in boxes}
    gone = {each.track: each.label for each in prediction.events or () if each.track not in seen}
    rows += [([gone[at] if name == "label" else None for name in task.columns], at, None) for at in gone]
    for row, track, then in rows or [(empty, None, None)]:
        cells: dict[str, Any] = {**counts, "track": track, "events": "; ".join(events.get(track, ())) or None}
        if then and then.top:
            cells |= {"then": then.top[0].label, "then_score": then.top[0].score}
        yield [*row, *map(cells.get, columns)]


def _write_rows(file: FileIO, rows: list[list[Any]], encoding: str = "utf-8") -> None:
    csv.writer(text := StringIO()).writerows(rows)
    try:
        append(file, text.getvalue().encode(encoding, "backslashreplace"))  # A name may be no Unicode at all.
    except OSError as error:
        raise unwritable(file.name, error, "csv") from error


def _cell(value: Any) -> Any:
    return as_text(value) if isinstance(value, str) else value


def _time_of_day(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds).astimezone().isoformat("T", "milliseconds") if seconds else None
