"""Operators that only move or repeat values."""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, count, dims, operand
from vitexport.graph.passes import Refusal, for_each


@for_each("Reshape")
def pin_reshapes(reshape: ir.Node) -> bool:
    """With a batch range, a Reshape's target is computed at run time. A constant with -1 does it."""
    shape = dims(reshape.outputs[0])
    if not shape or editing.unknown(shape) > 1 or 0 in shape or editing.is_constant(operand(reshape, 1)):
        return False
    reshape.replace_input_with(1, Emitter(reshape).shape(shape))
    return True


@for_each("Transpose")
def transpose_maps(transpose: ir.Node) -> bool:
    """Between feature maps and tokens, the maps are transposed, and the tokens are reshaped.

    ONNX Runtime keeps a convolution's maps in a layout of its own, and copies them in and out. It can do a
    Transpose of all four axes within that copy.
    """
    return editing.permutation(transpose) == [0, 2, 1] and (_to_tokens(transpose) or _to_maps(transpose))


def _to_tokens(transpose: ir.Node) -> bool:
    flat = editing.private_producer(operand(transpose), "Reshape")
    if flat is None or not editing.producer(operand(flat), "Conv"):
        return False
    if _as_rows(operand(flat)) != dims(flat.outputs[0]):
        raise Refusal("its Reshape does more than join height and width")
    emit, tokens = Emitter(transpose), transpose.outputs[0]
    editing.replace(tokens, emit.reshape(emit.transpose(operand(flat), [0, 2, 3, 1]), dims(tokens)))
    return True


def _to_maps(transpose: ir.Node) -> bool:
    reshape = editing.sole_consumer(transpose.outputs[0], "Reshape")
    if reshape is None or not any(node.op_type == "Conv" for node in reshape.outputs[0].consumers()):
        return False
    maps = reshape.outputs[0]
    if _as_rows(maps) != dims(transpose.outputs[0]):
        raise Refusal("its Reshape does more than split height and width")
    emit, (batch, channels, height, width) = Emitter(transpose), dims(maps)
    grid = emit.reshape(operand(transpose), [batch, height, width, channels])
    editing.replace(maps, emit.transpose(grid, [0, 3, 1, 2]))
    return True


def _as_rows(maps: ir.Value) -> list[editing.Dim] | None:
    """The shape with height and width joined, if both are known."""
    shape = dims(maps)
    is_known = len(shape) == 4 and not editing.unknown(shape[1:])
    return [*shape[:2], count(shape[2:])] if is_known else None


def drop_tiles(model: ir.Model) -> int:
    """A Tile or Expand that spells out broadcasting moves past the arithmetic on it, until none is needed."""
    before = len(editing.nodes(model, "Tile", "Expand"))
    for node in editing.nodes(model, *editing.ELEMENTWISE, "Where"):
        _untile(node)
    editing.tidy(model)
    return max(0, before - len(editing.nodes(model, "Tile", "Expand")))


def _untile(node: ir.Node) -> None:
    inputs = [operand(node, slot) for slot in range(len(node.inputs))]
    plain = [_before_tiling(value) for value in inputs]
    output = node.outputs[0]
    if plain == inputs or any(value.shape is None for value in (*plain, output)):
        return
    full = dims(output)
    padded = [[1] * (len(full) - len(dims(value))) + dims(value) for value in plain]
    small = [next((side for side in sides if side != 1), 1) for sides in zip(*padded, strict=True)]
    repeats = [side if now == 1 else 1 for now, side in zip(small, full, strict=True)]
    expands = list(filter(None, (editing.producer(each, "Expand") for each in inputs if dims(each) == full)))
    if not expands and editing.unknown(repeats):
        return

    emit = Emitter(node)
    result = emit.op(node.op_type, *plain, domain=node.domain, **node.attributes)
    result.type, result.shape = output.type, ir.Shape(small)
    if small != full and expands:
        result = emit.op("Expand", result, operand(expands[0], 1))
    elif small != full:
        result = emit.op("Tile", result, emit.constant(np.array(repeats), "repeats", np.int64))
    editing.replace(output, result)


def _before_tiling(value: ir.Value) -> ir.Value:
    if (expand := editing.producer(value, "Expand")) and len(dims(operand(expand))) == len(dims(value)):
        return operand(expand)
    tile = editing.producer(value, "Tile")
    repeats = editing.constant(operand(tile, 1)) if tile else None
    if tile is None or repeats is None or len(dims(operand(tile))) != len(repeats):
        return value
    broadcasts = all(1 in pair for pair in zip(dims(operand(tile)), repeats, strict=True))
    return operand(tile) if broadcasts else value
