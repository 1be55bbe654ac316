"""Small edits of an ONNX file: an earlier release's attributes as TensorRT needs them, or one output less.

A board has no ONNX library, so this edits the protobuf itself. All else in the file stays byte for byte.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vitexport.importers import respell
from vitexport.onnx_bytes import (
    ATTRIBUTE,
    BYTES,
    FIXED_32,
    GRAPH,
    NAME,
    NODE,
    OP_TYPE,
    OUTPUT,
    STRING,
    VARINT,
    attribute,
    delimited,
)
from vitexport.targets import OLDEST

_FIXED_SIZES = {1: 8, FIXED_32: 4}

Edit = Callable[[memoryview], bytes | None]
"""From a message to its new form, or to None if it stays."""


class _Field(NamedTuple):
    number: int
    content: memoryview
    whole: memoryview


def without_output(model: bytes, name: str) -> bytes:
    """The nodes that made it stay, and a parser drops them."""

    def edit(graph: memoryview) -> bytes:
        is_kept = (it for it in _fields(graph) if it.number != OUTPUT or _text(it.content, NAME) != name)
        return b"".join(each.whole for each in is_kept)

    return _with_each(memoryview(model), GRAPH, edit) or model


def respelled(onnx_file: Path, *, keep_valid: bool = False) -> bytes | None:
    """None where the file is right as it is. Without `keep_valid`, the result is for TensorRT alone."""
    model, edit = memoryview(onnx_file.read_bytes()), partial(_respelled_node, keep_valid=keep_valid)
    return _with_each(model, GRAPH, lambda graph: _with_each(graph, NODE, edit))


def _respelled_node(node: memoryview, *, keep_valid: bool) -> bytes | None:
    importer = OLDEST.importers.get(_text(node, OP_TYPE) or "")
    if importer is None or not (importer.spellings or importer.old_names):
        return None
    fields = list(_fields(node))
    attributes = {str(_text(each.content, NAME)): each for each in fields if each.number == ATTRIBUTE}
    # Only a text is ever replaced, so of any other value it is enough that it is there.
    stated = {name: _text(each.content, STRING) or "" for name, each in attributes.items()}
    changes = respell(importer.spellings, stated) | respell({} if keep_valid else importer.old_names, stated)
    if not changes:
        return None
    kept = [each.whole for each in fields if each.number != ATTRIBUTE]
    kept += [each.whole for name, each in attributes.items() if name not in changes]
    return b"".join([*kept, *(attribute(name, new) for name, new in changes.items() if new is not None)])


def _with_each(message: memoryview, number: int, edit: Edit) -> bytes | None:
    edits = [(each, edit(each.content) if each.number == number else None) for each in _fields(message)]
    if all(new is None for _, new in edits):
        return None
    return b"".join(each.whole if new is None else delimited(number, new) for each, new in edits)


def _text(message: memoryview, number: int) -> str | None:
    return next((str(each.content, "utf-8") for each in _fields(message) if each.number == number), None)


def _fields(message: memoryview) -> Iterator[_Field]:
    end = 0
    while (first := end) < len(message):
        key, start = _read_varint(message, first)
        if key & 7 == BYTES:
            size, start = _read_varint(message, start)
            end = start + size
        else:
            end = _read_varint(message, start)[1] if key & 7 == VARINT else start + _FIXED_SIZES[key & 7]
        yield _Field(key >> 3, message[start:end], message[first:end])


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    end = next(at for at in range(start, len(message)) if message[at] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[start:end])), end
