"""Small rules, each naming nodes that must stay FP32 in an FP16 model."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir
from onnx import defs

from vitexport.graph import editing, uint8_input
from vitexport.graph.editing import operand
from vitexport.precision.ranges import Range

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
HEADROOM = 8
"""Images that were not measured may go this many times further."""

_IMAGE_CHANNELS = 4
_NORMS = ("LayerNormalization", "GroupNormalization", "InstanceNormalization")
_SUMMING = (*_NORMS, "ReduceMean", "ReduceSum", "CumSum")
"""A strongly typed engine promises FP32 accumulation only where the node itself is FP32."""
_GROWING = ("Exp", "Pow", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "ReduceProd")
_BOUNDING = ("Softmax", "Sigmoid", "Tanh", "Erf", "LayerNormalization")
_STEEP_NEAR_ZERO = {"Div": 1, "Log": 0, "Sqrt": 0, "Reciprocal": 0}


def fragile_nodes(model: ir.Model, ranges: Mapping[str, Range]) -> set[ir.Node]:
    suspect = by_construction(model) - set(_safe_numerators(model, ranges))
    return {*suspect, *_out_of_range(model, ranges), *_near_zero_arguments(model, ranges)}


def by_construction(model: ir.Model) -> set[ir.Node]:
    """What is never INT8, and stays FP32 unless a measurement clears it."""
    sums = editing.nodes(model, *_SUMMING)
    return {*sums, *_unbounded_regions(model), *_ends(model), *_without_fp16(model)}


def _unbounded_regions(model: ir.Model) -> Iterator[ir.Node]:
    """From each square or exponential to the division or Softmax that brings the values back.

    This covers a LayerNorm spelled out in operators, and Performer attention in any form. The nodes that feed
    a region stay too: they are the centring and the numerator, whose rounding the division would magnify.
    """
    unbounded: set[ir.Value] = set()
    for node in model.graph:
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        has_weights = node.op_type in ("MatMul", "Gemm", "Conv") and editing.is_constant(node.inputs[1])
        is_pooling = node.op_type == "Conv" and editing.dims(operand(node, 1))[0] == 1
        continues = not unbounded.isdisjoint(node.inputs) and (is_pooling or not has_weights)
        if not (is_square or node.op_type in _GROWING or continues):
            continue
        yield node
        yield from node.predecessors()
        divides_back = node.op_type == "Div" and node.inputs[1] in unbounded
        if divides_back or is_square:
            yield from _convolution_behind(operand(node))
        if not (divides_back or node.op_type in _BOUNDING or _scales_back(node)):
            unbounded.update(
                value for value in node.outputs if value.dtype is None or value.dtype.is_floating_point()
            )


def _convolution_behind(tokens: ir.Value) -> list[ir.Node]:
    """The nodes that turn a convolution's maps into these tokens, and last the convolution."""
    moves = []
    while move := editing.producer(tokens, "Reshape", "Transpose", "Split"):
        moves.append(move)
        tokens = operand(move)
    return [*moves, convolution] if (convolution := editing.producer(tokens, "Conv")) else []


def _safe_numerators(model: ir.Model, ranges: Mapping[str, Range]) -> Iterator[ir.Node]:
    """A convolution that is divided by its windows' deviation loses as many bits as their mean exceeds that.

    Over an image's few channels a window can always be flat, whatever was measured.
    """
    for division in editing.nodes(model, "Div"):
        nodes, deviation = _convolution_behind(operand(division)), ranges.get(str(operand(division, 1).name))
        if not (nodes and deviation):
            continue
        maps = operand(nodes[-1])
        if editing.count(editing.dims(maps)[1:2]) <= _IMAGE_CHANNELS:
            continue
        means = [each.outputs[0] for each in maps.consumers() if each.op_type == "ReduceMean"]
        if means and all(ranges[str(mean.name)].peak <= HEADROOM * deviation.smallest for mean in means):
            yield from nodes


def _scales_back(node: ir.Node) -> bool:
    """x * rsqrt(...), as RMSNorm is usually written."""
    return node.op_type == "Mul" and any(source.op_type == "Reciprocal" for source in node.predecessors())


def _ends(model: ir.Model) -> Iterator[ir.Node]:
    """Rounding the logits themselves would only make ties. Bytes are normalised as the host would do it."""
    yield from (node for value in model.graph.outputs if (node := value.producer()))
    yield from (node for node in model.graph if editing.layer_of(node) == uint8_input.LAYER)


def _without_fp16(model: ir.Model) -> Iterator[ir.Node]:
    for node in model.graph:
        schema = defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain)
        makes_own_floats = node.op_type in ("ConstantOfShape", "EyeLike") or node.op_type.startswith("Random")
        takes_fp16 = any("tensor(float16)" in formal.types for formal in schema.inputs)
        if makes_own_floats or not takes_fp16:
            yield node


def _out_of_range(model: ir.Model, ranges: Mapping[str, Range]) -> Iterator[ir.Node]:
    """Whatever makes or reads a tensor that FP16 would overflow on, or flush to zero."""
    for node in model.graph:
        found = (ranges.get(str(value.name)) for value in (*node.inputs, *node.outputs) if value is not None)
        peaks = [each.peak for each in found if each and each.peak != 0]
        if not all(FP16_SMALLEST_NORMAL <= peak <= FP16_MAX / HEADROOM for peak in peaks):
            yield node


def _near_zero_arguments(model: ir.Model, ranges: Mapping[str, Range]) -> Iterator[ir.Node]:
    for node in editing.nodes(model, *_STEEP_NEAR_ZERO):
        argument = ranges.get(str(operand(node, _STEEP_NEAR_ZERO[node.op_type]).name))
        if argument and argument.smallest < FP16_SMALLEST_NORMAL * HEADROOM:
            yield node
            yield from node.predecessors()
