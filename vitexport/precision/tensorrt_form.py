"""INT8 for TensorRT: symmetric Q/DQ pairs on each linear layer's input and weight, in an FP16 graph."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from vitexport.bundle.reading import Floats
from vitexport.graph import editing
from vitexport.graph.editing import Emitter, operand
from vitexport.precision.fp16 import convert_to_fp16
from vitexport.precision.integer_model import IntegerModel


def tensorrt_form(integer_model: IntegerModel, batches: Iterable[Floats]) -> ir.Model:
    """`batches` are for measuring what must stay FP32."""
    model = integer_model.smoothed.clone()
    _centre_one_sided_inputs(model, integer_model)
    convert_to_fp16(model, batches)
    dequantized: dict[ir.Value, ir.Value] = {}
    for linear, layer in integer_model.layers_in(model):
        emit = Emitter(linear.matmul)
        if linear.input not in dequantized:
            dequantized[linear.input] = _round_trip(emit, linear.input, np.array(layer.grid.scale))
        linear.matmul.replace_input_with(0, dequantized[linear.input])
        # A float weight through Q and DQ is the form that every TensorRT release is known to take.
        linear.matmul.replace_input_with(
            1, _round_trip(emit, operand(linear.matmul, 1), layer.weight.scale, axis=1)
        )
    editing.tidy(model)
    return model


def _centre_one_sided_inputs(model: ir.Model, integer_model: IntegerModel) -> None:
    """TensorRT has no zero points, so the offset is added to the input and taken back out in the bias."""
    centred: dict[ir.Value, ir.Value] = {}
    for linear, layer in integer_model.layers_in(model):
        offset = (layer.grid.zero_point - 128) * layer.grid.scale
        if offset:
            if linear.input not in centred:
                emit = Emitter(linear.matmul)
                centred[linear.input] = emit.op("Add", linear.input, emit.constant(offset, "offset"))
            linear.matmul.replace_input_with(0, centred[linear.input])
            linear.set_bias(linear.bias - offset * linear.weight.sum(axis=0, dtype=np.float64))
    editing.tidy(model)


def _round_trip(emit: Emitter, value: ir.Value, scale: Floats, **axis: int) -> ir.Value:
    # The scale's type is the type that TensorRT computes in on both sides.
    assert value.dtype is not None
    parameters = (
        emit.constant(scale, "scale", value.dtype.numpy()),
        emit.constant(np.zeros_like(scale), "zero", np.int8),
    )
    levels = emit.op("QuantizeLinear", value, *parameters, **axis)  # type: ignore[arg-type]
    return emit.op("DequantizeLinear", levels, *parameters, **axis)  # type: ignore[arg-type]
