"""INT8 for ONNX Runtime's CPU kernels.

The integer operator is written out. Left to find it in Q/DQ pairs, ONNX Runtime merges MatMul and Add
into a float Gemm whenever shapes are static, and says nothing.
"""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter
from vitexport.precision.integer_model import IntegerModel

_ONNX_RUNTIME = "com.microsoft"


def cpu_form(integer_model: IntegerModel) -> ir.Model:
    model = integer_model.smoothed.clone()
    model.opset_imports[_ONNX_RUNTIME] = 1
    quantized: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}
    for linear, layer in integer_model.layers_in(model):
        emit = Emitter(linear.matmul)
        if linear.input not in quantized:
            # Unsigned inputs are what x86 kernels take, and their zero point costs nothing.
            scale = emit.constant(layer.grid.scale, "input_scale")
            zero_point = emit.constant(layer.grid.zero_point, "input_zero_point", np.uint8)
            quantized[linear.input] = (
                emit.op("QuantizeLinear", linear.input, scale, zero_point),
                scale,
                zero_point,
            )
        levels, scale, zero_point = quantized[linear.input]
        product = emit.op(
            "MatMulIntegerToFloat",
            levels,
            emit.constant(layer.weight.levels, "weight_levels", np.int8),
            scale,
            emit.constant(layer.weight.scale, "weight_scale"),
            zero_point,
            None,
            emit.constant(linear.bias, "bias"),
            domain=_ONNX_RUNTIME,
        )
        editing.replace(linear.output, product)
    editing.tidy(model)
    return model
