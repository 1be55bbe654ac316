"""Where INT8 applies. A site is one tensor with the layers that read it, such as q, k and v."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from vitexport.bundle import Floats
from vitexport.graph import editing
from vitexport.graph.editing import count, dims, operand
from vitexport.graph.layers import Convolution, Linear, averaging_softmax
from vitexport.precision.fp16 import by_construction

Layer = Linear | Convolution

_SMALLEST_SIDE = 16
"""Below this in any direction, a product is bound by memory and integer kernels gain nothing."""
_LEAST_FRACTION = 1e-4
"""A layer with less of the work would add its error and save no time."""
_LEAST_SMALL_FRACTION = 4e-3
"""Of the work for a convolution, and of the weights for a linear layer."""
_CONVOLUTION_HEAVY = 0.15
"""The fraction of the work from which convolutions are quantized. A transformer's tokens stay below it."""
_ONE_SIDED = ("Gelu", "Relu", "HardSwish")
_ACTIVATIONS = ("Gelu", "Relu", "LeakyRelu", "Elu", "HardSwish", "HardSigmoid", "Sigmoid", "Mish", "Tanh")
_MOVES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice")


@dataclass(frozen=True)
class Site:
    name: str
    layers: list[Layer]

    @property
    def input(self) -> ir.Value:
        return self.layers[0].input

    @property
    def convolutions(self) -> list[Convolution]:
        """All of the layers, or none."""
        return [layer for layer in self.layers if isinstance(layer, Convolution)]

    @property
    def channels(self) -> int:
        return self.layers[0].shape[0]

    @property
    def weight(self) -> Floats:
        """A row for each channel: all the layers' weights, for each place in a window, side by side."""
        stacks = (layer.weight.reshape(-1, *layer.shape) for layer in self.layers)
        return np.concatenate([matrix for stack in stacks for matrix in stack], axis=1)

    @property
    def one_sided(self) -> bool:
        return _is_one_sided(self.input)

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    def channels_last(self, values: Floats) -> Floats:
        return np.moveaxis(values, 1, -1) if self.convolutions else values


def layer_at(node: ir.Node) -> Layer | None:
    return Linear.at(node) or Convolution.at(node)


