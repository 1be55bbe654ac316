"""Other spellings of MatMul and Gelu, which are the ones that later passes and INT8 know."""

from collections.abc import Sequence

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, constant, dims, operand
from vitexport.graph.gelu import fuse_gelu
from vitexport.graph.layers import emit_linear
from vitexport.graph.passes import Refusal, for_each

_ELLIPSIS_LETTERS = "0123456789"


@for_each("Einsum")
def einsum_to_matmul(node: ir.Node) -> bool:
    """An Einsum that is a matrix product becomes MatMul, which every back end has fast kernels for."""
    terms = _terms(node) if len(node.inputs) == 2 else None
    if terms is None:
        raise Refusal("it has not two operands of known shapes and a stated result")
    left, right, result = terms
    sizes = dict(zip(left, dims(operand(node, 0)), strict=True))
    for index, size in zip(right, dims(operand(node, 1)), strict=True):
        if sizes.setdefault(index, size) != size:
            raise Refusal("it broadcasts")
    batch = [index for index in result if index in left and index in right]
    rows = [index for index in result if index not in right]
    columns = [index for index in result if index not in left]
    summed = [index for index in left if index in right and index not in result]
    if not summed or len(batch + rows + summed) != len(left) or len(batch + summed + columns) != len(right):
        raise Refusal("it is an outer product, a diagonal, or a sum over one operand alone")
    if editing.unknown(sizes.values()) > 1:
        raise Refusal("more than the batch is unknown")

    def merged(indices: Sequence[str]) -> Dim:
        sides = [sizes[index] for index in indices]
        return ir.SymbolicDim(None) if editing.unknown(sides) else editing.count(sides)

    def matrix(slot: int, term: str, first: list[str], second: list[str]) -> ir.Value:
        value = emit.transpose(operand(node, slot), [term.index(index) for index in batch + first + second])
        if len(first) == len(second) == 1:
            return value
        return emit.reshape(value, [*(sizes[index] for index in batch), merged(first), merged(second)])

    emit = Emitter(node)
    product = emit.op("MatMul", matrix(0, left, rows, summed), matrix(1, right, summed, columns))
    order = batch + rows + columns
    if not len(rows) == len(columns) == 1:
        product = emit.reshape(product, [sizes[index] for index in order])
    editing.replace(node.outputs[0], emit.transpose(product, [order.index(index) for index in result]))
    return True


def _terms(node: ir.Node) -> tuple[str, str, str] | None:
    """The indices of both operands and the result, one character for each axis."""
    operands, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    values = [operand(node, 0), operand(node, 1), node.outputs[0]]
    if not arrow or any(value.shape is None for value in values):
        return None
    left, right, result = (
        term.replace("...", _ELLIPSIS_LETTERS[: len(dims(value)) - len(term) + 3][::-1])
        for term, value in zip([*operands.split(","), result], values, strict=True)
    )
    return left, right, result


@for_each("Gemm")
def gemm_to_matmul(gemm: ir.Node) -> bool:
    """A linear layer on flattened tokens, as in nn.MultiheadAttention, is a Gemm, which INT8 would miss."""
    assert gemm.graph is not None
    batch = editing.count(dims(gemm.graph.inputs[0])[:1])
    weight, bias, attributes = constant(operand(gemm, 1)), editing.optional(gemm, 2), gemm.attributes
    if weight is None or attributes.get_int("transA") or editing.count(dims(operand(gemm))[:1]) <= batch:
        raise Refusal("it is a head, with one row an image, or is no linear layer")
    weight = weight.T if attributes.get_int("transB", 0) else weight
    offsets = 0 * weight[0] if bias is None else constant(bias)
    if offsets is None or offsets.shape != weight.shape[1:] or weight.dtype != "float32":
        raise Refusal("it is not FP32, with a constant bias for each channel")
    alpha, beta = (attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    output = emit_linear(Emitter(gemm), operand(gemm), alpha * weight, beta * offsets)
    editing.replace(gemm.outputs[0], output)
    return True


@for_each("Tanh")
def fuse_tanh_gelus(node: ir.Node) -> bool:
    """GELU's tanh form, spelled out in operators, becomes one Gelu.

    Spelled out, its cube would keep it in FP32, and INT8 would not see that its output is one-sided.
    """
    return fuse_gelu(node)
