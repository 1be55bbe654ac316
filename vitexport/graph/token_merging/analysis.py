"""The transformer blocks of a rewritten graph, and how its token axis runs on from them to the result."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.errors import InputError, opt
from vitexport.graph import editing
from vitexport.graph.editing import count, dims, operand
from vitexport.targets import OLDEST

MAX_TOKENS = OLDEST.largest_top_k
UNSUITED = "Export without it. It needs unbiased attention, and a result from leading tokens or their mean."
Axes = frozenset[int]
"""Counted from the end, as broadcasting counts. Attention's scores have two, and the class token none."""
_MOST_LEADING = 8
"""A class token, a distillation token and registers."""


@dataclass(frozen=True)
class Block:
    queries: ir.Value
    keys: ir.Value
    """Both are (batch, tokens, channels), before they are cut into heads."""
    heads: int
    scale: float
    """What their product is multiplied by, to give the scores."""
    stream: ir.Value
    """All tokens, once the attention's output has been added to them."""

    @property
    def tokens(self) -> int:
        return count(dims(self.stream)[1:2])


@dataclass(frozen=True)
class Readout:
    """How a model gets its result from the tokens."""

    leading: int
    """So many are picked by their places, as class and distillation tokens are. They must not move."""
    pools: bool
    """Whether it takes a mean of them."""


def find_blocks(model: ir.Model) -> list[Block]:
    """Those after which merging saves work. A last one that computes only the class token is not one."""
    softmaxes = [node for node in editing.nodes(model, "Softmax") if len(dims(operand(node))) == 4]
    tokens = dims(operand(softmaxes[-1]))[-1] if softmaxes else None
    blocks, softmax = [], None
    for node in model.graph:
        if node in softmaxes and dims(operand(node))[2:] == [tokens, tokens]:
            softmax = node
        elif softmax is not None and node.op_type == "LayerNormalization":
            blocks.append(_block(softmax, operand(node)))
            softmax = None
    return list(filter(None, blocks))


def require_blocks(model: ir.Model) -> list[Block]:
    if not (blocks := find_blocks(model)):
        raise InputError("Tokens cannot be merged: the model has no attention block that suits it.", UNSUITED)
    if blocks[0].tokens > MAX_TOKENS:
        raise InputError(
            f"Merging takes up to {MAX_TOKENS:,} tokens, and the model has {blocks[0].tokens:,}.",
            f"Use a smaller {opt.size}.",
        )
    return blocks


def find_readout(model: ir.Model, first: Block) -> Readout:
    """It refuses a model that needs each token in its place after that block."""
    held, leading, pools = {first.stream: Axes({-2})}, 0, False
    for node in model.graph:
        if not (inputs := {slot: held[value] for slot, value in enumerate(node.inputs) if value in held}):
            continue
        if (axes := follow(node, inputs)) is None:
            raise needs_every_token(node)
        pick = picked(node, inputs.get(0, Axes()))
        leading = max(leading, (pick.stop or pick.start) if pick else 0)
        pools |= is_mean(node, inputs.get(0, Axes()))
        held.update({node.outputs[0]: axes} if axes else {})
    if any(output in held for output in model.graph.outputs):
        raise InputError("Tokens cannot be merged: the model gives an output for each.", UNSUITED)
    return Readout(leading, pools)


def needs_every_token(node: ir.Node) -> InputError:
    return InputError(
        f"Tokens cannot be merged: {node.op_type} in {editing.layer_of(node)} needs them in their places.",
        UNSUITED,
    )


def _block(softmax: ir.Node, stream: ir.Value) -> Block | None:
    batch, heads, _, tokens = dims(operand(softmax))
    product, scale = _unscaled(operand(softmax))
    if (scores := editing.producer(product, "MatMul")) is None or dims(stream)[:-1] != [batch, tokens]:
        return None
    sources = []
    for value in (operand(scores), operand(scores, 1)):
        value, factor = _unscaled(value)
        while dims(value)[:-1] != [batch, tokens]:
            if (move := editing.producer(value, "Transpose", "Reshape")) is None:
                return None
            value, further = _unscaled(operand(move))
            factor *= further
        sources.append(value)
        scale *= factor
    return Block(sources[0], sources[1], count([heads]), scale, stream)


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """What it was before any constant factors, and their product."""
    scale = 1.0
    while node := editing.producer(value, "Mul", "Div"):
        if (factor := editing.constant(operand(node, 1))) is None or factor.size != 1:
            break
        value, scale = operand(node), scale * factor.item() ** (1 if node.op_type == "Mul" else -1)
    return value, scale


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
    shape, stop = dims(operand(node)), None
    arguments = editing.arguments(node) if node.op_type in ("Gather", "Slice") else []
    match node.op_type, arguments:
        case "Gather", [int(row)] | [[int(row)]]:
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
