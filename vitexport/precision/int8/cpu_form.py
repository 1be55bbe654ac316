"""INT8 for ONNX Runtime's CPU kernels.

The integer operators are written out. Left to find them in Q/DQ pairs, ONNX Runtime merges MatMul and Add
into a float Gemm whenever shapes are static, and says nothing.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter
from vitexport.graph.layers import Convolution, Linear
from vitexport.precision.int8.integer_model import IntegerLayer, IntegerModel
from vitexport.precision.int8.scales import QuantParams, Unsigned, pair_limited

_ONNX_RUNTIME = "com.microsoft"


class _Quantized(NamedTuple):
    levels: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def cpu_form(integer_model: IntegerModel) -> ir.Model:
    model, layers = integer_model.rounded(pair_limited)
    model.opset_imports[_ONNX_RUNTIME] = 1
    by_site = {integer.layer.node: integer.params for integer in layers}
    _approximate_gelus(model, by_site)
    quantized: dict[tuple[ir.Value, Unsigned], _Quantized] = {}
    for integer in layers:
        layer, emit, unsigned = integer.layer, Emitter(integer.layer.node), integer.params.unsigned
        if (layer.input, unsigned) not in quantized:
            parameters = _parameters(emit, unsigned, "input")
            levels = emit.op("QuantizeLinear", layer.input, *parameters)
            quantized[layer.input, unsigned] = _Quantized(levels, *parameters)
        source = quantized[layer.input, unsigned]
        if isinstance(layer, Linear):
            editing.replace(layer.output, _multiply(emit, source, layer, integer))
            continue
        wanted = _reader_levels(layer, by_site) or integer.params.outputs[integer.place]
        result = _convolve(emit, source, layer, integer, wanted)
        floats = emit.op("DequantizeLinear", *result)
        # With a zero point of 0, the kernel's own clamp is the ReLU.
        editing.replace(layer.activated if wanted.zero_point == 0 else layer.output, floats)
        quantized[floats, wanted] = result
    editing.tidy(model)
    return model


def _approximate_gelus(model: ir.Model, by_site: dict[ir.Node, QuantParams]) -> None:
    """The tanh form takes 60% of the time. It is within 5e-4, far under the step that it is rounded to."""
    for gelu in editing.nodes(model, "Gelu"):
        scaling = editing.sole_consumer(gelu.outputs[0], "Mul")
        if all(reader in by_site for reader in (scaling or gelu).outputs[0].consumers()):
            gelu.attributes["approximate"] = ir.AttrString("approximate", "tanh")


def _reader_levels(convolution: Convolution, by_site: dict[ir.Node, QuantParams]) -> Unsigned | None:
    """An output that only one INT8 site reads is made on that site's levels, and never becomes float."""
    readers = {
        by_site[node].unsigned if node in by_site else None for node in convolution.activated.consumers()
    }
    return readers.pop() if len(readers) == 1 else None


def _parameters(emit: Emitter, unsigned: Unsigned, role: str) -> tuple[ir.Value, ir.Value]:
    scale = emit.constant(unsigned.scale, f"{role}_scale")
    return scale, emit.constant(unsigned.zero_point, f"{role}_zero_point", np.uint8)


def _multiply(emit: Emitter, source: _Quantized, linear: Linear, integer: IntegerLayer) -> ir.Value:
    return emit.op(
        "MatMulIntegerToFloat",
        source.levels,
        emit.constant(integer.weight.levels, "weight_levels", np.int8),
        source.scale,
        emit.constant(integer.weight.scale, "weight_scale"),
        source.zero_point,
        None,
        emit.constant(linear.bias, "bias"),
        domain=_ONNX_RUNTIME,
    )


def _convolve(
    emit: Emitter, source: _Quantized, convolution: Convolution, integer: IntegerLayer, output: Unsigned
) -> _Quantized:
    """ONNX Runtime's only fast integer convolution also has an integer output."""
    weight, parameters = integer.weight, _parameters(emit, output, "output")
    attributes: dict[str, Any] = dict(convolution.node.attributes)
    bias = np.rint(convolution.bias / (integer.params.unsigned.scale * weight.scale.astype(np.float64)))
    levels = emit.op(
        "QLinearConv",
        *source,
        emit.constant(convolution.as_kernel(weight.levels), "weight_levels", np.int8),
        emit.constant(weight.scale, "weight_scale"),
        emit.constant(np.zeros_like(weight.scale), "weight_zero_point", np.int8),
        *parameters,
        emit.constant(bias.clip(-(2**30), 2**30), "bias", np.int32),
        **attributes,
    )
    return _Quantized(levels, *parameters)
