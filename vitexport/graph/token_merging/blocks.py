"""The transformer blocks of a graph that has been through the exact rewrites."""

from dataclasses import dataclass

import onnx_ir as ir

from vitexport.errors import InputError, opt
from vitexport.graph import editing
from vitexport.graph.editing import count, dims, operand
from vitexport.targets import OLDEST

MAX_TOKENS = OLDEST.largest_top_k
UNSUITED = "Export without it. It needs unbiased attention, and a result from leading tokens or their mean."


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
