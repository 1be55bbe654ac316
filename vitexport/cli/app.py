"""The `vitexport` command: errors become one message and an exit code, and caveats become notes."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Annotated

import typer

from vitexport import __version__, progress
from vitexport.cli import bench, check, doctor, inspect, models, onnx, pack, predict, quantize, trt, tune
from vitexport.cli.signals import interrupting
from vitexport.cli.terminal import KILLED_BY_SIGPIPE, Bars, complain, flush, note, open_closed_streams, show
from vitexport.cli.verbosity import Quiet, Verbose, logging_to_stderr, set_verbosity, with_verbosity
from vitexport.errors import DISK_FULL, InputError, MachineError, VitexportError, VitexportWarning, first_line

_log = logging.getLogger(__name__)

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
for command in (
    models.models,
    onnx.onnx,
    quantize.quantize,
    tune.tune,
    trt.trt,
    predict.predict,
    check.check,
    bench.bench,
    inspect.inspect,
    pack.pack,
    doctor.doctor,
):
    app.command()(with_verbosity(command))


def _show_version(asked: bool) -> None:
    if asked:
        show(f"vitexport {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    verbose: Verbose = 0,
    quiet: Quiet = False,
) -> None:
    """Take a vision transformer from PyTorch to checked ONNX, INT8 and TensorRT."""
    set_verbosity(verbose, quiet)


def main(arguments: list[str] | None = None) -> None:
    open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupting(), _reporting():
            sys.exit(_run(arguments))
    except VitexportError as error:
        _fail(error)
    except MemoryError:
        _fail(
            MachineError("This machine ran out of memory.", "Close other programs, or use a smaller model.")
        )
    except OSError as error:
        cause = f"Cannot use {error.filename or 'a file'}: {first_line(error)}."
        if error.errno in DISK_FULL:
            _fail(MachineError(cause, "Free some disk space."))
        _fail(InputError(cause, "Check it and try again."))
    except Exception as error:
        if (package := _package_that_failed(error)) is None:
            raise
        _fail(MachineError(f"{package} cannot be imported ({first_line(error)}).", "Reinstall it with pip."))


def _run(arguments: list[str] | None) -> int:
    try:
        return app(arguments, prog_name="vitexport", standalone_mode=False) or 0
    except SystemExit as error:
        if isinstance(error.__context__, BrokenPipeError):  # Typer would call it a failure.
            return KILLED_BY_SIGPIPE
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
        flush()


def _package_that_failed(error: Exception) -> str | None:
    """A broken install can raise anything, but it does so while its module is being run."""
    importing = (
        frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"
    )
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in importing]
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    others = (each for each in (missing, *reversed(packages)) if each not in sys.stdlib_module_names)
    return next((each for each in others if each and each != "vitexport"), None)


def _fail(error: VitexportError) -> None:
    complain(f"Error: {error.cause}")
    complain(error.fix)
    sys.exit(error.exit_code)


@contextmanager
def _reporting() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(logging_to_stderr())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", VitexportWarning)
        note_once = cache(note)  # Calibration reads each file many times.
        warnings.showwarning = lambda message, *_, **__: note_once(f"Note: {message}")
        if sys.stderr.isatty() and Bars.can_be_drawn():
            bars = Bars()
            stack.callback(bars.stop)
            stack.enter_context(progress.listening(bars))
        try:
            yield
        except Exception:
            _log.debug("The command failed here:", exc_info=True)
            raise
