"""Multiplying a linear layer's output by a number, as attention does, is folded into its weight."""

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import dims, operand
from vitexport.graph.linear import Linear

_ONLY_MOVE_VALUES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")


def fold_scales(model: ir.Model) -> int:
    return sum(_rewrite(node, 0) or _rewrite(node, 1) for node in editing.nodes(model, "Mul"))


def _rewrite(mul: ir.Node, slot: int) -> bool:
    scaled, factor = operand(mul, slot), editing.constant(operand(mul, 1 - slot))
    if factor is None or factor.size != 1 or factor.ndim > len(dims(scaled)):
        return False
    linear = source_linear(scaled)
    if linear is None:
        return False
    linear.set_weight(linear.weight * factor.item())
    if linear.add:
        linear.set_bias(linear.bias * factor.item())
    editing.replace(mul.outputs[0], scaled)
    assert mul.graph is not None
    mul.graph.remove(mul, safe=True)
    return True


def source_linear(value: ir.Value) -> Linear | None:
    """The layer whose output reaches `value` rearranged but unchanged, and reaches nothing else."""
    while node := editing.private_producer(value, *_ONLY_MOVE_VALUES):
        value = operand(node)
    return Linear.making(value) if editing.sole_consumer(value) else None
