"""Putting merge steps into a graph, and making all that follows work on the tokens that are left."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.errors import InputError
from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, dims, operand
from vitexport.graph.token_merging import token_axes
from vitexport.graph.token_merging.blocks import UNSUITED, Block
from vitexport.graph.token_merging.token_axes import Axes

Step = Callable[[Emitter, int, ir.Value | None], tuple[ir.Value, ir.Value]]
"""From the number of tokens and their sizes, to the tokens that are left and theirs.

A size is how many patches a token stands for. They are (batch, tokens, 1), or None for all ones.
"""


@dataclass(frozen=True)
class Readout:
    """How a model gets its result from the tokens."""

    leading: int
    """So many are picked by their places, as class and distillation tokens are. They must not move."""
    pools: bool
    """Whether it takes a mean of them."""


@dataclass(frozen=True)
class _Tokens:
    """How a value holds tokens once some have been merged."""

    axes: Axes
    count: int
    sizes: ir.Value

    def shape_of(self, value: ir.Value) -> list[Dim]:
        sides = enumerate(dims(value), -len(dims(value)))
        return [self.count if axis in self.axes else side for axis, side in sides]


def find_readout(model: ir.Model, first: Block) -> Readout:
    """It refuses a model that needs each token in its place after that block."""
    held, leading, pools = {first.stream: Axes({-2})}, 0, False
    for node in model.graph:
        if not (inputs := {slot: held[value] for slot, value in enumerate(node.inputs) if value in held}):
            continue
        if (axes := token_axes.follow(node, inputs)) is None:
            raise _needs_every_token(node)
        pick = token_axes.picked(node, inputs.get(0, Axes()))
        leading = max(leading, (pick.stop or pick.start) if pick else 0)
        pools |= token_axes.is_mean(node, inputs.get(0, Axes()))
        held.update({node.outputs[0]: axes} if axes else {})
    if any(output in held for output in model.graph.outputs):
        raise InputError("Tokens cannot be merged: the model gives an output for each.", UNSUITED)
    return Readout(leading, pools)


def rewire(model: ir.Model, steps: Mapping[Block, tuple[Step, int]]) -> None:
    """In place. Each step comes with the number of tokens that it leaves."""
    by_stream = {block.stream: block for block in steps}
    held: dict[ir.Value, _Tokens] = {}
    for node in list(model.graph):
        _adapt(node, held)
        if (block := by_stream.get(node.outputs[0])) is None:
            continue
        (step, left), before, readers = steps[block], held.get(block.stream), list(block.stream.uses())
        emit = Emitter(node, f"{editing.layer_of(node)}.merge", after=True)
        merged, sizes = step(emit, before.count, before.sizes) if before else step(emit, block.tokens, None)
        merged.type, merged.shape = block.stream.type, block.stream.shape
        held[merged] = _Tokens(Axes({-2}), left, sizes)
        for reader, slot in readers:
            reader.replace_input_with(slot, merged)
    # Only now, since the token axes are followed by the shapes as they were.
    for value, tokens in held.items():
        value.shape = ir.Shape(tokens.shape_of(value))
    editing.tidy(model)


def _adapt(node: ir.Node, held: dict[ir.Value, _Tokens]) -> None:
    inputs = {slot: held[value] for slot, value in enumerate(node.inputs) if value in held}
    if not inputs:
        return
    tokens, output, emit = next(iter(inputs.values())), node.outputs[0], Emitter(node)
    axes = token_axes.follow(node, {slot: each.axes for slot, each in inputs.items()})
    if axes is None or any(each.count != tokens.count for each in inputs.values()):
        raise _needs_every_token(node)
    if token_axes.is_mean(node, tokens.axes):
        _weigh_by_size(node, tokens)
    if not axes:
        return
    if pick := token_axes.picked(node, tokens.axes):
        sizes = emit.op("Slice", tokens.sizes, *map(emit.integers, (pick.start, tokens.count, 1)))
        tokens = _Tokens(axes, tokens.count - pick.start, sizes)
    held[output] = _Tokens(axes, tokens.count, tokens.sizes)
    shape = held[output].shape_of(output)
    if node.op_type == "Reshape":
        node.replace_input_with(1, emit.shape(shape))
    elif node.op_type == "Softmax" and -1 in axes:
        # Proportional attention: a token that stands for n patches draws the attention of n.
        bias = emit.reshape(emit.op("Log", tokens.sizes), [shape[0], *[1] * (len(shape) - 2), tokens.count])
        node.replace_input_with(0, emit.op("Add", operand(node), bias))


def _weigh_by_size(mean: ir.Node, tokens: _Tokens) -> None:
    """So that it is still the mean over the patches."""
    emit, shape = Emitter(mean), tokens.shape_of(operand(mean))
    weights = emit.op("Div", tokens.sizes, emit.op("ReduceMean", tokens.sizes, emit.integers(1)))
    along = [side if axis in tokens.axes else 1 for axis, side in enumerate(shape, -len(shape))]
    mean.replace_input_with(0, emit.op("Mul", operand(mean), emit.reshape(weights, [shape[0], *along[1:]])))


def _needs_every_token(node: ir.Node) -> InputError:
    return InputError(
        f"Tokens cannot be merged: {node.op_type} in {editing.layer_of(node)} needs them in their places.",
        UNSUITED,
    )
