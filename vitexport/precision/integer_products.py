"""Running a Q/DQ file's products in integers, as a GPU does. On a CPU that also takes a third of the time."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from vitexport.backends.cpu import create_session
from vitexport.errors import MachineError
from vitexport.graph import editing, files
from vitexport.graph.editing import FP32, Emitter, constant, operand

_ONNX_RUNTIME = "com.microsoft"
_OFFSET = 128
"""The fast kernels take one operand without a sign."""
_WEIGHT_AXIS = {"MatMul": 1, "Conv": 0}


def multiply_in_integers(model: ir.Model) -> int:
    """In place, for each product of symmetric INT8 with FP32 scales. Returns their number."""
    unsigned: dict[ir.Node, ir.Value] = {}
    count = 0
    for node in editing.nodes(model, *_WEIGHT_AXIS):
        given, stored = (editing.producer(operand(node, slot), "DequantizeLinear") for slot in (0, 1))
        quantize = editing.producer(operand(given), "QuantizeLinear") if given else None
        if not (given and stored and quantize) or (levels := constant(stored.inputs[0])) is None:
            continue
        into, back, scales = map(_symmetric_scale, (quantize, given, stored))
        if into is None or back is None or scales is None or (into.ndim, back.ndim, scales.ndim) != (0, 0, 1):
            continue
        if stored.attributes.get_int("axis", 1) != _WEIGHT_AXIS[node.op_type] or levels.ndim not in (2, 4):
            continue
        emit = Emitter(node)
        offset = emit.constant(_OFFSET, "offset", np.uint8)
        if node.op_type == "MatMul":
            if quantize not in unsigned:
                unsigned[quantize] = emit.op("QuantizeLinear", *quantize.inputs[:2], offset)
            operands = unsigned[quantize], stored.inputs[0], given.inputs[1], stored.inputs[1], offset
            result = emit.op("MatMulIntegerToFloat", *operands, domain=_ONNX_RUNTIME)
            model.opset_imports[_ONNX_RUNTIME] = 1
        else:
            attributes: dict[str, Any] = dict(node.attributes)
            weight = emit.constant(levels.astype(np.int16) + _OFFSET, "weight_levels", np.uint8)
            sums = emit.op("ConvInteger", quantize.outputs[0], weight, None, offset, **attributes)
            sums.type = ir.TensorType(ir.DataType.INT32)
            scale = emit.constant(back * scales, "scale")
            result = emit.op("DequantizeLinear", sums, scale)
            if (bias := editing.optional(node, 2)) is not None:
                result = emit.op("Add", result, emit.op("Reshape", bias, emit.integers(-1, 1, 1)))
        editing.take_over(node.outputs[0], result)
        model.graph.remove(node, safe=True)
        count += 1
    common.RemoveUnusedNodesPass()(model)
    return count


def _symmetric_scale(node: ir.Node) -> np.ndarray | None:
    scale, zero = constant(node.inputs[1]), constant(editing.optional(node, 2))
    if scale is None or zero is None or zero.dtype != np.int8 or zero.any():
        return None
    return scale if operand(node, 1).dtype == FP32 else None


@cache
def integer_sums_are_exact() -> bool:
    """An x86 CPU without VNNI adds pairs of products in 16 bits, and an older runtime lacks the kernel."""
    width = 64
    given = ir.val("x", ir.DataType.INT8, [1, width, 4, 4])
    weight = ir.val("w", const_value=ir.tensor(np.full((width, width, 1, 1), 255, np.uint8), name="w"))
    node = ir.node("ConvInteger", [given, weight])
    node.outputs[0].type = ir.TensorType(ir.DataType.INT32)
    graph = ir.Graph(
        [given], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 17}, name="g"
    )
    with TemporaryDirectory(prefix="vitexport-", ignore_cleanup_errors=True) as folder:
        files.save(ir.Model(graph, ir_version=9), path := Path(folder, "model.onnx"))
        try:
            session = create_session(path, 1)
        except MachineError:
            return False
    (sums,) = session.run(None, {"x": np.full((1, width, 4, 4), 127, np.int8)})
    return bool((sums == width * 255 * 127).all())
