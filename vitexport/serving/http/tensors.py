"""The Open Inference Protocol's messages, with Triton's extensions for binary data and classification."""

import json
import math
import struct
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from vitexport.bundle.outputs import Array
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.records import TensorSpec, first_fault
from vitexport.errors import InputError, first_line
from vitexport.serving.http.replies import as_json
from vitexport.serving.triton import DATATYPES
from vitexport.tasks.task import Task

JSON_LENGTH = "Inference-Header-Content-Length"
_FOLLOW_THE_PROTOCOL = "Send an inference request of the Open Inference Protocol."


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
    id: str | None = None
    parameters: _Parameters = Field(default_factory=_Parameters)
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = Field(None, max_length=256)


def read_request(body: bytes, json_length: str | None, task: Task) -> tuple[InferRequest, Pixels]:
    try:
        length = len(body) if json_length is None else int(json_length)
        request = InferRequest.model_validate(json.loads(body[: max(length, 0)]))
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
            "Send a preprocessed batch. An image file goes to POST /predict.",
        )
    count, dtype = math.prod(given.shape), np.dtype(takes.dtype).newbyteorder("<")
    if given.parameters.binary_data_size is not None:
        if not given.parameters.binary_data_size == len(binary) == count * dtype.itemsize:
            raise InputError(
                f"That shape is {count * dtype.itemsize:,} bytes, and {len(binary):,} follow the JSON.",
                f"Check binary_data_size and {JSON_LENGTH}.",
            )
        values = np.frombuffer(binary, dtype)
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


def write_reply(
    request: InferRequest, rows: Floats, task: Task, about: dict[str, str]
) -> tuple[bytes, bytes]:
    """The JSON, and the binary data that follows it."""
    found, outputs, blocks = task.layout.split(rows), [], []
    for asked in request.outputs or [_Output(name=name) for name in found]:
        values, count, is_binary = (
            found[asked.name],
            asked.parameters.classification,
            asked.parameters.binary_data,
        )
        texts = _classified(values, count, task) if count else None
        output: dict[str, Any] = {
            "name": asked.name,
            "datatype": "BYTES" if texts else "FP32",
            "shape": (len(values), len(texts) // len(values)) if texts else values.shape,
        }
        if request.parameters.binary_data_output if is_binary is None else is_binary:
            blocks.append(b"".join(map(_prefixed, texts)) if texts else values.astype("<f4").tobytes())
            output["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            output["data"] = texts or values.ravel().tolist()
        outputs.append(output)
    return as_json({**about, "id": request.id, "outputs": outputs}).encode(), b"".join(blocks)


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
