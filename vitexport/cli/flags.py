"""The library's messages name Python's keywords and calls, in backticks. Here they become flags."""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vitexport.bundle.records import Step

_RENAMED_COMMANDS = {
    "export": "onnx",
    "build_engine": "trt",
    "list_models": "models",
    "check_pack": "check-pack",
}
_RENAMED_FLAGS = {"output": "-o", "target": "--for"}
_SEPARATORS = {"size": "x", "batch": ":"}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CODE = rf"""(?<![^\s(])`(?P<code>[a-z]\w*(?:[=(](?:{_QUOTED}|[^`'"])*)?)`(?=[.,:;?)]*(?:\s|$))"""


def with_flags(message: str, paths: Iterable[str] = ()) -> str:
    """`calib=DIR` becomes --calib DIR, and `doctor()` vitexport doctor. Any other text stays as it is.

    So do the user's `paths`, even one that looks like such code.
    """
    names = {name for path in paths for name in PurePath(path).parts if "`" in name}
    pattern = "|".join([*map(re.escape, sorted(names, key=len, reverse=True)), _CODE])
    return re.sub(pattern, lambda found: (found["code"] and _respelled(found["code"])) or found[0], message)


def command_of(step: "Step", bundle: PurePath) -> str:
    """As it is typed in a shell."""
    place = f"./{bundle}" if str(bundle).startswith("-") else str(bundle)
    arguments, output = ([place], {}) if step.model is None else ([step.model], {"output": place})
    return " ".join(_call(step.function, arguments, step.options | output))


def _respelled(code: str) -> str | None:
    try:
        match ast.parse(f"_({code})", mode="eval").body:
            case ast.Call(args=[ast.Call(func=ast.Name(name)) as call], keywords=[]):
                words = list(_call(name, map(_value, call.args), _keywords(call)))
            case ast.Call(args=[ast.Name(name)], keywords=[]):
                words = [_flag(name)]
            case ast.Call(args=[]) as call:
                words = list(_options(_keywords(call)))
            case _:
                return None
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return None
    is_known = all(word in commands_and_flags() for word in words if isinstance(word, _Name))
    return " ".join(words) if is_known else None


class _Name(str):
    """Of a command or a flag, and not a value."""


def _call(function: str, arguments: Iterable[object], keywords: Mapping[str, object]) -> Iterator[str]:
    command = _Name(_RENAMED_COMMANDS.get(function, function))
    yield from ("vitexport", command, *map(_typed, arguments), *_options(keywords, command))


def _options(keywords: Mapping[str, object], command: str | None = None) -> Iterator[str]:
    for name, value in keywords.items():
        if (command, name) == ("trt", "precision"):
            yield _flag(str(value))
        elif isinstance(value, bool):
            yield _flag(name if value else f"no_{name}")
        else:
            yield from (_flag(name), _typed(value, _SEPARATORS.get(name, ",")))


def _keywords(call: ast.Call) -> dict[str, object]:
    return {str(each.arg): _value(each.value) for each in call.keywords}


def _value(node: ast.expr) -> object:
    """A bare name, such as DIR, is a placeholder."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def _typed(value: object, separator: str = ",") -> str:
    return shlex.quote(separator.join(map(str, value)) if isinstance(value, tuple | list) else str(value))


def _flag(keyword: str) -> str:
    return _Name(shlex.quote(_RENAMED_FLAGS.get(keyword) or f"--{keyword.replace('_', '-')}"))


@cache
def commands_and_flags() -> frozenset[str]:
    from vitexport.cli.app import commands

    options = [each for command in commands().values() for each in command.params]
    flags = [flag for each in options for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")]
    return frozenset([*commands(), *flags])
