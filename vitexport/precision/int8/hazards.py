"""Two places where INT8 meets FP16, and TensorRT builds a wrong kernel. Roboflow measured both on GPUs.

An INT8 layer whose GELU feeds an FP16 layer gives NaN on 10.16 and 11.3. An INT8 layer that reads FP16
attention gives wrong values on 11.
"""

from collections.abc import Iterator

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.layers import Linear, averaging_softmax

_ACTIVATIONS = ("Gelu", "Relu", "LeakyRelu", "Elu", "HardSwish", "HardSigmoid", "Sigmoid", "Mish", "Tanh")
_MOVES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice")


def after_activation(output: ir.Value, *, only_gelu: bool) -> Iterator[ir.Node | None]:
    """What reads the activation of a layer's output, past any gate. None is the model's own output."""
    seen, waiting = set(), [(output, False)]
    while waiting:
        if (step := waiting.pop()) in seen:
            continue
        seen.add(step)
        value, is_activated = step
        if is_activated and value.is_graph_output():
            yield None
        for node in value.consumers():
            activates = node.op_type in (("Gelu",) if only_gelu else _ACTIVATIONS)
            if activates or node.op_type in (*_MOVES, "Mul"):
                waiting += [(each, is_activated or activates) for each in node.outputs]
            elif is_activated and node.op_type != "Shape":
                yield node


def reads_attention(value: ir.Value) -> bool:
    """Whether it is an attention's result, as an output projection's input is."""
    if node := editing.producer(value, *_MOVES, *_ACTIVATIONS, "Concat", "Mul"):
        return any(reads_attention(each) for each in node.inputs if each is not None)
    context = editing.producer(value, "MatMul")
    return context is not None and not Linear.at(context) and averaging_softmax(context) is not None
