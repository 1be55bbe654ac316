"""A linear layer as it appears in a graph: MatMul by a constant, then perhaps Add of a constant."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from vitexport.bundle.reading import Floats
from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, dims, operand


@dataclass
class Linear:
    matmul: ir.Node
    add: ir.Node | None

    @classmethod
    def at(cls, matmul: ir.Node | None) -> "Linear | None":
        if matmul is None or matmul.op_type != "MatMul":
            return None
        weight = operand(matmul, 1)
        if not editing.is_constant(weight) or len(dims(weight)) != 2 or weight.dtype not in _FLOATS:
            return None
        add = editing.sole_consumer(matmul.outputs[0], "Add")
        is_bias = add is not None and any(
            value and editing.is_constant(value) and dims(value) == dims(weight)[1:] for value in add.inputs
        )
        return cls(matmul, add if is_bias else None)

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
    def node(self) -> ir.Node:
        return self.matmul

    @property
    def name(self) -> str:
        return editing.layer_of(self.matmul)

    @property
    def input(self) -> ir.Value:
        return operand(self.matmul)

    @property
    def output(self) -> ir.Value:
        return (self.add or self.matmul).outputs[0]

    @property
    def shape(self) -> tuple[int, int]:
        """Input channels, then output channels."""
        inputs, outputs = dims(operand(self.matmul, 1))
        return int(inputs), int(outputs)  # type: ignore[arg-type]

    @property
    def weight(self) -> Floats:
        return np.asarray(constant(operand(self.matmul, 1)), np.float32)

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
        old = operand(self.matmul, 1)
        self.matmul.replace_input_with(1, Emitter(self.matmul).constant(weight, "weight"))
        if not old.uses() and old.is_initializer() and old.graph is not None:
            del old.graph.initializers[str(old.name)]  # Now, or a pass would hold every weight twice.

    def set_bias(self, bias: ArrayLike) -> None:
        emit = Emitter(self.matmul, after=True)
        value = emit.constant(bias, "bias")
        if self.add is not None:
            self.add.replace_input_with(self._bias_slot(self.add), value)
            return
        biased = emit.op("Add", None, value)
        editing.replace(self.output, biased)
        self.add = biased.producer()
        assert self.add is not None
        self.add.replace_input_with(0, self.matmul.outputs[0])

    def _bias_slot(self, add: ir.Node) -> int:
        return 1 if add.inputs[0] is self.matmul.outputs[0] else 0


_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def emit_linear(emit: Emitter, value: ir.Value, weight: Floats, bias: Floats) -> ir.Value:
    value = emit.op("MatMul", value, emit.constant(weight, "weight"))
    return emit.op("Add", value, emit.constant(bias, "bias")) if bias.any() else value


def norm_parameters(norm: ir.Node) -> tuple[Floats, Floats] | None:
    """The scale and bias of a LayerNormalization, if it is over the last axis alone and they are constant."""
    scale, bias = constant(operand(norm, 1)), editing.optional(norm, 2)
    last_axis = norm.attributes.get_int("axis", -1) in (-1, len(dims(operand(norm))) - 1)
    if not last_axis or scale is None or scale.ndim != 1 or (bias is not None and constant(bias) is None):
        return None
    return scale, np.zeros_like(scale) if bias is None else np.asarray(constant(bias))
