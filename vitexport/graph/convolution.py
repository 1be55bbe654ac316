"""A plain 2-D convolution, seen as a linear layer on each window."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from vitexport.bundle.reading import Floats
from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, dims, operand


@dataclass
class Convolution:
    node: ir.Node

    @classmethod
    def at(cls, node: ir.Node | None) -> "Convolution | None":
        if node is None or node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
            return None
        is_fixed = all(value is None or editing.is_constant(value) for value in node.inputs[1:])
        has_pads = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        return cls(node) if is_fixed and has_pads and len(dims(operand(node, 1))) == 4 else None

    @property
    def name(self) -> str:
        return editing.layer_of(self.node)

    @property
    def input(self) -> ir.Value:
        return operand(self.node)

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
        self.node.resize_inputs(3)
        self.node.replace_input_with(2, Emitter(self.node).constant(bias, "bias"))

    def windows(self, maps: Floats) -> Floats:
        """What `weight` multiplies, from maps with the channels last."""
        attributes, kernel = self.node.attributes, np.array(self._kernel_shape[2:])
        strides, dilations = (attributes.get_ints(name) or (1, 1) for name in ("strides", "dilations"))
        top, left, bottom, right = attributes.get_ints("pads") or (0, 0, 0, 0)
        padded = np.pad(maps, ((0, 0), (top, bottom), (left, right), (0, 0)))
        view = sliding_window_view(padded, tuple((kernel - 1) * dilations + 1), axis=(1, 2))
        view = view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
        return np.moveaxis(view, 3, -1).reshape(*view.shape[:3], -1)

    @property
    def _kernel_shape(self) -> list[int]:
        return [editing.count([side]) for side in dims(operand(self.node, 1))]
