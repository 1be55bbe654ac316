"""Results to stdout; notes, errors, the log and bars to stderr. Nothing here reads text as markup."""

import errno
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitexport.errors import InputError, MachineError, first_line
from vitexport.progress import Update
from vitexport.redaction import without_url_passwords
from vitexport.results import plain

if TYPE_CHECKING:
    from rich.progress import Progress

KILLED_BY_SIGPIPE = 141
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")

_package = logging.getLogger("vitexport")


def _plain(text: str) -> str:
    """A file name or label must not be able to move the cursor or break a line."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def open_closed_streams() -> None:
    """Or the next file to be opened would get their descriptors, and whatever a library prints."""
    # Writing to a descriptor that is for reading fails, so that lost results are an error.
    for name, descriptor, mode in (("stdout", 1, os.O_RDONLY), ("stderr", 2, os.O_WRONLY)):
        if getattr(sys, name) is None:
            _discard(descriptor, mode)
            setattr(sys, name, os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))


def show(text: str = "") -> None:
    _to_stdout(_plain(text) + "\n")


def flush() -> None:
    """What others have printed. If it failed only as Python exits, the exit code would be 120."""
    _to_stderr("")
    _to_stdout("")


def _to_stdout(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        _discard(1)
        if isinstance(error, BrokenPipeError):
            sys.exit(KILLED_BY_SIGPIPE)
        reason = "stdout is closed" if error.errno == errno.EBADF else first_line(error)
        raise MachineError(f"Cannot write the results: {reason}.", "Send them elsewhere.") from error


def _to_stderr(text: str) -> None:
    """A note that cannot be written stops no work, and changes no exit code."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        _discard(2)


def _discard(descriptor: int, mode: int = os.O_WRONLY) -> None:
    """Or Python would try a failed write again as it exits."""
    os.dup2(os.open(os.devnull, mode), descriptor)


def set_verbosity(verbose: int, quiet: bool) -> None:
    if verbose and quiet:
        raise InputError("--verbose and --quiet ask for opposite things.", "Pass one of them.")
    if verbose or quiet:
        _package.setLevel(logging.ERROR if quiet else logging.INFO if verbose == 1 else logging.DEBUG)


def is_quiet() -> bool:
    return not _package.isEnabledFor(logging.WARNING)


def explain(text: str) -> None:
    """What only -v shows."""
    if _package.isEnabledFor(logging.INFO):
        complain(text)


def note(text: str) -> None:
    if not is_quiet():
        complain(text)


def complain(text: str) -> None:
    """What -q does not hide."""
    _to_stderr(_plain(without_url_passwords(text)) + "\n")


def show_json(content: Any) -> None:
    show(json.dumps(plain(content)))


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has < or > for each column. No cell is ever cut or wrapped, so that the table can be piped."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        show("  ".join(cells).rstrip())


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler, level, propagates = _Log(), _package.level, _package.propagate
    _package.addHandler(handler)
    _package.setLevel(logging.WARNING)
    _package.propagate = False  # A model's own code may have given the root logger a handler.
    try:
        yield
    finally:
        _package.removeHandler(handler)
        _package.setLevel(level)
        _package.propagate = propagates


class _Log(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._started = time.time()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = without_url_passwords(self.format(record))
        if _package.isEnabledFor(logging.INFO):
            for line in text.splitlines():
                complain(f"[{record.created - self._started:6.1f} s] {line}")
        elif text not in self._shown:  # TensorRT gives the same warning for each layer and each attempt.
            self._shown.add(text)
            complain(" ".join(text.split()))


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
