"""Running an FP16 or Q/DQ file on a CPU with the rounding that a GPU would do.

ONNX Runtime computes most FP16 operators in FP32 and drops the casts between them, so a file that
overflows on a GPU passes there. This builds an FP32 graph that rounds each FP16 tensor as it is made.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import FP16, FP32, Emitter, constant
from vitexport.precision.session import open_session


def open_rounding_session(path: Path, threads: int | None = None) -> Any:
    model = ir.load(path)  # In its own opset.
    fold_weight_quantizers(model)
    round_fp16(model)
    return open_session(model, threads, optimize=False)


def round_fp16(model: ir.Model) -> int:
    """In place. Returns the number of tensors that are rounded."""
    for value in model.graph.initializers.values():
        if value.dtype == FP16:
            value.const_value = ir.Tensor(np.asarray(constant(value), np.float32), name=value.name)
            value.type = ir.TensorType(FP32)
    count = 0
    for node in list(model.graph):
        for value in node.outputs:
            if value.dtype != FP16:
                continue
            value.type = ir.TensorType(FP32)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FP32)
            readers = list(value.uses())
            emit = Emitter(node, after=True)
            rounded = emit.op("Cast", emit.op("Cast", value, to=FP16), to=FP32)
            for reader, slot in readers:
                reader.replace_input_with(slot, rounded)
            count += 1
    return count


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
