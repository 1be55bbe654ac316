"""A typed FP16 graph, with a Cast wherever it meets a node that stays FP32. Its ends keep their types."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir
from onnx import defs

from vitexport.bundle.graphs import Tensors
from vitexport.graph import editing
from vitexport.graph.editing import FP16, FP32, Emitter
from vitexport.precision import fp32_rules
from vitexport.precision.ranges import measure_ranges


def convert_to_fp16(model: ir.Model, batches: Iterable[Tensors], keep_fp32: Collection[ir.Node] = ()) -> int:
    """In place. Returns the number of nodes that now compute in FP16."""
    return retype(model, {*keep_fp32, *fp32_rules.fragile_nodes(model, measure_ranges(model, batches))})


def nodes_in_fp32(model: ir.Model) -> Iterator[ir.Node]:
    """Of a graph that is already converted."""
    for node in model.graph:
        types = (value.dtype for value in (*node.outputs, *node.inputs) if value is not None)
        if next((dtype for dtype in types if dtype in (FP32, FP16)), None) == FP32:
            yield node


def retype(model: ir.Model, keep_fp32: set[ir.Node]) -> int:
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    count = 0
    for node in list(model.graph):
        wanted = FP32 if node in keep_fp32 else FP16
        formals = defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain).inputs
        for slot, value in enumerate(node.inputs):
            if value is None or value.dtype not in (FP32, FP16) or node.op_type in ("Cast", "Shape"):
                continue
            # Some inputs, such as Resize's scales, are FP32 by definition.
            dtype = wanted if "tensor(float16)" in formals[min(slot, len(formals) - 1)].types else FP32
            if value.dtype != dtype:
                if (value, dtype) not in converted:
                    converted[value, dtype] = _convert(value, dtype, Emitter(node))
                node.replace_input_with(slot, converted[value, dtype])
        floats = [value for value in node.outputs if value.dtype in (FP32, FP16)]
        for value in floats:
            value.type = ir.TensorType(wanted)
        if floats and node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", wanted)
        count += bool(floats) and wanted == FP16
    editing.tidy(model)
    return count


def _convert(value: ir.Value, dtype: ir.DataType, emit: Emitter) -> ir.Value:
    if (array := editing.constant(value)) is not None:
        with np.errstate(over="ignore"):  # Infinities are the gate's to find.
            return emit.constant(array, str(value.name).rpartition("/")[2], dtype.numpy())
    cast = emit.op("Cast", value, to=dtype)
    cast.type, cast.shape = ir.TensorType(dtype), value.shape
    return cast
