"""Quantize and Dequantize nodes as TensorRT takes them, and the attentions that it can fuse with them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, count, dims, operand
from vitexport.graph.layers import averaging_softmax
from vitexport.precision.session import Range

_HEAD_SIZES = (16, 32, 64)
_TOKENS = range(65, 512 + 1)
"""TensorRT-RTX fuses 65 in FP8, and not 17. The other limits are NVIDIA's, for INT8."""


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

    def peaks(self, ranges: Mapping[str, Range]) -> dict[tuple[ir.Node, int], float]:
        """Of the queries, keys, probabilities and values, by node and slot."""
        operands = ((node, slot) for node in (self.scores, self.context) for slot in (0, 1))
        return {each: ranges[str(operand(*each).name)].peak for each in operands}


def find_attentions(model: ir.Model) -> list[Attention]:
    """Those that TensorRT fuses in 8 bits: no bias on the scores, such as token merging adds.

    One that does not fuse is slower than it was in FP16.
    """
    found = []
    for context in editing.nodes(model, "MatMul"):
        softmax = averaging_softmax(context)
        scores = editing.private_producer(operand(softmax), "MatMul") if softmax else None
        if softmax is None or scores is None or len(shape := dims(scores.outputs[0])) != 4:
            continue
        is_fixed = any(map(editing.is_constant, (*scores.inputs, *context.inputs)))
        has_fitting_tokens = all(count([side]) in _TOKENS for side in shape[2:])
        if has_fitting_tokens and dims(operand(scores))[-1] in _HEAD_SIZES and not is_fixed:
            found.append(Attention(scores, softmax, context))
    return found
