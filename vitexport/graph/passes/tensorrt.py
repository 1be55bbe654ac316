"""What TensorRT 10.3's parser needs."""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, count, dims, operand, optional
from vitexport.graph.passes import Refusal, for_each

_TO_THE_END = np.iinfo(np.int64).max


@for_each("LayerNormalization")
def add_norm_biases(norm: ir.Node) -> bool:
    """Every LayerNormalization gets a bias, of zeros if it had none.

    TensorRT's layer wants a scale and a bias of one shape, and 10.3's parser fills a missing bias with a
    scalar.
    """
    if editing.optional(norm, 2) is not None:
        return False
    shape = [count([side]) for side in dims(operand(norm, 1))]
    editing.set_operand(norm, 2, Emitter(norm).constant(np.zeros(shape), "bias"))
    return True


def _log_softmax(node: ir.Node) -> bool:
    emit, axis = Emitter(node), node.attributes.get_int("axis", -1)
    _, shifted, logarithm = _log_sum(emit, operand(node), emit.integers(axis))
    editing.replace(node.outputs[0], emit.op("Sub", shifted, logarithm))
    return True


def _log_sum_exp(node: ir.Node) -> bool:
    emit, axes = Emitter(node), optional(node, 1)
    does_nothing = node.attributes.get_int("noop_with_empty_axes")
    if does_nothing or not editing.has_constant_arguments(node):
        raise Refusal("its axes may be empty, or are not constant")
    peak, _, logarithm = _log_sum(emit, operand(node), axes)
    result = emit.op("Add", peak, logarithm)
    if not node.attributes.get_int("keepdims", 1):
        result = emit.op("Squeeze", result, axes)
    editing.replace(node.outputs[0], result)
    return True


def _log_sum(emit: Emitter, values: ir.Value, axes: ir.Value | None) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The peak, the values less that, and the logarithm of their exponentials' sum."""
    peak = emit.op("ReduceMax", values, axes)
    shifted = emit.op("Sub", values, peak)
    return peak, shifted, emit.op("Log", emit.op("ReduceSum", emit.op("Exp", shifted), axes))


def _pad(node: ir.Node) -> bool:
    """Negative pads crop."""
    pads, axes = constant(operand(node, 1)), optional(node, 3)
    if pads is None or pads.min() >= 0:
        return False
    emit, (before, after) = Emitter(node), np.minimum(pads, 0).reshape(2, -1)
    starts, ends = emit.integers(*-before), emit.integers(*np.where(after, after, _TO_THE_END))
    axes = emit.integers(*range(len(before))) if axes is None else axes
    node.replace_input_with(0, emit.op("Slice", operand(node), starts, ends, axes))
    node.replace_input_with(1, emit.integers(*np.maximum(pads, 0)))
    return True


def _slice(node: ir.Node) -> bool:
    """Without axes, it wants a start for each."""
    if optional(node, 3) is not None or not dims(starts := operand(node, 1)):
        return False
    assert starts.dtype is not None
    axes = Emitter(node).constant(range(editing.count(dims(starts))), "axes", starts.dtype.numpy())
    editing.set_operand(node, 3, axes)
    return True


def _pow(node: ir.Node) -> bool:
    kind, exponent = operand(node).dtype, operand(node, 1)
    if kind is None or not kind.is_floating_point() or exponent.dtype == kind:
        return False
    node.replace_input_with(1, Emitter(node).op("Cast", exponent, to=kind))
    return True


def _gemm(node: ir.Node) -> bool:
    emit, changed = Emitter(node), False
    for slot, name in ((1, "alpha"), (2, "beta")):
        if (factor := node.attributes.get_float(name, 1.0)) != 1:
            del node.attributes[name]
            if (value := optional(node, slot)) is not None:
                node.replace_input_with(slot, emit.op("Mul", value, emit.constant(factor, name)))
            changed = True
    return changed


_REWRITES = {
    "LogSoftmax": _log_softmax,
    "ReduceLogSumExp": _log_sum_exp,
    "Pad": _pad,
    "Slice": _slice,
    "Pow": _pow,
    "Gemm": _gemm,
}


@for_each(*_REWRITES)
def avoid_parser_faults(node: ir.Node) -> bool:
    """Operators that TensorRT 10.3's parser refuses or misreads become ones that it honours."""
    return _REWRITES[node.op_type](node)
