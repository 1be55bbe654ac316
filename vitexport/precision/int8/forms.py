"""A calibrated model in its two INT8 forms: integer operators for the CPU, and Q/DQ for TensorRT."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from vitexport.bundle import Floats, Tensors
from vitexport.graph import editing
from vitexport.graph.editing import Emitter
from vitexport.graph.layers import Convolution, Linear, epilogue_of
from vitexport.precision.fp16 import fragile_nodes, nodes_in_fp32, retype
from vitexport.precision.int8 import scales
from vitexport.precision.int8.scales import IntegerWeight, Quantizer, QuantParams, Unsigned
from vitexport.precision.int8.sites import Layer, find_sites, layer_at
from vitexport.precision.int8.smoothquant import smooth
from vitexport.precision.integer_products import integer_sums_are_exact, multiply_in_integers
from vitexport.precision.qdq import Quantizers, find_attentions
from vitexport.precision.session import Range, measure_ranges

_ONNX_RUNTIME = "com.microsoft"
_LEAST_PEAK = 1e-6


@dataclass(frozen=True)
class IntegerLayer:
    layer: Layer
    params: QuantParams
    weight: IntegerWeight
    place: int
    """Among the layers of its site."""


@dataclass(frozen=True)
class IntegerModel:
    """The calibrated model that both files are written from."""

    smoothed: ir.Model
    """The float graph after SmoothQuant."""
    by_site: dict[str, tuple[QuantParams, int]]
    """By the name of the MatMul or Conv node, with its place among the layers of its site."""
    known: dict[tuple[str, Quantizer], tuple[IntegerWeight, Floats]] = field(default_factory=dict)
    """Each layer's rounded weight and bias correction. Copies that merge tokens have the same."""

    def rounded(self, quantize: Quantizer) -> tuple[ir.Model, list[IntegerLayer]]:
        """A copy with the biases corrected, and its layers with the integers that are to be their weights."""
        model, layers = self.smoothed.clone(), []
        for node in list(model.graph):
            if str(node.name) in self.by_site and (layer := layer_at(node)):
                params, place = self.by_site[str(node.name)]
                if (key := (str(node.name), quantize)) not in self.known:
                    weight = quantize(exact := layer.weight)
                    self.known[key] = weight, params.bias_correction(exact, weight.values)
                weight, correction = self.known[key]
                layer.set_bias(layer.bias + correction)
                layers.append(IntegerLayer(layer, params, weight, place))
        return model, layers


def make_integer_model(model: ir.Model, by_site: Mapping[str, QuantParams]) -> IntegerModel:
    """Only the sites that it has, and that have parameters, are changed, in a copy."""
    smoothed = model.clone()
    sites = find_sites(smoothed, with_small=True)
    by_site = {name: params for name, params in by_site.items() if name in sites}
    chosen = {
        str(layer.node.name): (params, place)
        for name, params in by_site.items()
        for place, layer in enumerate(sites[name].layers)
    }
    smooth(smoothed, by_site)
    return IntegerModel(smoothed, chosen)


class _Quantized(NamedTuple):
    levels: ir.Value
    scale: ir.Value
    zero_point: ir.Value


