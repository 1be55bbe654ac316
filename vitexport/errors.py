"""What can go wrong. Each error names a cause and a fix, and its class is its exit code."""

import inspect
import logging
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import takewhile
from types import ModuleType

_TELEMETRY_OPT_OUTS = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
"""Both report their use over the network, unless this is set before they are imported."""
_URL_PASSWORD = re.compile(r"""(\w:/+[^\s:/]*:)(?:(?!\s|\d+[/\s])(?:(?!['"] | \S*://).)*|\S*)(?=@)""")
"""Greedy, since people do leave an @, a slash or a space in one unescaped. A path turns // into /.

It crosses no space after what looks like a port, and none that ends a quotation or starts another address.
"""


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


@contextmanager
def quiet() -> Iterator[None]:
    """Without what other libraries log and warn about their own insides."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def without_url_passwords(text: str) -> str:
    """A camera's address may be typed in the wrong place, and any message may then repeat it."""
    return _URL_PASSWORD.sub(r"\1***", text)


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    text = getattr(error, "strerror", None) or str(error)
    return (text.strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    if module in _TELEMETRY_OPT_OUTS:
        os.environ.setdefault(_TELEMETRY_OPT_OUTS[module], "1")
    try:
        return import_module(module)
    except Exception as error:  # A broken install can raise anything.
        raise MachineError(
            f"This needs {module}, which cannot be imported ({first_line(error)}).",
            f"Install it with: pip install 'vitexport[{extra}]'",
        ) from error
