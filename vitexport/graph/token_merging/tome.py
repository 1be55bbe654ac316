"""ToMe (Bolya et al. 2023, arXiv:2210.09461): after each attention, the most similar pairs are averaged."""

from functools import partial

import numpy as np
import onnx_ir as ir

from vitexport.errors import InputError
from vitexport.graph.editing import FP32, Emitter
from vitexport.graph.token_merging.blocks import Block, require_blocks
from vitexport.graph.token_merging.operators import as_row, top, unit_length
from vitexport.graph.token_merging.rewiring import Step, find_readout, rewire


def merge_tokens(model: ir.Model, each: int, first_block: int = 0) -> list[int]:
    """In place, `each` tokens in every block from the first named. Returns how many each block leaves."""
    blocks = require_blocks(model)
    tokens = blocks[0].tokens
    if each > (tokens - 1) // 2:
        raise InputError(
            f"A block can merge at most half of its {tokens - 1} patches.",
            f"Pass `merge_tokens={(tokens - 1) // 2}` or less.",
        )
    if first_block >= len(blocks):
        raise InputError(
            f"Merging from block {first_block} on would save nothing.",
            f"Pass `merge_from={len(blocks) - 1}` or less.",
        )
    if (leading := find_readout(model, blocks[first_block]).leading) > 1:
        raise InputError(
            f"`merge_tokens` keeps only the first token in its place, and this model reads {leading}.",
            "Use `merge_schedule`.",
        )
    steps: dict[Block, tuple[Step, int]] = {}
    left = []
    for block in blocks[first_block:]:
        if pairs := min(each, (tokens - 1) // 2):
            steps[block] = partial(_step, block, pairs), (tokens := tokens - pairs)
        left.append(tokens)
    rewire(model, steps)
    return left


def _step(
    block: Block, pairs: int, emit: Emitter, tokens: int, sizes: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    """The tokens that are left keep their order."""
    stream, keys = block.stream, block.keys
    sources, targets = _closest_pairs(emit, keys, sizes, tokens, pairs)
    kept = _others(emit, sources, tokens, pairs)

    def rows(values: ir.Value, positions: ir.Value) -> ir.Value:
        return emit.op("GatherND", values, positions, batch_dims=1)

    # Row i, column j: the size of source j if kept token i takes it in.
    taken = emit.op("Cast", emit.op("Equal", kept, as_row(emit, targets)), to=FP32)
    taken.type = stream.type
    if sizes is not None:
        taken = emit.op("Mul", taken, as_row(emit, rows(sizes, sources)))
    own = emit.constant(1, "one") if sizes is None else rows(sizes, kept)
    grown = emit.op("Add", emit.op("ReduceSum", taken, emit.integers(2)), own)

    # The weighted mean, as a small change to each target: a sum of tokens times sizes could overflow FP16.
    pull = emit.op("Sub", rows(stream, sources), rows(stream, targets))
    merged = emit.op("Add", rows(stream, kept), emit.op("MatMul", emit.op("Div", taken, grown), pull))
    return merged, grown


def _closest_pairs(
    emit: Emitter, keys: ir.Value, sizes: ir.Value | None, tokens: int, pairs: int
) -> tuple[ir.Value, ir.Value]:
    """Bipartite soft matching: each even token from 2 on picks the odd one with the most similar key.

    The closest picks win. Returns both ends' positions, as (batch, pairs, 1).
    """
    unit = unit_length(emit, keys)

    def even_by_odd(op_type: str, values: ir.Value) -> ir.Value:
        even, odd = (emit.op("Slice", values, *map(emit.integers, (start, tokens, 1, 2))) for start in (2, 1))
        return emit.op(op_type, even, as_row(emit, odd))

    similarity = even_by_odd("MatMul", unit)
    if sizes is not None:
        # Ward's cost: moving tokens that stand for many patches adds more error.
        inverse_sizes = even_by_odd("Add", emit.op("Reciprocal", sizes))
        similarity = emit.op("Div", emit.op("Sub", similarity, emit.constant(1, "one")), inverse_sizes)
    winners = top(emit, emit.op("ReduceMax", similarity, emit.integers(2)), pairs, largest=True)
    picks = emit.op("GatherND", emit.op("ArgMax", similarity, axis=2), winners, batch_dims=1)

    def position(index: ir.Value, start: int) -> ir.Value:
        return emit.op("Add", emit.op("Add", index, index), emit.integers(start))

    return position(winners, 2), position(picks, 1)


def _others(emit: Emitter, positions: ir.Value, tokens: int, taken: int) -> ir.Value:
    """All other positions, rising. The taken ones are ranked last, and no two ranks are equal."""
    everywhere = emit.constant(np.arange(tokens)[:, None], "positions", np.int64)
    is_taken = emit.op("Cast", emit.op("Equal", everywhere, as_row(emit, positions)), to=ir.DataType.INT64)
    penalty = emit.op("Mul", emit.op("ReduceSum", is_taken, emit.integers(2)), emit.integers(tokens))
    return top(emit, emit.op("Add", penalty, everywhere), tokens - taken, largest=False)
