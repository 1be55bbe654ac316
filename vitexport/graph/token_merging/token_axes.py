"""Following the token axis forwards through a graph, so that a pass can change how many tokens there are."""

from collections.abc import Mapping

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import count, dims, operand

Axes = frozenset[int]
"""Counted from the end, as broadcasting counts. Attention's scores have two, and the class token none."""
_MOST_LEADING = 8
"""A class token, a distillation token and registers."""


def follow(node: ir.Node, inputs: Mapping[int, Axes]) -> Axes | None:
    """The output's token axes, from those of the inputs by slot. None if it needs every token."""
    first, rank = inputs.get(0, Axes()), len(dims(operand(node)))

    def from_end(axis: int) -> int:
        return axis % rank - rank

    match node.op_type:
        case op if op in editing.ELEMENTWISE:
            axes = Axes().union(*inputs.values())
            return axes if all(_fits(node, slot, inputs, axes) for slot in range(len(node.inputs))) else None
        case "Softmax":
            return first
        case "LayerNormalization" if max(first, default=0) < from_end(node.attributes.get_int("axis", -1)):
            return first
        case "Concat" if from_end(node.attributes.get_int("axis", 0)) not in first:
            return first if all(inputs.get(slot) == first for slot in range(len(node.inputs))) else None
        case "Transpose":
            order = editing.permutation(node)
            return Axes(from_end(order.index(axis + rank)) for axis in first)
        case "MatMul" if (-1 in first) == (-2 in inputs.get(1, ())):
            return (first - {-1}) | (inputs.get(1, Axes()) - {-2})
        case "Reshape" | "Squeeze" | "Unsqueeze" if len(first) == 1:
            return _reshaped(dims(operand(node)), min(first), dims(node.outputs[0]))
        case "Gather" | "Slice" if pick := picked(node, first):
            return first if pick.stop is None else Axes()
    return Axes() if is_mean(node, first) else None


def picked(node: ir.Node, axes: Axes) -> slice | None:
    """The leading tokens that a Gather or Slice takes, or with no stop, all the others."""
    shape = dims(operand(node))
    arguments = editing.arguments(node) if node.op_type in ("Gather", "Slice") else []
    match node.op_type, [None if each is None else each.ravel().tolist() for each in arguments]:
        case "Gather", [[row]]:
            start, stop, axis = row, row + 1, node.attributes.get_int("axis", 0)
        case "Slice", [[start], [stop], [axis]] | [[start], [stop], [axis], [1]]:
            stop = None if stop >= count([shape[axis]]) else stop
        case _:
            return None
    is_leading = start >= 0 and start <= (stop or start) <= _MOST_LEADING and stop != 0
    return slice(start, stop) if is_leading and axes == {axis % len(shape) - len(shape)} else None


def is_mean(node: ir.Node, axes: Axes) -> bool:
    """Whether it averages over the tokens."""
    if node.op_type != "ReduceMean" or (over := editing.constant(editing.optional(node, 1))) is None:
        return False
    rank = len(dims(operand(node)))
    return len(axes) == 1 and axes <= {axis % rank - rank for axis in over.ravel().tolist()}


def _fits(node: ir.Node, slot: int, inputs: Mapping[int, Axes], axes: Axes) -> bool:
    """A table with a row for each token, such as a position's, would no longer fit."""
    shape = dims(operand(node, slot))
    return all(-axis > len(shape) or shape[axis] == 1 for axis in axes - inputs.get(slot, Axes()))


def _reshaped(before: list[editing.Dim], axis: int, after: list[editing.Dim]) -> Axes | None:
    def split(shape: list[editing.Dim], at: int) -> tuple[editing.Dim, int]:
        return shape[at], count(shape[len(shape) + at + 1 :])

    return next((Axes({at}) for at in range(-len(after), 0) if split(after, at) == split(before, axis)), None)
