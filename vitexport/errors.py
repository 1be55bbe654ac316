"""What can go wrong. Each error names a cause and a fix, and its class is its exit code.

A message names options as Python does, in backticks: `calib=DIR`, `int8=True`, `size`, or a whole call such
as `build_engine('exports/vit', precision='fp16')`. The CLI respells those as its flags and commands.
"""

import errno
import inspect
import traceback
import warnings
from collections.abc import Sequence
from itertools import takewhile

from vitexport.redaction import without_url_passwords

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class VitexportError(Exception):
    """The base of every error that vitexport raises on purpose."""

    exit_code = 2

    def __init__(self, cause: str, fix: str) -> None:
        cause, fix = without_url_passwords(cause), without_url_passwords(fix)
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


class GateError(VitexportError):
    """A stage drifted too far from PyTorch, or could not be built as asked."""

    exit_code = 1


class InputError(VitexportError):
    """A file, a name or an option is wrong."""

    exit_code = 2


class MachineError(VitexportError):
    """This machine lacks something: an extra, TensorRT, a GPU, the network, disk space."""

    exit_code = 3


class VitexportWarning(UserWarning):
    """A caveat on a result that was still produced."""


def warn(message: str) -> None:
    """Attributed to the caller's own line, however deep in the package it arises."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = takewhile(
        lambda frame: str(frame.f_globals.get("__name__")).startswith(("vitexport.", "contextlib")), frames
    )
    warnings.warn(message, VitexportWarning, stacklevel=1 + sum(1 for _ in inside))


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    text = getattr(error, "strerror", None) or str(error)
    return (text.strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def unwritable(path: object, error: OSError, option: str) -> VitexportError:
    cause = f"Cannot write {path}: {first_line(error)}."
    if error.errno in DISK_FULL:
        return MachineError(cause, "Free some disk space.")
    return InputError(cause, f"Choose another place with `{option}`.")


def require_choice(what: str, given: object, choices: Sequence[str]) -> None:
    if given not in choices:
        raise InputError(f"There is no {what} {given!r}.", f"Choose from {', '.join(choices)}.")
