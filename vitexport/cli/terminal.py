"""Results to stdout; notes, errors and bars to stderr. Nothing here reads text as markup."""

import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitexport.errors import MachineError, first_line
from vitexport.progress import Update

if TYPE_CHECKING:
    from rich.progress import Progress

_KILLED_BY_SIGPIPE = 141
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def _plain(text: str) -> str:
    """A file name or label must not be able to move the cursor or break a line."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def show(text: str = "") -> None:
    try:
        sys.stdout.write(_plain(text) + "\n")
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try the same write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(_KILLED_BY_SIGPIPE)
        raise MachineError(
            f"Cannot write the results: {first_line(error)}.", "Send them elsewhere."
        ) from error


def is_quiet() -> bool:
    return not logging.getLogger("vitexport").isEnabledFor(logging.WARNING)


def note(text: str) -> None:
    if not is_quiet():
        complain(text)


def complain(text: str) -> None:
    """What -q does not hide."""
    sys.stderr.write(_plain(text) + "\n")
    sys.stderr.flush()


def show_json(content: Any) -> None:
    show(json.dumps(_strict(content)))


def _strict(content: Any) -> Any:
    """Fields that do not apply are left out, and NaN, which JSON lacks, becomes null."""
    if isinstance(content, dict):
        return {key: _strict(value) for key, value in content.items() if value is not None}
    if isinstance(content, list | tuple):
        return [_strict(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has < or > for each column. No cell is ever cut or wrapped, so that the table can be piped."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        show("  ".join(cells).rstrip())


class Bars:
    """A bar for each running task, on the screen only while there is one."""

    def __init__(self) -> None:
        self._display: Progress | None = None

    @contextmanager
    def __call__(self, title: str) -> Iterator[Update]:
        if is_quiet():
            yield lambda done, total: None
            return
        display = self._display = self._display or self._start()
        task = display.add_task(_plain(title), total=None)
        try:
            yield lambda done, total: display.update(task, completed=done, total=total)
        finally:
            display.remove_task(task)
            if not display.tasks:
                self.stop()

    @staticmethod
    def can_be_drawn() -> bool:
        try:
            import_module("rich")
        except Exception:  # `doctor` must still be able to say that it is broken.
            return False
        return True

    def stop(self) -> None:
        if self._display:
            self._display.stop()
        self._display = None

    @staticmethod
    def _start() -> "Progress":
        from rich import progress
        from rich.console import Console

        display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=Console(file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True),
            transient=True,
            refresh_per_second=4,
            # On one terminal results must scroll above the bars; piped, they must stay on stdout.
            redirect_stdout=sys.stdout.isatty(),
        )
        display.start()
        return display
