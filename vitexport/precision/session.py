"""Running a graph in memory, to read, measure, disturb or round its intermediate tensors."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from vitexport.backends.cpu import create_session
from vitexport.bundle import Floats, Tensors
from vitexport.graph import editing, files
from vitexport.graph.editing import FP16, FP32, Emitter, constant
from vitexport.precision.integer_products import integer_sums_are_exact, multiply_in_integers

STEEP_NEAR_ZERO = {"Div": 1, "Log": 0, "Sqrt": 0, "Reciprocal": 0}
"""With the slot of that argument."""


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


class Perturbed:
    """A model that runs with errors added to some of its tensors, for all their readers."""

    def __init__(
        self, model: ir.Model, names: Iterable[str], exposed: Iterable[str] = (), threads: int | None = None
    ) -> None:
        copy = model.clone()
        values, self._no_errors = values_by_name(copy), dict[str, Floats]()
        for name in names:
            value, rank = values[name], len(editing.dims(values[name]))
            copy.graph.inputs.append(error := ir.val(f"{name}/error", value.dtype, [None] * rank))
            self._no_errors[f"{name}/error"] = np.zeros([1] * rank, np.float32)
            readers, perturbed = list(value.uses()), Emitter.after(value).op("Add", value, error)
            for reader, slot in readers:
                reader.replace_input_with(slot, perturbed)
            for place, output in enumerate(copy.graph.outputs):
                if output is value:
                    perturbed.type, copy.graph.outputs[place] = value.type, perturbed
        self._outputs = [each.name for each in copy.graph.outputs]
        self._session = open_session(exposing(copy, exposed), threads)

    def run(self, batch: Tensors, errors: Tensors | None = None, exposed: Sequence[str] = ()) -> list[Floats]:
        """The model's outputs, or else those of the exposed tensors that are named."""
        feeds = {f"{name}/error": each for name, each in (errors or {}).items()}
        return self._session.run(exposed or self._outputs, {**batch, **self._no_errors, **feeds})


def squared_change(outputs: Sequence[Floats], reference: Sequence[Floats]) -> float:
    """The mean square. Of several outputs, each counts in proportion to its own variance, and indices not."""
    total = 0.0
    for got, wanted in zip(outputs, reference, strict=True):
        if wanted.dtype.kind != "f":
            continue
        scale = float(wanted.var() or 1) if len(reference) > 1 else 1.0
        total += float(np.square(got - wanted, dtype=np.float64).mean()) / scale
    return math.inf if math.isnan(total) else total


@dataclass(frozen=True)
class Range:
    smallest: float
    """Of its magnitudes. It is left at 0 unless an operator that is steep near zero reads it."""
    peak: float


def measure_ranges(model: ir.Model, batches: Iterable[Tensors]) -> dict[str, Range]:
    """By name, for every float tensor that a node makes, and every float constant."""
    copy = model.clone()
    copy.graph.outputs.clear()
    steep = {node.inputs[STEEP_NEAR_ZERO[node.op_type]] for node in editing.nodes(copy, *STEEP_NEAR_ZERO)}
    measured = [value for node in copy.graph for value in node.outputs if value.dtype == FP32]
    for value in measured:
        # Reduced inside the graph, so that no more than a few tensors are alive at once.
        emit = Emitter.after(value)
        source = emit.op("Abs", value) if value in steep else value
        for reduction in ("ReduceMin", "ReduceMax"):
            extreme = emit.op(reduction, source, keepdims=0)
            extreme.type, extreme.shape = value.type, ir.Shape([])
            copy.graph.outputs.append(extreme)

    session = open_session(copy, optimize=False)
    extremes = np.reshape([session.run(None, batch) for batch in batches], (-1, len(measured), 2))
    lows, highs = extremes[..., 0].min(axis=0), extremes[..., 1].max(axis=0)
    ranges = {
        str(value.name): Range(low if value in steep else 0, peak)
        for value, low, peak in zip(measured, lows.tolist(), np.maximum(-lows, highs).tolist(), strict=True)
    }
    for name, value in model.graph.initializers.items():
        if value.dtype == FP32 and (array := np.abs(np.asarray(editing.constant(value)))).size:
            ranges[name] = Range(float(array.min()), float(array.max()))
    return ranges


def open_rounding_session(path: Path, threads: int | None = None) -> Any:
    """An FP16 or Q/DQ file on a CPU, with the rounding that a GPU would do."""
    model = ir.load(path)  # In its own opset.
    if integer_sums_are_exact():
        multiply_in_integers(model)
    fold_weight_quantizers(model)
    round_fp16(model)
    return open_session(model, threads, optimize=False)


def round_fp16(model: ir.Model) -> None:
    """In place, it becomes an FP32 graph that rounds each FP16 tensor as it is made.

    ONNX Runtime computes most FP16 operators in FP32 and drops the casts between them, so a file that
    overflows on a GPU would pass there.
    """
    for value in model.graph.initializers.values():
        if value.dtype == FP16:
            value.const_value = ir.Tensor(np.asarray(constant(value), np.float32), name=value.name)
            value.type = ir.TensorType(FP32)
    for value in model.graph.inputs:  # Token reuse's state, which was rounded as it was made.
        value.type = ir.TensorType(FP32) if value.dtype == FP16 else value.type
    halves = [(node, each) for node in model.graph for each in node.outputs if each.dtype == FP16]
    for node, value in halves:
        value.type = ir.TensorType(FP32)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", FP32)
        readers, emit = list(value.uses()), Emitter.after(value)
        rounded = emit.op("Cast", emit.op("Cast", value, to=FP16), to=FP32)
        for reader, slot in readers:
            reader.replace_input_with(slot, rounded)


def fold_weight_quantizers(model: ir.Model) -> None:
    """Do once what would otherwise be done to every weight on every run."""
    for dequantize in editing.nodes(model, "DequantizeLinear"):
        quantize = editing.producer(editing.operand(dequantize), "QuantizeLinear")
        if (weight := constant((quantize or dequantize).inputs[0])) is None:
            continue
        shape = [-1 if axis == dequantize.attributes.get_int("axis", 1) else 1 for axis in range(weight.ndim)]
        levels, back = weight.astype(np.float32), np.asarray(constant(dequantize.inputs[1]))
        if quantize:  # As earlier releases stored INT8's weights.
            into = np.asarray(constant(quantize.inputs[1]), np.float32)
            levels = np.rint(levels / into.reshape(shape)).clip(-128, 127)
        folded = levels * back.astype(np.float32).reshape(shape)
        editing.replace(dequantize.outputs[0], Emitter(dequantize).constant(folded, "folded", back.dtype))
    editing.tidy(model)
