"""Constant arithmetic that goes into the weights of the layer before it."""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, dims, operand
from vitexport.graph.layers import Linear
from vitexport.graph.passes import Refusal, for_each

_ONLY_MOVE_VALUES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze")


@for_each("BatchNormalization")
def fold_batch_norms(norm: ir.Node) -> bool:
    """BatchNorm on a linear layer's flattened tokens, as LeViT has, is folded into the layer."""
    rows = operand(norm)
    flatten = editing.private_producer(rows, "Reshape")
    source = operand(flatten) if flatten else rows
    linear = Linear.making(source) if editing.sole_consumer(source) else None
    if linear is None or dims(rows)[1:] != [linear.shape[1]] or norm.attributes.get_int("training_mode"):
        raise Refusal("it is not fixed statistics on one linear layer's channels")
    if not all(map(editing.is_constant, norm.inputs[1:])):
        raise Refusal("its parameters are not constant")
    scale, shift, mean, variance = (np.asarray(constant(value), np.float64) for value in norm.inputs[1:])
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    editing.replace(norm.outputs[0], rows)
    linear.set_weight(linear.weight * factor)
    linear.set_bias((linear.bias - mean) * factor + shift)
    return True


@for_each("Conv")
def fold_shifts(convolution: ir.Node) -> bool:
    """A constant that is added to each of a convolution's channels goes into its bias.

    A detector's frozen BatchNorm is a Mul and an Add, of which onnxsim folds only the first. The second would
    stand between the convolution and its ReLU, which integer kernels apply for nothing.
    """
    maps, kernel = convolution.outputs[0], dims(operand(convolution, 1))
    add = editing.sole_consumer(maps, "Add")
    shift = constant(next((each for each in add.inputs if each is not maps), None)) if add else None
    if add is None or shift is None or not kernel or not editing.has_constant_arguments(convolution):
        return False
    sides = (1,) * (len(kernel) - shift.ndim) + shift.shape
    if sides != (1, kernel[0], *(1,) * (len(kernel) - 2)):
        raise Refusal("what is added is not one number for each channel")
    bias = constant(editing.optional(convolution, 2))
    folded = np.ravel(shift) + (0 if bias is None else bias)
    editing.set_operand(convolution, 2, Emitter(convolution).constant(folded, "bias"))
    editing.replace(add.outputs[0], maps)
    return True


@for_each("Mul", "Div")
def fold_scales(node: ir.Node) -> bool:
    """Multiplying a linear layer's output by a constant is folded into its weight.

    That is attention's scale, before or after the scores are made, and LayerScale's factor for each channel.
    """
    return _fold_scale(node, 0) or (node.op_type == "Mul" and _fold_scale(node, 1))


def _fold_scale(node: ir.Node, slot: int) -> bool:
    scaled, factor = operand(node, slot), editing.constant(operand(node, 1 - slot))
    if factor is None or factor.ndim > len(dims(scaled)) or (node.op_type == "Div" and not factor.all()):
        return False
    if factor.size == 1:
        linear = _source_linear(scaled)
    else:
        by_channel = factor.size == factor.shape[-1] == dims(scaled)[-1] and editing.sole_consumer(scaled)
        linear = Linear.making(scaled) if by_channel else None
    if linear is None:
        return False
    factor = factor.ravel() if node.op_type == "Mul" else 1 / factor.ravel()
    linear.set_weight(linear.weight * factor)
    if linear.add:
        linear.set_bias(linear.bias * factor)
    editing.replace(node.outputs[0], scaled)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return True


def _source_linear(value: ir.Value) -> Linear | None:
    """A layer that `value` is proportional to, and whose output reaches nothing else."""
    while node := editing.private_producer(value, *_ONLY_MOVE_VALUES):
        value = operand(node)
    if not editing.sole_consumer(value):
        return None
    if linear := Linear.making(value):
        return linear
    if product := editing.producer(value, "MatMul"):
        return _source_linear(operand(product, 0)) or _source_linear(operand(product, 1))
    return None
