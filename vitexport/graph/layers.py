"""Recognising layers in a graph: linear layers, convolutions and attention heads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from vitexport.bundle import Floats
from vitexport.graph import editing
from vitexport.graph.editing import FP16, FP32, Emitter, constant, dims, operand

Order = tuple[int, ...]

BY_HEAD: Order = (0, 2, 1, 3)
"""From (batch, tokens, heads, head size) to (batch, heads, tokens, head size), and back."""
BY_HEAD_TRANSPOSED: Order = (0, 2, 3, 1)
TOKENS_FIRST = {BY_HEAD: (1, 2, 0, 3), BY_HEAD_TRANSPOSED: (1, 2, 3, 0)}
"""The same moves at batch 1, from (tokens, 1, heads, head size)."""


@dataclass
class _Weighted:
    node: ir.Node

    @property
    def name(self) -> str:
        return editing.layer_of(self.node)

    @property
    def input(self) -> ir.Value:
        return operand(self.node)

    def windows(self, maps: Floats) -> Floats:
        """What `weight` multiplies, from an input with the channels last."""
        return maps


@dataclass
class Linear(_Weighted):
    """A MatMul by a constant, then perhaps an Add of a constant."""

    add: ir.Node | None

    @classmethod
    def at(cls, matmul: ir.Node | None) -> "Linear | None":
        if matmul is None or matmul.op_type != "MatMul":
            return None
        weight = operand(matmul, 1)
        if not editing.is_constant(weight) or len(dims(weight)) != 2 or weight.dtype not in (FP32, FP16):
            return None
        add = editing.sole_consumer(matmul.outputs[0], "Add")
        return cls(matmul, add if add and adds_bias(add, dims(weight)[1:]) else None)

    @classmethod
    def making(cls, value: ir.Value) -> "Linear | None":
        """The layer whose output this is."""
        add = editing.producer(value, "Add")
        for candidate in add.inputs if add else (value,):
            layer = cls.at(candidate.producer() if candidate else None)
            if layer and layer.output is value:
                return layer
        return None

    @property
    def output(self) -> ir.Value:
        return (self.add or self.node).outputs[0]

    @property
    def shape(self) -> tuple[int, int]:
        """Input channels, then output channels."""
        inputs, outputs = dims(operand(self.node, 1))
        return int(inputs), int(outputs)  # type: ignore[arg-type]

    @property
    def weight(self) -> Floats:
        return np.asarray(constant(operand(self.node, 1)), np.float32)

    @property
    def bias(self) -> Floats:
        if self.add is None:
            return np.zeros(self.shape[1], np.float32)
        return np.asarray(constant(operand(self.add, self._bias_slot(self.add))), np.float32)

    @property
    def multiply_adds(self) -> int:
        return editing.count(dims(self.input)) * self.shape[1]

    def set_weight(self, weight: ArrayLike) -> None:
        # Always a new constant: the old one may be shared with another layer.
        old = operand(self.node, 1)
        self.node.replace_input_with(1, Emitter(self.node).constant(weight, "weight"))
        if not old.uses() and old.is_initializer() and old.graph is not None:
            del old.graph.initializers[str(old.name)]  # Now, or a pass would hold every weight twice.

    def set_bias(self, bias: ArrayLike) -> None:
        emit = Emitter(self.node, after=True)
        value = emit.constant(bias, "bias")
        if self.add is None:
            editing.replace(self.output, biased := emit.op("Add", None, value))
            self.add = biased.producer()
            assert self.add is not None
            self.add.replace_input_with(0, self.node.outputs[0])
        self.add.replace_input_with(self._bias_slot(self.add), value)

    def _bias_slot(self, add: ir.Node) -> int:
        return 1 if add.inputs[0] is self.node.outputs[0] else 0


def adds_bias(add: ir.Node, channels: list[editing.Dim]) -> bool:
    return any(each and editing.is_constant(each) and dims(each) == channels for each in add.inputs)


def emit_linear(emit: Emitter, value: ir.Value, weight: Floats, bias: Floats) -> ir.Value:
    value = emit.op("MatMul", value, emit.constant(weight, "weight"))
    return emit.op("Add", value, emit.constant(bias, "bias")) if bias.any() else value


def epilogue_of(product: ir.Node) -> str:
    """The operator that integer kernels fuse into a product: a MatMul's bias, or a Conv's ReLU."""
    return "Add" if product.op_type == "MatMul" else "Relu"


def norm_parameters(norm: ir.Node) -> tuple[Floats, Floats] | None:
    """The scale and bias of a LayerNormalization, if it is over the last axis alone and they are constant."""
    scale, bias = constant(operand(norm, 1)), editing.optional(norm, 2)
    last_axis = norm.attributes.get_int("axis", -1) in (-1, len(dims(operand(norm))) - 1)
    if not last_axis or scale is None or scale.ndim != 1 or (bias is not None and constant(bias) is None):
        return None
    return scale, np.zeros_like(scale) if bias is None else np.asarray(constant(bias))


def geometry(node: ir.Node, axes: int) -> Iterator[list[int]]:
    """The strides, dilations and pads of a window that slides along so many axes."""
    for name, default in (("strides", [1]), ("dilations", [1]), ("pads", [0, 0])):
        yield list(node.attributes.get_ints(name) or default * axes)


class Convolution(_Weighted):
    """A plain 2-D convolution, seen as a linear layer on each window."""

    @classmethod
    def at(cls, node: ir.Node | None) -> "Convolution | None":
        if node is None or node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
            return None
        is_fixed = editing.has_constant_arguments(node)
        has_pads = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        return cls(node) if is_fixed and has_pads and len(dims(operand(node, 1))) == 4 else None

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def activated(self) -> ir.Value:
        """The output, past a ReLU that follows it: integer kernels apply that for nothing."""
        relu = editing.sole_consumer(self.output, "Relu")
        return relu.outputs[0] if relu else self.output

    @property
    def shape(self) -> tuple[int, int]:
        """Input channels, then output channels."""
        return self._kernel_shape[1], self._kernel_shape[0]

    @property
    def weight(self) -> Floats:
        """Window values by output channels. The channel is the fastest index, as in integer kernels."""
        kernel = np.asarray(constant(operand(self.node, 1)), np.float32)
        return kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))

    @property
    def bias(self) -> Floats:
        bias = constant(editing.optional(self.node, 2))
        return np.zeros(self.shape[1], np.float32) if bias is None else bias.astype(np.float32)

    @property
    def multiply_adds(self) -> int:
        return editing.count(dims(self.output)) * math.prod(self._kernel_shape[1:])

    def as_kernel(self, weight: ArrayLike) -> np.ndarray:
        outputs, inputs, height, width = self._kernel_shape
        return np.reshape(weight, (height, width, inputs, outputs)).transpose(3, 2, 0, 1)

    def set_weight(self, weight: ArrayLike) -> None:
        self.node.replace_input_with(1, Emitter(self.node).constant(self.as_kernel(weight), "weight"))

    def set_bias(self, bias: ArrayLike) -> None:
        editing.set_operand(self.node, 2, Emitter(self.node).constant(bias, "bias"))

    def windows(self, maps: Floats) -> Floats:
        kernel = np.array(self._kernel_shape[2:])
        strides, dilations, (top, left, bottom, right) = geometry(self.node, 2)
        padded = np.pad(maps, ((0, 0), (top, bottom), (left, right), (0, 0)))
        view = sliding_window_view(padded, tuple((kernel - 1) * dilations + 1), axis=(1, 2))
        view = view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
        return np.moveaxis(view, 3, -1).reshape(*view.shape[:3], -1)

    @property
    def _kernel_shape(self) -> list[int]:
        return [editing.count([side]) for side in dims(operand(self.node, 1))]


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


def averaging_softmax(context: ir.Node) -> ir.Node | None:
    """The Softmax whose weights a MatMul averages the rows of its second operand with."""
    softmax = editing.producer(operand(context), "Softmax")
    last_axis = (-1, len(dims(operand(context))) - 1)
    return softmax if softmax and softmax.attributes.get_int("axis", -1) in last_axis else None
