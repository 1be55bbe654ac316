"""The Open Inference Protocol's messages, with Triton's extensions for binary data and classification."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from vitexport.bundle.outputs import Array
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.records import TensorSpec, first_fault
from vitexport.errors import GateError, InputError, first_line
from vitexport.serving.http.replies import json_with
from vitexport.serving.triton import DATATYPES, JSON_LENGTH
from vitexport.tasks.task import Task

_FOLLOW_THE_PROTOCOL = "Send an inference request of the Open Inference Protocol."
_SEND_A_BATCH = "Send a preprocessed batch. An image file goes to POST /predict."
_OTHER_ITEMS, _OTHER_BYTES = 10_000, 5_000_000
"""Of a request, beside its tensor."""
_LONGEST_NUMBER = len("-1.1754943508222875e-38,")
_WRITTEN_AT_ONCE = 1 << 12


class _Parameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = 0
    shared_memory_region: str | None = None


class _Output(BaseModel):
    name: str = Field(max_length=200)
    parameters: _Parameters = Field(default_factory=_Parameters)


class _Input(_Output):
    shape: list[int] = Field(max_length=8)
    datatype: str = Field(max_length=20)
    data: Any = None


class InferRequest(BaseModel):
    id: str | None = Field(None, max_length=10_000)
    parameters: _Parameters = Field(default_factory=_Parameters)
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = Field(None, max_length=256)


def reading_bytes(body: bytes, json_length: str | None, task: Task) -> int:
    """The most memory that `read_request` takes. Parsed, JSON can be thirty times its size."""
    length, takes = _json_length(body, json_length), task.manifest.input
    values, lists, objects, quotes = (body.count(each, 0, length) for each in (b",", b"[", b"{", b'"'))
    most = takes.batches[-1] * math.prod(takes.shape[1:])
    # Other threads would also stand still while millions of them were made.
    if max(values, lists // 2) > most + _OTHER_ITEMS or max(objects, quotes) > _OTHER_ITEMS:
        raise InputError(
            f"The request has more in it than the {most:,} numbers of the model's largest batch.",
            _SEND_A_BATCH,
        )
    # One wide character makes each of a string's four bytes long.
    is_narrow = body.find(b"\\u", 0, length) < 0 and body[:length].isascii()
    return (
        (3 if is_narrow else 10) * length
        + 64 * values
        + 160 * lists
        + 2 * (len(body) - length)
        + _OTHER_BYTES
    )


def _json_length(body: bytes, stated: str | None) -> int:
    try:
        return len(body) if stated is None else min(max(int(stated), 0), len(body))
    except ValueError as error:
        raise InputError(f"{JSON_LENGTH} is not a number.", _FOLLOW_THE_PROTOCOL) from error


def read_request(body: bytes, json_length: str | None, task: Task) -> tuple[InferRequest, Pixels]:
    length = _json_length(body, json_length)
    try:
        # Each call of a Python function lets other threads run. The parser itself never does.
        content = json.loads(
            body[:length], parse_float=lambda text: float(text), parse_int=lambda text: int(text)
        )
        request = InferRequest.model_validate(content)
    except ValidationError as error:
        raise InputError(f"The request is wrong at {first_fault(error)}.", _FOLLOW_THE_PROTOCOL) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not JSON: {first_line(error)}.", _FOLLOW_THE_PROTOCOL) from error
    if any(each.parameters.shared_memory_region for each in (*request.inputs, *(request.outputs or ()))):
        raise InputError("This server opens no shared memory.", "Send the tensors in the request.")
    known, asked = [each.name for each in task.layout.outputs], [each.name for each in request.outputs or ()]
    if len(set(asked) & set(known)) != len(asked):
        raise InputError(f"The model's outputs are {', '.join(known)}.", "Ask for some of those, each once.")
    (given,) = request.inputs
    batch = _values(given, memoryview(body)[length:], task.manifest.input)
    given.data = None
    return request, batch


def _values(given: _Input, binary: memoryview, takes: TensorSpec) -> Pixels:
    datatype, largest = DATATYPES[takes.dtype], takes.batches[-1]
    fits = tuple(given.shape[1:]) == takes.shape[1:] and 1 <= given.shape[0] <= largest
    if (given.name, given.datatype, fits) != (takes.name, datatype, True):
        raise InputError(
            f"The model takes {takes.name!r} as {datatype} of shape {[-1, *takes.shape[1:]]}, "
            f"in batches of up to {largest}. This is {given.name!r} as {given.datatype} of {given.shape}.",
            _SEND_A_BATCH,
        )
    count, dtype = math.prod(given.shape), np.dtype(takes.dtype).newbyteorder("<")
    if given.parameters.binary_data_size is not None:
        if not given.parameters.binary_data_size == len(binary) == count * dtype.itemsize:
            raise InputError(
                f"That shape is {count * dtype.itemsize:,} bytes, and {len(binary):,} follow the JSON.",
                f"Check binary_data_size and {JSON_LENGTH}.",
            )
        values = np.frombuffer(binary, dtype).copy()  # Or it would keep the JSON too.
    else:
        values = _from_list(given.data, count, dtype)
    if not np.isfinite(values).all():
        raise InputError("The input has NaN or infinity.", "Check its preprocessing.")
    return values.reshape(given.shape)


def _from_list(data: Any, count: int, dtype: np.dtype[Any]) -> Array:
    problem = InputError(
        f"The input's data is not {count:,} numbers of {dtype.name}.", "Check it and its shape."
    )
    try:
        exact = np.array(data, np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        raise problem from error
    with np.errstate(invalid="ignore", over="ignore"):
        values = exact.astype(dtype)
    if exact.size != count or (dtype.kind == "u" and (values != exact).any()):
        raise problem
    return values


def replying_bytes(request: InferRequest, batch: Pixels, task: Task) -> int:
    """The most memory from the batch to its reply."""
    sizes = {each.name: math.prod(each.shape) for each in task.layout.outputs}
    line = 200 + 40 * max(map(len, task.manifest.labels or [""]))
    total = 4 * 4 * task.layout.width
    for asked, is_binary in _asked(request, task):
        size = sizes[asked.name]
        if count := asked.parameters.classification:
            total += 16 * size + line * min(count, size)
        else:
            total += size * (4 if is_binary else _LONGEST_NUMBER)
    return len(batch) * total + 2 * batch.nbytes + _OTHER_BYTES


def write_reply(
    request: InferRequest, rows: Sequence[Floats], task: Task, about: dict[str, str]
) -> tuple[list[bytes], list[bytes]]:
    """The JSON, and the binary data that follows it."""
    if not all(np.isfinite(row).all() for row in rows):
        raise GateError(
            "The model gave NaN or infinity.", "Check the input's preprocessing, or serve more precision."
        )
    found, outputs, blocks = task.layout.split(np.stack(rows)), [], []
    for asked, is_binary in _asked(request, task):
        values, count = found[asked.name], asked.parameters.classification
        texts = _classified(values, count, task) if count else None
        output: dict[str, Any] = {
            "name": asked.name,
            "datatype": "BYTES" if texts else "FP32",
            "shape": (len(values), len(texts) // len(values)) if texts else values.shape,
        }
        if is_binary:
            blocks.append(b"".join(map(_prefixed, texts)) if texts else np.asarray(values, "<f4").tobytes())
            output["parameters"] = {"binary_data_size": len(blocks[-1])}
        data = {} if is_binary else {"data": list(_as_list(texts or values.ravel()))}
        outputs += [b",", *json_with(output, data)]
    return json_with({**about, "id": request.id}, {"outputs": [b"[", *outputs[1:], b"]"]}), blocks


def _asked(request: InferRequest, task: Task) -> Iterator[tuple[_Output, bool]]:
    """Each output, and whether it is wanted in binary."""
    for asked in request.outputs or [_Output(name=each.name) for each in task.layout.outputs]:
        own = asked.parameters.binary_data
        yield asked, request.parameters.binary_data_output if own is None else own


def _as_list(items: list[str] | Array) -> Iterator[bytes]:
    """In JSON, a few at a time: a mask's logits would take gigabytes as Python's floats."""
    yield b"["
    for start in range(0, len(items), _WRITTEN_AT_ONCE):
        some = items[start : start + _WRITTEN_AT_ONCE]
        text = json.dumps(some if isinstance(some, list) else some.tolist(), separators=(",", ":"))
        yield b"," * bool(start) + text[1:-1].encode()
    yield b"]"


def _classified(values: Floats, count: int, task: Task) -> list[str]:
    """Each sample's largest values, as value:index:label."""
    labels = task.manifest.labels if task.ranks_classes else None
    return [
        f"{row[index]:f}:{index}" + (f":{labels[index]}" if labels else "")
        for row in values.reshape(len(values), -1)
        for index in np.argsort(-row, kind="stable")[:count].tolist()
    ]


def _prefixed(text: str) -> bytes:
    return struct.pack("<I", len(content := text.encode())) + content