def find_sites(model: ir.Model, *, with_small: bool = False) -> dict[str, Site]:
    """By name, in the order in which they run.

    `with_small` adds, after them, those that only a CPU gains from: a patch embedding or a stem, and layers
    that read many weights for a few tokens, as the last block does for the class token.
    """
    fragile, batch = by_construction(model), editing.batch_of(model)
    every = [
        layer
        for node in model.graph
        if node not in fragile and (layer := layer_at(node)) and not editing.is_constant(layer.input)
    ]
    layers = [
        layer
        for layer in every
        if min(count(dims(layer.output)) // layer.shape[1] // batch, *layer.shape) >= _SMALLEST_SIDE
    ]
    total = multiply_adds(model)
    layers = [layer for layer in layers if layer.multiply_adds >= _LEAST_FRACTION * total]
    convolving = sum(layer.multiply_adds for layer in layers if isinstance(layer, Convolution))
    if convolving < _CONVOLUTION_HEAVY * total:
        layers = [layer for layer in layers if isinstance(layer, Linear)]
    layers = _without_gelus_into_float(layers)
    sites = _by_input(layers, {})
    return _by_input(_small(every, layers, total), sites) if with_small and sites else sites


def _small(every: list[Layer], large: list[Layer], total: int) -> list[Layer]:
    """Not a head, whose error no later layer would average out."""
    taken, weights = {layer.node for layer in large}, sum(math.prod(layer.shape) for layer in every)

    def is_worthwhile(layer: Layer) -> bool:
        if isinstance(layer, Convolution):
            return layer.multiply_adds >= _LEAST_SMALL_FRACTION * total
        return math.prod(layer.shape) >= _LEAST_SMALL_FRACTION * weights

    inner = (layer for layer in every if layer.node not in taken and not layer.output.is_graph_output())
    return [layer for layer in inner if layer.shape[1] >= _SMALLEST_SIDE and is_worthwhile(layer)]


def _by_input(layers: list[Layer], earlier: dict[str, Site]) -> dict[str, Site]:
    by_input: dict[tuple[ir.Value, type], list[Layer]] = {}
    for layer in layers:
        by_input.setdefault((layer.input, type(layer)), []).append(layer)
    sites = dict(earlier)
    for readers in by_input.values():
        name = stem = _common_module(readers) or readers[0].name
        while name in sites:  # A module that is called twice.
            name = f"{stem}#{sum(known.partition('#')[0] == stem for known in sites) + 1}"
        sites[name] = Site(name, readers)
    return sites


def in_groups(sites: Mapping[str, Site]) -> list[list[str]]:
    """The sites of an MLP are quantized, or kept in float, together. Any other is a group of its own."""
    site_of = {layer.node: name for name, site in sites.items() for layer in site.layers}
    groups = {name: {name} for name in sites}
    for name, site in sites.items():
        for layer in site.layers:
            # Convolutions with ReLU between them are a whole backbone, and no MLP.
            readers = after_activation(layer.output, only_gelu=bool(site.convolutions))
            joined = groups[name].union(*(groups[site_of[each]] for each in site_of.keys() & readers if each))
            groups |= dict.fromkeys(joined, joined)
    different = dict.fromkeys(map(frozenset, groups.values()))
    return [[name for name in sites if name in group] for group in different]


def _without_gelus_into_float(layers: list[Layer]) -> list[Layer]:
    """An MLP's first layer goes if its second cannot be INT8."""
    kept: set[ir.Node | None] = set()
    for layer in reversed(layers):
        if kept.issuperset(after_activation(layer.output, only_gelu=True)):
            kept.add(layer.node)
    return [layer for layer in layers if layer.node in kept]


def multiply_adds(model: ir.Model) -> int:
    """Of all products and convolutions, those that INT8 cannot take included."""
    return sum(map(multiply_adds_of, model.graph))


def multiply_adds_of(node: ir.Node) -> int:
    if node.op_type in ("MatMul", "Gemm"):
        return count(dims(node.outputs[0])) * count(dims(operand(node))[-1:])
    if node.op_type in ("Conv", "ConvTranspose"):
        maps = node.outputs[0] if node.op_type == "Conv" else operand(node)
        return count(dims(maps)) * count(dims(operand(node, 1))[1:])
    return 0


def _is_one_sided(value: ir.Value) -> bool:
    """After GELU, ReLU or their kin, such as x * sigmoid(x), however they are then pooled or joined."""
    node = value.producer()
    if node is None:
        return False
    if node.op_type in ("Concat", "MaxPool", "AveragePool"):
        return all(_is_one_sided(each) for each in node.inputs if each is not None)
    if node.op_type == "Mul":
        return any(_gates(operand(node, slot), operand(node, 1 - slot)) for slot in (0, 1))
    return node.op_type in _ONE_SIDED


def _gates(gate: ir.Value, value: ir.Value) -> bool:
    sigmoid = editing.producer(gate, "Sigmoid", "HardSigmoid")
    scaled = editing.producer(operand(sigmoid), "Mul") if sigmoid else None
    return sigmoid is not None and value in (*sigmoid.inputs, *(scaled.inputs if scaled else ()))


def _common_module(layers: list[Layer]) -> str:
    levels = zip(*(layer.name.split(".") for layer in layers), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def after_activation(output: ir.Value, *, only_gelu: bool) -> Iterator[ir.Node | None]:
    """What reads the activation of a layer's output, past any gate. None is the model's own output.

    An INT8 layer whose GELU feeds an FP16 layer gives NaN on TensorRT 10.16 and 11.3, as Roboflow measured.
    """
    seen, waiting = set(), [(output, False)]
    while waiting:
        if (step := waiting.pop()) in seen:
            continue
        seen.add(step)
        value, is_activated = step
        if is_activated and value.is_graph_output():
            yield None
        for node in value.consumers():
            activates = node.op_type in (("Gelu",) if only_gelu else _ACTIVATIONS)
            if activates or node.op_type in (*_MOVES, "Mul"):
                waiting += [(each, is_activated or activates) for each in node.outputs]
            elif is_activated and node.op_type != "Shape":
                yield node


def reads_attention(value: ir.Value) -> bool:
    """Whether it is an attention's result, as an output projection's input is.

    An INT8 layer that reads FP16 attention gives wrong values on TensorRT 11, as Roboflow measured.
    """
    if node := editing.producer(value, *_MOVES, *_ACTIVATIONS, "Concat", "Mul"):
        return any(reads_attention(each) for each in node.inputs if each is not None)
    context = editing.producer(value, "MatMul")
    return context is not None and not Linear.at(context) and averaging_softmax(context) is not None
