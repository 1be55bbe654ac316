"""Operators that TensorRT cannot take, so that they are named on the workstation and not on the board.

The facts are from the operator table of NVIDIA's ONNX parser for TensorRT 10.15.
"""

import onnx_ir as ir

from vitexport.graph import editing

_MISSING = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement
    QLinearConv QLinearMatMul SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence Unique""".split()  # noqa: SIM905
)


def not_in_tensorrt(model: ir.Model) -> list[str]:
    """Each such operator once, with the first layer that uses it."""
    found: dict[str, str] = {}
    for node in model.graph.all_nodes():
        if what := _fault(node):
            found.setdefault(what, editing.layer_of(node))
    return [f"{what} (in {layer})" for what, layer in found.items()]


def _fault(node: ir.Node) -> str | None:
    attributes = node.attributes
    match node.op_type:
        case name if name in _MISSING:
            return name
        case "Resize" if attributes.get_int("antialias", 0):
            return "Resize with antialiasing"
        case "MaxPool" if len(node.outputs) > 1 and node.outputs[1].uses():
            return "MaxPool with indices"
        case "MaxPool" | "AveragePool" | "LpPool" if set(attributes.get_ints("dilations") or ()) - {1}:
            return f"{node.op_type} with dilation"
        case "ScatterND" if attributes.get_string("reduction", "none") != "none":
            return "ScatterND with a reduction"
        case "GridSample" if len(editing.dims(editing.operand(node))) > 4:
            return "GridSample in three dimensions"
    return None
