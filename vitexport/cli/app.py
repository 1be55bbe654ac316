"""The `vitexport` command: errors become one message and an exit code, and caveats become notes."""

import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import cache, lru_cache, wraps
from inspect import Parameter, Signature, signature
from typing import Any

import typer
from typer.core import TyperCommand

from vitexport import __version__, errors, progress
from vitexport.cli import options, terminal
from vitexport.cli.check import bench, check
from vitexport.cli.export import onnx, quantize, trt, tune
from vitexport.cli.info import doctor, info, inspect, models
from vitexport.cli.options import switch
from vitexport.cli.pack import check_pack, pack
from vitexport.cli.predict import predict, serve
from vitexport.cli.signals import interrupting
from vitexport.cli.terminal import Bars, complain
from vitexport.errors import DISK_FULL, InputError, MachineError, VitexportError, VitexportWarning, first_line

_MAKING = (models, onnx, quantize, tune, trt, info)
_USING = (predict, serve, check, bench, inspect, pack, check_pack, doctor)
_NOTES_REMEMBERED = 1024
"""Not all of them, since a server runs for months."""

_log = logging.getLogger(__name__)


class GroupedCommand(TyperCommand):
    """Typer groups options only in Rich's boxes, which are slow to import and cut long names short."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title in options.GROUPS:
            members = [each for each in self.get_params(ctx) if options.group_of(each) == title]
            if records := [record for each in members if (record := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a signature. There a dataclass of options becomes its fields, and -v and -q are added."""
    own = signature(command).parameters.values()
    records: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}

    @wraps(command)
    def run(*, verbose: int, quiet: bool, **given: Any) -> None:
        terminal.set_verbosity(verbose, quiet)
        for name, record in records.items():
            given[name] = record(**{field: given.pop(field) for field in signature(record).parameters})
        command(**given)

    flat: list[Parameter] = []
    for each in own:
        flat += signature(each.annotation).parameters.values() if each.name in records else [each]
    flat += signature(options.Verbosity).parameters.values()
    run.__signature__ = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    return run


app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (*_MAKING, *_USING):
    app.command(cls=GroupedCommand)(_with_shared_options(command))


@cache
def commands() -> dict[str, GroupedCommand]:
    return typer.main.get_command(app).commands  # type: ignore[attr-defined]


def _version(asked: bool) -> None:
    if asked:
        terminal.show(f"vitexport {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = switch("--version", "Print the version.", callback=_version),
    verbose: int = options.VERBOSE,
    quiet: bool = options.QUIET,
) -> None:
    """Take a vision transformer from PyTorch to checked ONNX, INT8 and TensorRT."""
    terminal.set_verbosity(verbose, quiet)


def main(arguments: list[str] | None = None) -> None:
    terminal.open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupting(), _reporting():
            sys.exit(_run(arguments))
    except Exception as error:
        if (known := _explained(error)) is None:
            raise
        complain(f"Error: {known.cause}")
        complain(known.fix)
        sys.exit(known.exit_code)


def _explained(error: Exception) -> VitexportError | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, VitexportError):
        return error
    if isinstance(error, MemoryError):
        return MachineError(
            "This machine ran out of memory.", "Close other programs, or use a smaller model."
        )
    if isinstance(error, OSError):
        cause = f"Cannot use {error.filename or 'a file'}: {first_line(error)}."
        if error.errno in DISK_FULL:
            return MachineError(cause, "Free some disk space.")
        return InputError(cause, "Check it and try again.")
    if package := _package_that_failed(error):
        return MachineError(f"{package} cannot be imported ({first_line(error)}).", "Reinstall it with pip.")
    return None


def _run(arguments: list[str] | None) -> int:
    try:
        return app(arguments, prog_name="vitexport", standalone_mode=False) or 0
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # Typer would call it a failure.
            return terminal.KILLED_BY_SIGPIPE
        raise
    except typer.Abort as error:  # What Typer makes of an EOFError.
        raise InputError("A file ends too early.", "Copy it again.") from error
    except Exception as error:
        # A usage error, whose class is Click's or Typer's own by version. It may repeat a camera's address.
        if not (hasattr(error, "format_message") and hasattr(error, "show")):
            raise
        error.show(text := io.StringIO())
        for line in text.getvalue().splitlines():
            complain(line)
        return InputError.exit_code
    finally:
        terminal.flush()


def _package_that_failed(error: Exception) -> str | None:
    """A broken install can raise anything, but it does so while its module is being run."""
    importing = (
        frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"
    )
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in importing]
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    others = (each for each in (missing, *reversed(packages)) if each not in sys.stdlib_module_names)
    return next((each for each in others if each and each != "vitexport"), None)


@contextmanager
def _reporting() -> Iterator[None]:
    with ExitStack() as stack:
        os.environ[errors.SPELL_AS_FLAGS] = "1"
        stack.callback(os.environ.pop, errors.SPELL_AS_FLAGS, None)
        stack.enter_context(terminal.logging_to_stderr())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", VitexportWarning)
        note_once = lru_cache(_NOTES_REMEMBERED)(terminal.note)  # Calibration reads each file many times.
        warnings.showwarning = lambda message, *_, **__: note_once(f"Note: {message}")
        if sys.stderr.isatty() and Bars.can_be_drawn():
            stack.callback((bars := Bars()).stop)
            stack.enter_context(progress.listening(bars))
        try:
            yield
        except Exception:
            _log.debug("The command failed here:", exc_info=True)
            raise
