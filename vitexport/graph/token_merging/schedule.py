"""Merging by a schedule: a few blocks each keep the tokens that are important and unlike the others.

Every other token is averaged into the kept one whose key is most like its own.
Shapes are static, and there is no scatter or sort, for TensorRT 10.3.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vitexport.errors import InputError, opt
from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, count, dims, operand
from vitexport.graph.token_merging import analysis
from vitexport.graph.token_merging.analysis import Axes, Block, Readout

_FLOOR = 0.2
"""Of the mean importance, added to each: a token that is ignored in this block may matter in the next."""
_TIE_BREAK = 1e-6
"""Of two tokens that are equally important, the earlier is more so by this fraction for each place."""


@dataclass(frozen=True)
class _Tokens:
    """How a value holds tokens once some have been merged."""

    axes: Axes
    count: int
    sizes: ir.Value
    """How many patches each stands for, as (batch, tokens, 1)."""

    def shape_of(self, value: ir.Value) -> list[Dim]:
        sides = enumerate(dims(value), -len(dims(value)))
        return [self.count if axis in self.axes else side for axis, side in sides]


def even_schedule(model: ir.Model, each: int, first_block: int = 0) -> dict[int, int]:
    """`each` tokens fewer in every block from the first on, and at most half of its patches."""
    blocks = analysis.require_blocks(model)
    if first_block >= len(blocks):
        raise InputError(
            f"Merging from block {first_block} on would save nothing.",
            f"Pass {opt.merge_from(len(blocks) - 1)} or less.",
        )
    tokens, fixed = blocks[0].tokens, max(analysis.find_readout(model, blocks[first_block]).leading, 1)
    if each > (most := (tokens - fixed) // 2):
        raise InputError(
            f"A block can merge at most half of its {tokens - fixed} patches.",
            f"Pass {opt.merge_tokens(most)} or less.",
        )
    schedule = {}
    for block in range(first_block, len(blocks)):
        if fewer := min(each, (tokens - fixed) // 2):
            schedule[block] = tokens = tokens - fewer
    return schedule


def merge_by_schedule(model: ir.Model, schedule: Mapping[int, int], of_tokens: int | None = None) -> int:
    """In place. The schedule gives the tokens that each of its blocks keeps. Returns the number of steps."""
    blocks = analysis.require_blocks(model)
    if max(schedule) >= len(blocks):
        raise InputError(
            f"Merging in block {max(schedule)} would save nothing.",
            f"The blocks of {opt.merge_schedule} are from 0 to {len(blocks) - 1}.",
        )
    readout, tokens = analysis.find_readout(model, blocks[min(schedule)]), blocks[0].tokens
    if of_tokens and of_tokens != tokens:
        schedule = {at: max(kept * tokens // of_tokens, readout.leading + 1) for at, kept in schedule.items()}
    if not all(readout.leading < kept < tokens for kept in schedule.values()):
        raise InputError(
            f"The model has {tokens} tokens, of which {readout.leading} must stay as they are.",
            f"In {opt.merge_schedule}, keep from {readout.leading + 1} to {tokens - 1}.",
        )
    _rewire(model, {blocks[at]: kept for at, kept in schedule.items()}, readout)
    return len(schedule)


def _rewire(model: ir.Model, kept: Mapping[Block, int], readout: Readout) -> None:
    """Puts a merge step after each block, and makes all that follows work on the tokens that are left."""
    by_stream = {block.stream: block for block in kept}
    held: dict[ir.Value, _Tokens] = {}
    for node in list(model.graph):
        _adapt(node, held)
        if (block := by_stream.get(node.outputs[0])) is None:
            continue
        before, readers = held.get(block.stream), list(block.stream.uses())
        emit = Emitter(node, f"{editing.layer_of(node)}.merge", after=True)
        merged, sizes = _step(emit, block, readout, before, kept[block])
        merged.type, merged.shape = block.stream.type, block.stream.shape
        held[merged] = _Tokens(Axes({-2}), kept[block], sizes)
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
    axes = analysis.follow(node, {slot: each.axes for slot, each in inputs.items()})
    if axes is None or any(each.count != tokens.count for each in inputs.values()):
        raise analysis.needs_every_token(node)
    if analysis.is_mean(node, tokens.axes):
        _weigh_by_size(node, tokens)
    if not axes:
        return
    if pick := analysis.picked(node, tokens.axes):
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


def _step(
    emit: Emitter, block: Block, readout: Readout, before: _Tokens | None, keep: int
) -> tuple[ir.Value, ir.Value]:
    """The tokens that are left, and their sizes. Before the first step, all sizes are 1."""
    tokens, sizes = (before.count, before.sizes) if before else (block.tokens, None)
    importance = _importance(emit, block, readout, tokens, sizes)
    # One LayerNormalization both centres the keys and gives them unit length.
    width = count(dims(block.keys)[-1:])
    scale, bias = emit.constant(np.full(width, width**-0.5), "scale"), emit.constant(np.zeros(width), "bias")
    unit = emit.op("LayerNormalization", block.keys, scale, bias)
    similarity = emit.op("MatMul", unit, _as_row(emit, unit))
    kept = _choose(emit, importance, similarity, readout.leading, tokens, keep)
    members = _assign(emit, similarity, kept, readout.leading, tokens, keep)

    weights = emit.op("Sqrt", importance if sizes is None else emit.op("Mul", importance, sizes))
    weights = emit.op("Where", members, _as_row(emit, weights), emit.constant(0, "zero"))
    weights = emit.op("Div", weights, emit.op("ReduceSum", weights, emit.integers(2)))
    means = emit.op("MatMul", weights, block.stream)
    # A mean is shorter than what it is made of. Restoring its length takes two fifths off the error.
    wanted, length = (emit.op("ReduceL2", each, emit.integers(2)) for each in (block.stream, means))
    wanted = emit.op("MatMul", weights, wanted)
    stretch = emit.op("Div", wanted, emit.op("Add", length, emit.constant(1e-12, "tiny")))
    patches = emit.constant(1, "one") if sizes is None else _as_row(emit, sizes)
    patches = emit.op("Where", members, patches, emit.constant(0, "zero"))
    return emit.op("Mul", means, stretch), emit.op("ReduceSum", patches, emit.integers(2))


def _importance(
    emit: Emitter, block: Block, readout: Readout, tokens: int, sizes: ir.Value | None
) -> ir.Value:
    """The attention that each token gets from the class token, or in a pooled model from the mean query.

    That one row is computed apart, so that the attention itself still fuses into one kernel.
    """
    if readout.leading and not readout.pools:
        query = emit.op("Slice", block.queries, *map(emit.integers, (0, 1, 1)))
    elif sizes is None:
        query = emit.op("ReduceMean", block.queries, emit.integers(1))
    else:
        fractions = emit.op("Mul", _as_row(emit, sizes), emit.constant(1 / block.tokens, "fraction"))
        query = emit.op("MatMul", fractions, block.queries)
    size = count(dims(block.keys)[-1:]) // block.heads
    own_head = emit.constant(block.scale * np.eye(block.heads).repeat(size, axis=1), "heads")
    scores = emit.op("MatMul", block.keys, _as_row(emit, emit.op("Mul", query, own_head)))
    if sizes is not None:
        scores = emit.op("Add", scores, emit.op("Log", sizes))
    # Over the heads, a root of squares favours the token that one head needs much.
    attention = emit.op("ReduceL2", emit.op("Softmax", scores, axis=1), emit.integers(2))
    floor = emit.op("Mul", emit.op("ReduceMean", attention, emit.integers(1)), emit.constant(_FLOOR, "floor"))
    ranks = emit.constant(1 + _TIE_BREAK * np.arange(tokens, 0, -1)[:, None], "tie_break")
    return emit.op("Mul", emit.op("Add", attention, floor), ranks)


def _choose(
    emit: Emitter, importance: ir.Value, similarity: ir.Value, leading: int, tokens: int, keep: int
) -> ir.Value:
    """The leading tokens, then those with most importance times distance to any more important one."""
    is_patch = np.arange(tokens)[:, None] >= leading
    importance = emit.op("Mul", importance, emit.constant(is_patch, "is_patch"))
    outranked = emit.op("Less", importance, _as_row(emit, importance))
    nearest = emit.op("Where", outranked, similarity, emit.constant(-1, "opposite"))
    distance = emit.op("Sub", emit.constant(1, "one"), emit.op("ReduceMax", nearest, emit.integers(2)))
    first = emit.constant(100 * (leading - np.arange(tokens)[:, None]).clip(0), "first")
    merit = emit.op("Add", emit.op("Mul", importance, distance), first)
    return emit.outputs("TopK", 2, merit, emit.integers(keep), axis=1, largest=1)[1]


def _assign(
    emit: Emitter, similarity: ir.Value, kept: ir.Value, leading: int, tokens: int, keep: int
) -> ir.Value:
    """Row i, column j: whether kept token i takes in token j. A leading one takes only itself."""
    rows = emit.op("GatherND", similarity, kept, batch_dims=1)
    rows = emit.op("Sub", rows, emit.constant(4 * (np.arange(keep)[:, None] < leading), "closed"))
    is_itself = emit.op("Equal", kept, emit.constant(np.arange(tokens), "positions", np.int64))
    targets = emit.op("ArgMax", emit.op("Where", is_itself, emit.constant(2, "itself"), rows), axis=1)
    return emit.op("Equal", targets, emit.constant(np.arange(keep)[:, None], "places", np.int64))


def _as_row(emit: Emitter, column: ir.Value) -> ir.Value:
    return emit.transpose(column, [0, 2, 1])
