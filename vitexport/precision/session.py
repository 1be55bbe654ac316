"""Running a graph that exists only in memory, and reading its intermediate outputs."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from vitexport.backends.cpu import create_session
from vitexport.bundle.reading import Floats
from vitexport.graph import editing, files


def open_session(model: ir.Model, threads: int | None = None, *, optimize: bool = True) -> Any:
    # Through a file: serializing in memory would copy all the weights twice, and stop at 2 GB.
    with tempfile.TemporaryDirectory(prefix="vitexport-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        files.save(model, path, external=True)
        return create_session(path, threads, optimize=optimize)


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    made = (value for node in model.graph for value in node.outputs)
    return {str(value.name): value for value in (*model.graph.inputs, *made)}


def exposing(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy that also returns these tensors. It shares the weights."""
    copy = model.clone()
    values = values_by_name(copy)
    wanted = (values[name] for name in dict.fromkeys(names))
    copy.graph.outputs.extend([value for value in wanted if not value.is_graph_output()])
    return copy


def with_error_inputs(model: ir.Model, names: Iterable[str], results: int) -> ir.Model:
    """In place. The input `error_input(name)` is added to each of these tensors, for all its readers.

    Of the outputs, only so many are readers: the model's own `results`, and not those that are exposed.
    """
    values = values_by_name(model)
    for name in names:
        value = values[name]
        shape = ir.Shape([None] * len(editing.dims(value)))
        model.graph.inputs.append(error := ir.Value(name=error_input(name), type=value.type, shape=shape))
        readers, source = list(value.uses()), value.producer()
        assert source is not None
        perturbed = editing.Emitter(source, after=True).op("Add", value, error)
        for reader, slot in readers:
            reader.replace_input_with(slot, perturbed)
        for place, output in enumerate(model.graph.outputs[:results]):
            if output is value:
                perturbed.type, model.graph.outputs[place] = value.type, perturbed
    return model


def error_input(name: str) -> str:
    return f"{name}/error"


def squared_change(outputs: Sequence[Floats], reference: Sequence[Floats]) -> float:
    """The mean square. Of several outputs, each counts in proportion to its own variance, and indices not."""
    total = 0.0
    for got, wanted in zip(outputs, reference, strict=True):
        if wanted.dtype.kind != "f":
            continue
        scale = float(wanted.var() or 1) if len(reference) > 1 else 1.0
        total += float(np.square(got - wanted, dtype=np.float64).mean()) / scale
    return math.inf if math.isnan(total) else total
