"""The attentions that TensorRT can fuse in 8 bits. One that does not fuse is slower than it was in FP16."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import count, dims, operand
from vitexport.graph.layers import averaging_softmax
from vitexport.precision.ranges import Range

_HEAD_SIZES = (16, 32, 64)
_TOKENS = range(65, 512 + 1)
"""TensorRT-RTX fuses 65 in FP8, and not 17. The other limits are NVIDIA's, for INT8."""

Operand = tuple[ir.Node, int]


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    softmax: ir.Node
    context: ir.Node

    @property
    def nodes(self) -> Iterator[ir.Node]:
        """Up to the next layer's input. It fuses only if no Cast comes before that is quantized."""
        yield from (self.scores, self.softmax, last := self.context)
        while move := editing.sole_consumer(last.outputs[0], "Transpose", "Reshape"):
            yield (last := move)

    def peaks(self, ranges: Mapping[str, Range]) -> dict[Operand, float]:
        """Of the queries, keys, probabilities and values."""
        operands = ((node, slot) for node in (self.scores, self.context) for slot in (0, 1))
        return {each: ranges[str(operand(*each).name)].peak for each in operands}


def find_attentions(model: ir.Model) -> list[Attention]:
    """Not those with a bias on their scores, as after token merging."""
    found = []
    for context in editing.nodes(model, "MatMul"):
        softmax = averaging_softmax(context)
        scores = editing.private_producer(operand(softmax), "MatMul") if softmax else None
        if softmax is None or scores is None or len(shape := dims(scores.outputs[0])) != 4:
            continue
        is_fixed = any(map(editing.is_constant, (*scores.inputs, *context.inputs)))
        fits = (
            all(count([side]) in _TOKENS for side in shape[2:]) and dims(operand(scores))[-1] in _HEAD_SIZES
        )
        if fits and not is_fixed:
            found.append(Attention(scores, softmax, context))
    return found
