"""What can go wrong. Each error names a cause and a fix, and its class is its exit code."""

import errno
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

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TELEMETRY_OPT_OUTS = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
"""Both report their use over the network, unless this is set before they are imported."""
IN_PASSWORD = r"(?!@[\w.:-]+/[^?@\s]*\?[\w-]+=|(?<=:)\d+(?:/[^?@\s]*)?\?[\w-]+=)"
"""A URL's password does not begin at a port, or go on past a host, that a query follows."""
_URL_PASSWORD = re.compile(
    rf"""(\w:/+[^\s:/]*:)(?:(?!\s|\d+[/\s])(?:{IN_PASSWORD}(?!['"] | \S*://).)*|(?:{IN_PASSWORD}\S)*)(?=@)"""
)
"""Greedy, since people do leave an @, a slash or a space in one unescaped. A path turns // into /.

It crosses no space after what looks like a port, and none that ends a quotation or starts another address.
"""
_ADDRESS = re.compile(r"\b[a-z][a-z\d+.-]+:/\S+", re.IGNORECASE)
_IN_QUERY = re.compile(r"""(?<=[?&;])([^=?&;]+=)([^&]+?)(?=&|['")]+[.,:]?$|$)""")
_HARMLESS = re.compile(
    r"(user(name)?|usr|loginuse|action|cam(era)?|chn|channel|(sub)?(stream|type)|profile|mode|codec|format"
    r"|size|res(olution)?|width|height|quality|fps|(frame|bit)?rate|flip|latency|timeout)=",
    re.IGNORECASE,
)
"""Cameras have too many names for a password to list, so every other key of a query is taken for one."""
_VALUE = r"""=)("[^"]*"|'[^']*'|[^&\s]+)"""
_NAMED_SECRET = re.compile(rf"((?:pas\w*|ps?wd?|token|secret|key|sig\w*|auth\w*){_VALUE}", re.IGNORECASE)
_NAMED_PASSWORD = re.compile(rf"((?:passw(?:or)?d|passphrase|user-pw|proxy-pw){_VALUE}", re.IGNORECASE)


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
    text = _NAMED_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***", text))
    text = re.sub(r"\bgst:.*=.*", lambda found: _NAMED_SECRET.sub(r"\1***", found[0]), text)
    return _ADDRESS.sub(lambda found: split_secrets(found[0])[0], text)


def split_secrets(address: str) -> tuple[str, list[str]]:
    """An address without the secrets that follow an = in it, and those secrets."""
    secrets = []

    def hide(found: re.Match[str]) -> str:
        secrets.append(found[2].strip("\"'"))
        return f"{found[1]}***"

    def hide_unless_harmless(found: re.Match[str]) -> str:
        # A number of one or two digits is a channel, which tells two cameras apart.
        return found[0] if _HARMLESS.fullmatch(found[1]) or re.fullmatch(r"\d\d?", found[2]) else hide(found)

    return _NAMED_SECRET.sub(hide, _IN_QUERY.sub(hide_unless_harmless, address)), secrets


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
