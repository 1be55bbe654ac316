"""Writing ONNX's protobuf by hand, since a board has no ONNX library. The field numbers are onnx.proto's."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

VARINT, BYTES, FIXED_32 = 0, 2, 5
GRAPH, NODE, OUTPUT, OP_TYPE, ATTRIBUTE = 7, 1, 12, 4, 5
NAME, STRING = 1, 4
TYPES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7, "float16": 10}

_FLOAT, _INT, _INTS, _TYPE = 2, 3, 8, 20
"""An attribute's fields. The number of its type is one less than that of its value's field."""
_IR_VERSION, _OPSET = 9, 20


class End(Protocol):
    """An input or an output."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def max_batch(self) -> int | None: ...


class Writer:
    """A small graph, node by node. A value is known by its name."""

    def __init__(self) -> None:
        self._fields: list[bytes] = []

    def op(self, op_type: str, *inputs: str | NDArray[Any], name: str = "", **attributes: Any) -> str:
        """An array becomes a constant. `name` is for an output of the graph."""
        return self.outputs(op_type, [name], *inputs, **attributes)[0]

    def outputs(
        self, op_type: str, names: Sequence[str], *inputs: str | NDArray[Any], **attributes: Any
    ) -> list[str]:
        operands = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        own = f"{op_type}_{len(self._fields)}"
        results = [each or f"{own}_{place}" for place, each in enumerate(names)]
        texts = _texts(1, operands), _texts(2, results), _texts(3, [own]), _texts(OP_TYPE, [op_type])
        self._fields.append(
            delimited(NODE, b"".join([*texts, *map(attribute, attributes, attributes.values())]))
        )
        return results

    def cast(self, value: str, dtype: str, name: str = "") -> str:
        return self.op("Cast", value, name=name, to=TYPES[dtype])

    def reshape(self, value: str, *shape: int) -> str:
        return self.op("Reshape", value, integers(*shape))

    def slice(self, value: str, axis: int, start: int, stop: int) -> str:
        return self.op("Slice", value, *map(integers, (start, stop, axis)))

    def model(self, inputs: Iterable[End], outputs: Iterable[End]) -> bytes:
        ends = [*(_end(11, each) for each in inputs), *(_end(OUTPUT, each) for each in outputs)]
        graph = b"".join([*self._fields, _texts(2, ["vitexport"]), *ends])
        return _number(1, _IR_VERSION) + delimited(GRAPH, graph) + delimited(8, _number(2, _OPSET))

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"constant_{len(self._fields)}"
        about = b"".join(_number(1, side) for side in values.shape) + _number(2, TYPES[values.dtype.name])
        self._fields.append(delimited(5, about + _texts(8, [name]) + delimited(9, values.tobytes())))
        return name


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def attribute(name: str, value: str | float | Sequence[int]) -> bytes:
    if isinstance(value, str):
        number, field = STRING, _texts(STRING, [value])
    elif isinstance(value, int):
        number, field = _INT, _number(_INT, value)
    elif isinstance(value, float):
        number, field = _FLOAT, _key(_FLOAT, FIXED_32) + struct.pack("<f", value)
    else:
        number, field = _INTS, b"".join(_number(_INTS, each) for each in value)
    return delimited(ATTRIBUTE, _texts(NAME, [name]) + field + _number(_TYPE, number - 1))


def delimited(number: int, content: bytes) -> bytes:
    return _key(number, BYTES) + _varint(len(content)) + content


def _end(number: int, end: End) -> bytes:
    sides = [_number(1, side) for side in end.shape]
    sides[0] = _texts(2, ["batch"]) if end.max_batch else sides[0]
    tensor = _number(1, TYPES[end.dtype]) + delimited(2, b"".join(delimited(1, side) for side in sides))
    return delimited(number, _texts(NAME, [end.name]) + delimited(2, delimited(1, tensor)))


def _texts(number: int, texts: Iterable[str]) -> bytes:
    return b"".join(delimited(number, each.encode()) for each in texts)


def _number(number: int, value: int) -> bytes:
    return _key(number, VARINT) + _varint(value % (1 << 64))


def _key(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