def cpu_form(integer_model: IntegerModel) -> ir.Model:
    """For ONNX Runtime, with the integer operators written out.

    Left to find them in Q/DQ pairs, it merges MatMul and Add into a float Gemm whenever shapes are static,
    and says nothing.
    """
    model, layers = integer_model.rounded(scales.pair_limited)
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
        readers, gains = _reader_levels(layer, by_site), integer.params.output_gains
        wanted = readers or integer.params.outputs[integer.place]
        if gains and not readers:
            gain = gains[integer.place]
            result = _convolve(emit, source, layer, integer, wanted, gain)
            steps, zeros = emit.constant(wanted.scale * gain, "scale"), np.full(len(gain), wanted.zero_point)
            floats = emit.op("DequantizeLinear", result.levels, steps, emit.constant(zeros, "zero", np.uint8))
        else:
            result = _convolve(emit, source, layer, integer, wanted)
            floats = emit.op("DequantizeLinear", *result)
            quantized[floats, wanted] = result
        # With a zero point of 0, the kernel's own clamp is the ReLU.
        editing.replace(layer.activated if wanted.zero_point == 0 else layer.output, floats)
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
    nodes = convolution.activated.consumers()
    readers = {by_site[node].unsigned if node in by_site else None for node in nodes}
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
    emit: Emitter,
    source: _Quantized,
    convolution: Convolution,
    integer: IntegerLayer,
    output: Unsigned,
    gain: Floats | float = 1,
) -> _Quantized:
    """ONNX Runtime's only fast integer convolution also has an integer output. That is divided by `gain`."""
    weight, parameters = integer.weight, _parameters(emit, output, "output")
    attributes: dict[str, Any] = dict(convolution.node.attributes)
    bias = np.rint(convolution.bias / (integer.params.unsigned.scale * weight.scale.astype(np.float64)))
    levels = emit.op(
        "QLinearConv",
        *source,
        emit.constant(convolution.as_kernel(weight.levels), "weight_levels", np.int8),
        emit.constant(weight.scale / gain, "weight_scale"),
        emit.constant(np.zeros_like(weight.scale), "weight_zero_point", np.int8),
        *parameters,
        emit.constant(bias.clip(-(2**30), 2**30), "bias", np.int32),
        **attributes,
    )
    return _Quantized(levels, *parameters)


def tensorrt_form(
    integer_model: IntegerModel, batches: Iterable[Tensors], *, attention: bool = False
) -> ir.Model:
    """Symmetric Q/DQ pairs on each layer's input and weight, in an FP16 graph.

    Each such layer is FP32 from its Q to its bias. An integer product writes in the type of its scales,
    before they are applied, and 64 of ViT-B's 66 products have sums past FP16's 65,504.
    `batches` are for measuring what must stay FP32, and with `attention` the ranges within that.
    """
    model, layers = integer_model.rounded(scales.full_range)
    for integer in layers:
        integer.layer.set_weight(integer.weight.values)
    offsets = _centre_one_sided_inputs(layers)
    editing.tidy(model)
    ranges, attentions = _ranges(model, layers, batches), find_attentions(model) if attention else []
    peaks = {where: peak for each in attentions for where, peak in each.peaks(ranges).items()}
    wide = [*offsets, *_with_epilogues(each.layer.node for each in layers)]
    wide += [node for each in attentions for node in each.nodes]
    retype(model, {*wide, *fragile_nodes(model, ranges)})
    quantize = _add_pairs(model, layers)
    for (node, slot), peak in peaks.items():
        quantize.on_activation(node, slot, max(peak, _LEAST_PEAK) / 127)
    editing.tidy(model)
    return model


def _add_pairs(model: ir.Model, layers: list[IntegerLayer]) -> Quantizers:
    """To the nodes that have those layers' names."""
    quantize, nodes = Quantizers(np.int8), {node.name: node for node in model.graph}
    for integer in layers:
        layer, levels, node = integer.layer, integer.weight.levels, nodes[integer.layer.node.name]
        quantize.on_activation(node, 0, integer.params.scale)
        levels, axis = (levels, 1) if isinstance(layer, Linear) else (layer.as_kernel(levels), 0)
        quantize.on_weight(node, levels, integer.weight.scale, axis=axis)
    return quantize


def _ranges(model: ir.Model, layers: list[IntegerLayer], batches: Iterable[Tensors]) -> dict[str, Range]:
    """With the layers in integers where the CPU can do that, which is faster."""
    if integer_sums_are_exact():
        _add_pairs(model := model.clone(), layers)
        multiply_in_integers(model)
    return measure_ranges(model, batches)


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
