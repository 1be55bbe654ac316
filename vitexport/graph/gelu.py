"""Finding a GELU that is spelled out. Libraries arrange the formula in many ways, so its values tell it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, constant, dims, operand

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}
_X = np.linspace(-6, 6, 97)
SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715
_GELUS = {
    "tanh": 0.5 * _X * (1 + np.tanh(SLOPE * (_X + CUBIC * _X**3))),
    "none": 0.5 * _X * (1 + _OPERATORS["Erf"](_X / math.sqrt(2))),
}
_NODES_AFTER = 3


def fuse_gelu(curve: ir.Node) -> bool:
    """Around this Tanh or Erf."""
    candidates, result = _arguments(operand(curve)), curve.outputs[0]
    form = "tanh" if curve.op_type == "Tanh" else "none"
    for _ in range(_NODES_AFTER):
        if (reader := editing.sole_consumer(result, *_OPERATORS)) is None:
            break
        result = reader.outputs[0]
        for x in candidates:
            with np.errstate(all="ignore"):
                values = _evaluate(result, x)
            if values is not None and dims(x) == dims(result) and np.abs(values - _GELUS[form]).max() < 1e-6:
                editing.take_over(result, Emitter(reader).op("Gelu", x, approximate=form))
                return True
    return False


def _arguments(value: ir.Value, depth: int = 5) -> set[ir.Value]:
    """What the formula may be a function of."""
    if editing.is_constant(value):
        return set()
    node = editing.producer(value, *_OPERATORS) if depth else None
    return {value}.union(*(_arguments(each, depth - 1) for each in (node.inputs if node else ()) if each))


def _evaluate(value: ir.Value | None, x: ir.Value, depth: int = 10) -> NDArray[Any] | None:
    """At the points `_X`. None if it depends on more than `x` and single numbers."""
    if value is x:
        return _X
    if (number := constant(value)) is not None:
        return number.astype(np.float64).reshape(()) if number.size == 1 else None
    node = editing.producer(value, *_OPERATORS) if value is not None and depth else None
    operands = [_evaluate(each, x, depth - 1) for each in node.inputs] if node else [None]
    is_known = all(each is not None for each in operands)
    return _OPERATORS[node.op_type](*operands) if node and is_known else None
