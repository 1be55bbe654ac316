"""Multi-head attention as it appears in a graph."""

from dataclasses import dataclass

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import dims, operand
from vitexport.graph.linear import Linear

Order = tuple[int, ...]

BY_HEAD: Order = (0, 2, 1, 3)
"""From (batch, tokens, heads, head size) to (batch, heads, tokens, head size), and back."""
BY_HEAD_TRANSPOSED: Order = (0, 2, 3, 1)
TOKENS_FIRST = {BY_HEAD: (1, 2, 0, 3), BY_HEAD_TRANSPOSED: (1, 2, 3, 0)}
"""The same moves at batch 1, from (tokens, 1, heads, head size)."""


@dataclass(frozen=True)
class Heads:
    """A linear layer whose output is cut into heads, and is read by nothing else."""

    linear: Linear
    count: int
    size: int

    @classmethod
    def making(cls, value: ir.Value, order: Order) -> "Heads | None":
        transpose = editing.private_producer(value, "Transpose")
        reshape = editing.private_producer(operand(transpose), "Reshape") if transpose else None
        if transpose is None or reshape is None or not editing.sole_consumer(operand(reshape)):
            return None
        linear, shape = Linear.making(operand(reshape)), dims(reshape.outputs[0])
        perm = tuple(editing.permutation(transpose))
        if linear is None or perm not in (order, TOKENS_FIRST[order]) or len(shape) != 4:
            return None
        *leading, count, size = shape
        if not (isinstance(count, int) and isinstance(size, int) and count * size == linear.shape[1]):
            return None
        same_tokens = dims(linear.input)[:-1] == (leading if perm == order else leading[::-1])
        return cls(linear, count, size) if same_tokens and (perm == order or 1 in leading) else None


def averaging_softmax(mix: ir.Node) -> ir.Node | None:
    """The Softmax whose weights a MatMul averages the rows of its second operand with."""
    softmax = editing.producer(operand(mix), "Softmax")
    last_axis = (-1, len(dims(operand(mix))) - 1)
    return softmax if softmax and softmax.attributes.get_int("axis", -1) in last_axis else None
