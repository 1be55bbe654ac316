"""INT8 for TensorRT: symmetric Q/DQ pairs on each layer's input and weight, in an FP16 graph."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from vitexport.bundle.reading import Floats, Pixels
from vitexport.graph import editing
from vitexport.graph.editing import Emitter, operand
from vitexport.graph.linear import Linear
from vitexport.precision.fp16 import convert_to_fp16
from vitexport.precision.integer_model import IntegerModel


def tensorrt_form(integer_model: IntegerModel, batches: Iterable[Pixels]) -> ir.Model:
    """`batches` are for measuring what must stay FP32."""
    model = integer_model.smoothed.clone()
    _centre_one_sided_inputs(model, integer_model)
    convert_to_fp16(model, batches)
    dequantized: dict[ir.Value, ir.Value] = {}
    for layer, integer in integer_model.layers_in(model):
        emit = Emitter(layer.node)
        if layer.input not in dequantized:
            dequantized[layer.input] = _round_trip(emit, layer.input, np.array(integer.grid.scale))
        layer.node.replace_input_with(0, dequantized[layer.input])
        # A float weight through Q and DQ is the form that every TensorRT release is known to take.
        axis = 1 if isinstance(layer, Linear) else 0
        layer.node.replace_input_with(
            1, _round_trip(emit, operand(layer.node, 1), integer.weight.scale, axis=axis)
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
                emit = Emitter(linear.node)
                centred[linear.input] = emit.op("Add", linear.input, emit.constant(offset, "offset"))
            linear.node.replace_input_with(0, centred[linear.input])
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
