"""INT8 for TensorRT: symmetric Q/DQ pairs on each layer's input and weight, in an FP16 graph.

Each such layer is FP32 from its Q to its bias. An integer product writes in the type of its scales, before
they are applied, and 64 of ViT-B's 66 products have sums past FP16's 65,504.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from vitexport.bundle.graphs import Tensors
from vitexport.graph import editing
from vitexport.graph.editing import Emitter
from vitexport.graph.layers import Linear, epilogue_of
from vitexport.precision import fp32_rules
from vitexport.precision.attention import find_attentions
from vitexport.precision.fp16 import nodes_in_fp32, retype
from vitexport.precision.int8.integer_model import IntegerLayer, IntegerModel
from vitexport.precision.int8.scales import full_range
from vitexport.precision.qdq import Quantizers
from vitexport.precision.ranges import measure_ranges

_LEAST_PEAK = 1e-6


def tensorrt_form(
    integer_model: IntegerModel, batches: Iterable[Tensors], *, attention: bool = False
) -> ir.Model:
    """`batches` are for measuring what must stay FP32, and with `attention` the ranges within that."""
    model, layers = integer_model.rounded(full_range)
    offsets = _centre_one_sided_inputs(layers)
    editing.tidy(model)
    ranges, attentions = measure_ranges(model, batches), find_attentions(model) if attention else []
    peaks = {where: peak for each in attentions for where, peak in each.peaks(ranges).items()}
    wide = [*offsets, *_with_epilogues(each.layer.node for each in layers)]
    wide += [node for each in attentions for node in each.nodes]
    retype(model, {*wide, *fp32_rules.fragile_nodes(model, ranges)})
    quantize = Quantizers(np.int8)
    for integer in layers:
        layer, levels = integer.layer, integer.weight.levels
        quantize.on_activation(layer.node, 0, integer.params.scale)
        levels, axis = (levels, 1) if isinstance(layer, Linear) else (layer.as_kernel(levels), 0)
        quantize.on_weight(layer.node, levels, integer.weight.scale, axis=axis)
    for (node, slot), peak in peaks.items():
        quantize.on_activation(node, slot, max(peak, _LEAST_PEAK) / 127)
    editing.tidy(model)
    return model


def widen_scales(model: ir.Model) -> None:
    """In place, a file with FP16 scales becomes one with FP32 scales and the same integers."""
    quantizers = editing.nodes(model, "QuantizeLinear", "DequantizeLinear")
    products = {reader for node in quantizers for reader in node.outputs[0].consumers()} - set(quantizers)
    retype(model, {*nodes_in_fp32(model), *quantizers, *_with_epilogues(products)})


def _with_epilogues(products: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """A Cast before the epilogue would keep it out of the product's kernel."""
    for product in products:
        yield product
        if last := editing.sole_consumer(product.outputs[0], epilogue_of(product)):
            yield last


def _centre_one_sided_inputs(layers: list[IntegerLayer]) -> list[ir.Node]:
    """TensorRT has no zero points, so the offset is added to the input and taken back out in the bias."""
    centred: dict[ir.Value, ir.Value] = {}
    for integer in layers:
        layer, offset = integer.layer, (integer.params.zero_point - 128) * integer.params.scale
        if offset:
            if layer.input not in centred:
                emit = Emitter(layer.node)
                centred[layer.input] = emit.op("Add", layer.input, emit.constant(offset, "offset"))
            layer.node.replace_input_with(0, centred[layer.input])
            layer.set_bias(layer.bias - offset * layer.weight.sum(axis=0, dtype=np.float64))
    return [node for value in centred.values() if (node := value.producer())]
