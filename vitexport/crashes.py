"""Running native code in a process of its own, so that a crash in it is an error and not the end."""

import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from vitexport import progress
from vitexport.errors import VitexportError, VitexportWarning, warn

T = TypeVar("T")

PYTHON = (sys.executable, "-X", "faulthandler", "-m")
BESIDE_THE_PACKAGE = Path(__file__).parents[1]
"""A child that starts there imports this very copy, and nothing from the user's folder."""
ON_ORINS = "ONNX Runtime 1.21 to 1.24 are reported to abort on Orins, above all with some cores switched off."

_log = logging.getLogger(__name__)


@dataclass
class Crash(Exception):
    code: int
    stderr: str

    @property
    def in_onnxruntime(self) -> bool:
        """By the stack that faulthandler prints."""
        return bool(re.search(r'File "[^"]*[/\\]onnxruntime[/\\.]', self.stderr))

    def __str__(self) -> str:
        how = f"exit code {self.code}"
        with suppress(ValueError):
            how = signal.Signals(-self.code).name
        last_words = self.stderr.partition("Fatal Python error")[0].strip().splitlines()[-1:]
        return ": ".join([how, *(line[-300:] for line in last_words)])


def run_apart(work: Callable[[], T]) -> T:
    """Its result, errors, warnings, log and progress all arrive here. `work` must pickle."""
    command = [*PYTHON, __name__, str(Path.cwd()), str(_log.getEffectiveLevel())]
    with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as stderr:
        pickle.dump(work, job)
        job.seek(0)
        with subprocess.Popen(
            command, cwd=BESIDE_THE_PACKAGE, stdin=job, stdout=subprocess.PIPE, stderr=stderr
        ) as child:
            assert child.stdout is not None
            try:
                return _relay(child.stdout)
            except (EOFError, pickle.UnpicklingError):
                code = child.wait()
            finally:
                child.kill()
        stderr.seek(0)
        crash = Crash(code, stderr.read().decode(errors="replace"))
    _log.debug("The child process wrote:\n%s", crash.stderr)
    raise crash


def _relay(messages: IO[bytes]) -> Any:
    tasks: dict[int, tuple[ExitStack, progress.Update]] = {}
    with ExitStack() as unfinished:
        while True:
            match pickle.load(messages):
                case "start", key, title:
                    task = unfinished.enter_context(ExitStack())
                    tasks[key] = task, task.enter_context(progress.task(title))
                case "update", key, done, total:
                    tasks[key][1](done, total)
                case "finish", key:
                    tasks.pop(key)[0].close()
                case "log", name, level, text:
                    logging.getLogger(name).log(level, "%s", text)
                case "warn", text:
                    warn(text)
                case "raise", error:
                    raise error
                case "return", result:
                    return result


class _Parent(logging.Handler):
    """As the child sees it."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe, self._sending = pipe, threading.Lock()

    def send(self, *message: object) -> None:
        with self._sending:
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != progress.__name__:  # The parent logs each task as it starts it.
            self.send("log", record.name, record.levelno, record.getMessage())

    @contextmanager
    def task(self, title: str) -> Iterator[progress.Update]:
        def update(done: int, total: int | None) -> None:
            self.send("update", id(update), done, total)

        self.send("start", id(update), title)
        try:
            yield update
        finally:
            self.send("finish", id(update))


def _work_for_parent(folder: str, level: str) -> None:
    parent = _Parent(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What a library prints must not get among the messages.
    os.chdir(folder)
    logging.getLogger("vitexport").addHandler(parent)
    logging.getLogger("vitexport").setLevel(int(level))
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", VitexportWarning)
    warnings.showwarning = lambda message, *_, **__: parent.send("warn", str(message))
    try:
        with progress.listening(parent.task):
            parent.send("return", pickle.load(sys.stdin.buffer)())
    except (VitexportError, OSError, MemoryError) as error:
        parent.send("raise", error)
    os._exit(0)  # Some libraries abort as they are unloaded.


if __name__ == "__main__":
    _work_for_parent(*sys.argv[1:])
