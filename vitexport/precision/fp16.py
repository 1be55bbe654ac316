"""A typed FP16 graph, with a Cast wherever it meets a node that a rule keeps in FP32, such as its ends."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx import defs

from vitexport.bundle import Tensors
from vitexport.graph import editing, uint8_input
from vitexport.graph.editing import FP16, FP32, Emitter, operand
from vitexport.precision.session import STEEP_NEAR_ZERO, Range, measure_ranges

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
HEADROOM = 8
"""Images that were not measured may go this many times further."""

_LARGEST_SCORE = 512
"""From here on, FP16's steps are 0.5 or more. ViT-B's scores reach 100, and DETR's 165."""
_IMAGE_CHANNELS = _BOX = 4
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_NORMS = ("LayerNormalization", "GroupNormalization", "InstanceNormalization")
_SUMMING = (*_NORMS, "ReduceMean", "ReduceSum", "CumSum")
"""A strongly typed engine promises FP32 accumulation only where the node itself is FP32."""
_GROWING = ("Exp", "Pow", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "ReduceProd")
_BOUNDING = ("Softmax", "Sigmoid", "Tanh", "Erf", "LayerNormalization")


def convert_to_fp16(model: ir.Model, batches: Iterable[Tensors], keep_fp32: Collection[ir.Node] = ()) -> int:
    """In place. Returns the number of nodes that now compute in FP16."""
    return retype(model, {*keep_fp32, *fragile_nodes(model, measure_ranges(model, batches))})


def nodes_in_fp32(model: ir.Model) -> Iterator[ir.Node]:
    """Of a graph that is already converted."""
    for node in model.graph:
        types = (value.dtype for value in (*node.outputs, *node.inputs) if value is not None)
        if next((dtype for dtype in types if dtype in (FP32, FP16)), None) == FP32:
            yield node


def retype(model: ir.Model, keep_fp32: set[ir.Node]) -> int:
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    count = 0
    for node in list(model.graph):
        wanted = FP32 if node in keep_fp32 else FP16
        formals = defs.get_schema(node.op_type, model.opset_imports[node.domain], node.domain).inputs
        for slot, value in enumerate(node.inputs):
            if value is None or value.dtype not in (FP32, FP16) or node.op_type in ("Cast", "Shape"):
                continue
            # Some inputs, such as Resize's scales, are FP32 by definition.
            dtype = wanted if "tensor(float16)" in formals[min(slot, len(formals) - 1)].types else FP32
            if value.dtype != dtype:
                if (value, dtype) not in converted:
                    converted[value, dtype] = _convert(value, dtype, Emitter(node))
                node.replace_input_with(slot, converted[value, dtype])
        floats = [value for value in node.outputs if value.dtype in (FP32, FP16)]
        for value in floats:
            value.type = ir.TensorType(wanted)
        if floats and node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", wanted)
        count += bool(floats) and wanted == FP16
    editing.tidy(model)
    return count


def _convert(value: ir.Value, dtype: ir.DataType, emit: Emitter) -> ir.Value:
    if (array := editing.constant(value)) is not None:
        with np.errstate(over="ignore"):  # Infinities are the gate's to find.
            return emit.constant(array, str(value.name).rpartition("/")[2], dtype.numpy())
    cast = emit.op("Cast", value, to=dtype)
    cast.type, cast.shape = ir.TensorType(dtype), value.shape
    return cast


def fragile_nodes(model: ir.Model, ranges: Mapping[str, Range]) -> set[ir.Node]:
    """Those that must stay FP32."""
    suspect = by_construction(model) - set(_safe_numerators(model, ranges))
    measured = (*_out_of_range(model, ranges), *_near_zero_arguments(model, ranges))
    return {*suspect, *measured, *_large_scores(model, ranges), *coordinates(model)}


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
        is_pooling = node.op_type == "Conv" and editing.dims(operand(node, 1))[0] == 1
        continues = not unbounded.isdisjoint(node.inputs) and (is_pooling or not _has_weights(node))
        if not (is_square or node.op_type in _GROWING or continues):
            continue
        yield node
        yield from node.predecessors()
        divides_back = node.op_type == "Div" and node.inputs[1] in unbounded
        if divides_back or is_square:
            yield from _convolution_behind(operand(node))
        if not (divides_back or node.op_type in _BOUNDING or _scales_back(node)):
            unbounded.update(each for each in node.outputs if (each.dtype or FP32).is_floating_point())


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


def _large_scores(model: ir.Model, ranges: Mapping[str, Range]) -> Iterator[ir.Node]:
    """Softmax reads differences between scores, and an error of 1 in those is a factor of e.

    So such an attention is FP32 from the layers that make its queries and keys, as DINOv3's first needs.
    """
    for softmax in editing.nodes(model, "Softmax"):
        steps = list(_since_products([operand(softmax)]))
        for scores in (each for each in steps if each.op_type == "MatMul" and not _has_weights(each)):
            found = ranges.get(str(scores.outputs[0].name))
            if found and found.peak > _LARGEST_SCORE:
                yield from (softmax, *steps, *_since_products(scores.inputs))


def coordinates(model: ir.Model) -> Iterator[ir.Node]:
    """The arithmetic on places in the image: a detector's boxes, and the grids that it samples at.

    FP16 has steps of 0.3 pixels in an image of 640, and each decoder layer adds its own to the last one's.
    The layers that predict the offsets stay FP16, but for the narrow last ones, which cost nothing. So does
    the sampling, whose grid is then rounded just once.
    """
    places = [each.inputs[1] for each in editing.nodes(model, "GridSample")]
    places += [each for each in model.graph.outputs if each.name == "boxes"]
    for node in _since_products(places):
        sides = editing.dims(node.outputs[0])
        width = editing.count(sides[1:2] if node.op_type.startswith("Conv") else sides[-1:])
        if node.op_type not in _PRODUCTS or (_has_weights(node) and sides and width <= _BOX):
            yield node


def _since_products(values: Iterable[ir.Value | None]) -> Iterator[ir.Node]:
    """The nodes that compute these floats, back to the nearest products, and those too."""
    waiting, seen = list(values), set[ir.Node]()
    while waiting:
        value = waiting.pop()
        if value and value.dtype == FP32 and (node := value.producer()) and node not in seen:
            seen.add(node)
            yield node
            waiting += () if node.op_type in (*_PRODUCTS, *_NORMS) else node.inputs


def _has_weights(node: ir.Node) -> bool:
    return node.op_type in ("MatMul", "Gemm", "Conv") and editing.is_constant(node.inputs[1])


def _near_zero_arguments(model: ir.Model, ranges: Mapping[str, Range]) -> Iterator[ir.Node]:
    for node in editing.nodes(model, *STEEP_NEAR_ZERO):
        argument = ranges.get(str(operand(node, STEEP_NEAR_ZERO[node.op_type]).name))
        if argument and argument.smallest < FP16_SMALLEST_NORMAL * HEADROOM:
            yield node
            yield from node.predecessors()
