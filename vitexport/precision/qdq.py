"""Quantize and Dequantize nodes as TensorRT takes them: symmetric, and with the zero point written out."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from vitexport.graph.editing import Emitter, operand


class Quantizers:
    """Readers of one tensor share its pair, so that it is quantized once."""

    def __init__(self, levels: DTypeLike) -> None:
        self._levels = levels
        self._dequantized: dict[ir.Value, ir.Value] = {}

    def on_activation(self, node: ir.Node, slot: int, scale: float) -> None:
        if (value := operand(node, slot)) not in self._dequantized:
            emit = Emitter(node)
            parameters = self._parameters(emit, np.array(scale), value)
            levels = emit.op("QuantizeLinear", value, *parameters)
            self._dequantized[value] = emit.op("DequantizeLinear", levels, *parameters)
        node.replace_input_with(slot, self._dequantized[value])

    def on_weight(self, node: ir.Node, levels: NDArray[Any], scale: NDArray[Any], **axis: Any) -> None:
        """It is stored in its 8 bits, which TensorRT's parser passes on as they are."""
        emit = Emitter(node)
        stored = emit.constant(levels, "weight_levels", self._levels)
        parameters = self._parameters(emit, scale, operand(node, 1))
        node.replace_input_with(1, emit.op("DequantizeLinear", stored, *parameters, **axis))

    def _parameters(self, emit: Emitter, scale: NDArray[Any], like: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The scale's type decides the product's."""
        assert like.dtype is not None
        zero = emit.constant(np.zeros_like(scale), "zero", self._levels)
        return emit.constant(scale, "scale", like.dtype.numpy()), zero
