"""Attention's inputs get the one form that later passes know: a linear layer, a Reshape, a Transpose.

A projection is cut into heads in too many ways for a list of patterns: chunk and rearrange, tokens-first
views, q, k and v interleaved. So an array of the output's positions is put through the same moves (reshapes,
transposes, slices), and where they end up says what the moves amount to.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, dims, operand, per_sample
from vitexport.graph.layers import BY_HEAD, BY_HEAD_TRANSPOSED, Heads, Linear, Order, emit_linear
from vitexport.graph.passes import Refusal, for_each

Positions = NDArray[np.int32]

_MOVES = ("Transpose", "Gather", "Slice")
_MOVES_BY_SHAPE = ("Reshape", "Squeeze", "Unsqueeze", "Split")
_EXAMPLE_BATCH = 2


@for_each("MatMul")
def spell_out_heads(matmul: ir.Node) -> bool:
    if (linear := Linear.at(matmul)) is None:
        return False
    shape = _example_shape(linear.output)
    if len(shape) != 3 or not all(_is_move(use.node, use.idx) for use in linear.output.uses()):
        return False
    ends = list(_ends(linear.output, np.arange(np.prod(shape), dtype=np.int32).reshape(shape)))
    found = [(value, _as_heads(positions, shape)) for value, positions in ends if _feeds_attention(value)]
    plans = [(value, *heads) for value, heads in found if heads]
    # All that reads the layer must be covered, and no output twice, or work would be repeated.
    if 0 < len(plans) < len(ends) or sum(columns.size for _, columns, _, _ in plans) > shape[2]:
        raise Refusal("attention does not read each of its outputs just once")
    if not plans or (len(plans) == 1 and Heads.making(plans[0][0], plans[0][2])):
        return False

    inputs = {False: linear.input}
    plans.sort(key=lambda plan: int(plan[1].min()))
    for index, (value, columns, order, tokens_first) in enumerate(plans):
        part = "qkv"[index] if len(plans) == 3 else index
        emit = Emitter(linear.node, f"{linear.name}.{part}" if len(plans) > 1 else None)
        if tokens_first not in inputs:
            inputs[tokens_first] = emit.transpose(linear.input, [1, 0, 2])
        picked = columns.ravel()
        projected = emit_linear(emit, inputs[tokens_first], linear.weight[:, picked], linear.bias[picked])
        leading = dims(linear.input)[1::-1] if tokens_first else dims(linear.input)[:2]
        editing.replace(value, emit.transpose(emit.reshape(projected, [*leading, *columns.shape]), order))
    return True


def _ends(value: ir.Value, positions: Positions) -> Iterator[tuple[ir.Value, Positions]]:
    """Each value that is more than moved, with the positions that its elements had at the start."""
    moves = [use.node for use in value.uses() if _is_move(use.node, use.idx)]
    if len(moves) < len(value.uses()) or value.is_graph_output():
        yield value, positions
        return
    for node in moves:
        for output, moved in zip(node.outputs, _move(node, positions), strict=True):
            yield from _ends(output, moved)


def _is_move(node: ir.Node, slot: int) -> bool:
    is_known = node.op_type in _MOVES_BY_SHAPE and all(map(_example_shape, node.outputs))
    return slot == 0 and editing.has_constant_arguments(node) and (node.op_type in _MOVES or is_known)


def _move(node: ir.Node, positions: Positions) -> list[Positions]:
    axis, arguments = node.attributes.get_int("axis", 0), editing.arguments(node)
    match node.op_type:
        case "Transpose":
            return [positions.transpose(editing.permutation(node))]
        case "Gather":
            return [np.take(positions, np.asarray(arguments[0]), axis)]
        case "Split":
            sizes = [_example_shape(each)[axis] for each in node.outputs[:-1]]
            return np.split(positions, np.cumsum(sizes), axis)
        case "Slice":
            return [positions[_slices(positions.ndim, *arguments)]]
    return [positions.reshape(_example_shape(node.outputs[0]))]


def _slices(rank: int, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> tuple[slice, ...]:
    slices = [slice(None)] * rank
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        slices[axis] = slice(starts[index], ends[index], None if steps is None else steps[index])
    return tuple(slices)


def _feeds_attention(value: ir.Value) -> bool:
    return len(dims(value)) == 4 and any(_reaches_product(node) for node in value.consumers())


def _reaches_product(node: ir.Node) -> bool:
    if node.op_type in ("Mul", "Div") and (product := editing.sole_consumer(node.outputs[0], "MatMul")):
        node = product
    return node.op_type == "MatMul" and not editing.is_constant(operand(node, 1))


def _as_heads(positions: Positions, shape: list[int]) -> tuple[Positions, Order, bool] | None:
    """The columns as heads by head size, their order of axes, and whether the layer ran tokens first."""
    rows = np.arange(shape[0] * shape[1]).reshape(shape[:2]) * shape[2]
    for order in (BY_HEAD, BY_HEAD_TRANSPOSED):
        by_token = positions.transpose(np.argsort(order))
        columns = by_token[0, 0]
        for tokens_first, starts in ((False, rows), (True, rows.T)):
            if np.array_equal(by_token, starts[..., None, None] + columns):
                return columns, order, tokens_first
    return None


def _example_shape(value: ir.Value) -> list[int]:
    """Empty unless every side is a number, or a known multiple of the batch."""
    sides = [side if isinstance(side, int) else _EXAMPLE_BATCH * per_sample(side) for side in dims(value)]
    return sides if all(sides) else []
