"""Reading and editing a graph: the helpers that all passes use."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes import common

Dim = int | ir.SymbolicDim

FP32, FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
ELEMENTWISE = (
    *("Abs", "Cast", "Erf", "Exp", "Gelu", "Identity", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sqrt"),
    *("Tanh", "Add", "Div", "Mul", "Pow", "Sub"),
)


def nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """A snapshot, so that the caller may edit the graph as it goes."""
    return [node for node in model.graph if node.op_type in op_types]


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def set_operand(node: ir.Node, index: int, value: ir.Value) -> None:
    """Also an optional one that it lacked."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def arguments(node: ir.Node) -> list[Any]:
    """The inputs after the first, as numbers or lists. None for one that is absent or not constant."""
    return [None if each is None else each.tolist() for each in map(constant, node.inputs[1:])]


def has_constant_arguments(node: ir.Node) -> bool:
    return all(value is None or is_constant(value) for value in node.inputs[1:])


def dims(value: ir.Value) -> list[Dim]:
    """Empty where the shape is not known."""
    return list(value.shape or ())


def unknown(sides: Iterable[Dim]) -> int:
    """How many are symbolic."""
    return sum(not isinstance(side, int) for side in sides)


def per_sample(side: ir.SymbolicDim) -> int:
    """64 for a side of `64*batch`, as Swin's windows have. 0 if it is not known to be such a multiple."""
    found = re.fullmatch(r"(?:(\d+)\*)?batch", str(side.value))
    return int(found[1] or 1) if found else 0


def count(sides: Sequence[Dim]) -> int:
    """How many elements such a shape has, with a batch range taken as 1."""
    return math.prod(side if isinstance(side, int) else per_sample(side) or 1 for side in sides)


def batch_of(model: ir.Model) -> int:
    return count(dims(model.graph.inputs[0])[:1])


def producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in op_types else None


def ends_in(model: ir.Model, *op_types: str) -> bool:
    value = model.graph.outputs[0]
    while move := producer(value, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Identity"):
        value = operand(move)
    return producer(value, *op_types) is not None


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads the value, if it is of such a type and nothing else needs the value."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if not op_types or node.op_type in op_types else None


def private_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that makes the value, if changing it would affect only one reader."""
    return producer(value, *op_types) if sole_consumer(value) else None


def permutation(transpose: ir.Node) -> list[int]:
    return list(transpose.attributes.get_ints("perm") or reversed(range(len(dims(operand(transpose))))))


def layer_of(node: ir.Node) -> str:
    """The PyTorch module that a node came from."""
    return (node.name or "").partition("/")[0]


def replace(old: ir.Value, new: ir.Value) -> None:
    """Send the readers of `old` to `new`, which is of the same type and shape."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        old.name, new.name = new.name, old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """As `replace`, with the name too, by which drift by layer pairs two files' tensors."""
    if not old.is_graph_output():
        old.name, new.name = new.name, old.name
    replace(old, new)


def tidy(model: ir.Model) -> None:
    """Drop what is no longer read, and work out the shapes of what is new."""
    common.RemoveUnusedNodesPass()(model)
    common.ShapeInferencePass()(model)


class Emitter:
    """Adds nodes just before an existing one (or just after it), named after its layer."""

    def __init__(self, anchor: ir.Node, layer: str | None = None, *, after: bool = False) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self._anchor, self._graph, self._after = anchor, anchor.graph, after
        self._layer = layer or layer_of(anchor)
        if "names" not in self._graph.meta:
            names = [node.name for node in self._graph]
            names += [value.name for node in self._graph for value in node.outputs]
            self._graph.meta["names"] = {*self._graph.initializers, *names}

    @classmethod
    def after(cls, value: ir.Value) -> "Emitter":
        source = value.producer()
        assert source is not None
        return cls(source, after=True)

    def op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.outputs(op_type, 1, *inputs, domain=domain, **attributes)[0]

    def outputs(
        self, op_type: str, how_many: int, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        name = self._name(op_type)
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, num_outputs=how_many)
        for value in node.outputs:
            value.name = self._name(f"{op_type}_output")
        if self._after:
            self._anchor.append(node)
            self._anchor = node
        else:
            self._anchor.prepend(node)
        return node.outputs

    def constant(self, values: ArrayLike, role: str, dtype: Any = np.float32) -> ir.Value:
        tensor = ir.Tensor(np.asarray(values, dtype, order="C"), name=self._name(role))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def integers(self, *values: int) -> ir.Value:
        return self.constant(values, "integers", np.int64)

    def shape(self, shape: Sequence[Dim]) -> ir.Value:
        """A Reshape's target, in which at most one side, the batch, may be unknown."""
        return self.integers(*(dim if isinstance(dim, int) else -1 for dim in shape))

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        reshaped = self.op("Reshape", value, self.shape(shape))
        while value.type is None and (source := value.producer()):
            value = operand(source)
        # Inference would lose track of the batch.
        reshaped.type, reshaped.shape = value.type, ir.Shape(shape)
        return reshaped

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if list(perm) == sorted(perm) else self.op("Transpose", value, perm=list(perm))

    def _name(self, role: str) -> str:
        taken = self._graph.meta["names"]
        name = stem = f"{self._layer}/{role}"
        count = 1
        while name in taken:
            count += 1
            name = f"{stem}.{count}"
        taken.add(name)
        return name
