"""Matching the activations of a lossy graph with those of its float graph, to compare the two."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.bundle.names import Precision
from vitexport.graph import editing
from vitexport.graph.editing import FP16, FP32, Emitter, dims, is_constant, layer_of, operand
from vitexport.graph.layers import Linear, epilogue_of
from vitexport.precision.int8.sites import Site
from vitexport.precision.int8.smoothquant import folded_into
from vitexport.precision.layer_names import module_of
from vitexport.precision.session import values_by_name

_INTEGER_PRODUCTS = ("MatMulIntegerToFloat", "QLinearConv")
_PRODUCTS = ("MatMul", "Gemm", "Conv", *_INTEGER_PRODUCTS)


@dataclass(frozen=True)
class Activation:
    """One tensor, by its names in the two graphs."""

    layer: str
    exact: str
    lossy: str
    precision: Precision
    """What the lossy graph makes it in."""
    ends_block: bool = False
    rescaled_axis: int | None = None
    """Where SmoothQuant has shifted and scaled its channels in the lossy graph: their axis."""


def match(
    exact: ir.Model, lossy: ir.Model, sites: dict[str, Site], int8: Collection[str]
) -> list[Activation]:
    """Each weighted layer's output and each residual block's, in the order in which they run."""
    folds = (folded_into(sites[name]) for name in int8 if name in sites)
    rescaled = {layer.node.name for layer in folds if layer}
    twins, values = dict(_numbered_products(lossy)), values_by_name(lossy)
    found: dict[ir.Node, Activation] = {}
    for key, node in _numbered_products(exact):
        has_weights = Linear.at(node) if node.op_type == "MatMul" else is_constant(node.inputs[1])
        if has_weights and key in twins:
            own, other = (str(_output(each).name) for each in (node, twins[key]))
            axis = (1 if node.op_type == "Conv" else -1) if node.name in rescaled else None
            found[node] = Activation(module_of(node), own, other, _precision(twins[key]), rescaled_axis=axis)
    for block, node in _block_ends(exact).items():
        holds_layers = any(each.layer.startswith(f"{block}.") for each in found.values())
        if holds_layers and (twin := values.get(name := str(node.outputs[0].name))) is not None:
            # A product of the block's own, such as Performer's, counts as the block.
            found = {at: each for at, each in found.items() if each.layer != block}
            found[node] = Activation(
                block, name, name, "fp16" if twin.dtype == FP16 else "fp32", ends_block=True
            )
    return [found[node] for node in exact.graph if node in found]


def merge_indices(model: ir.Model) -> list[str]:
    """The tensors that say which tokens are merged. Both graphs must use the same, or no token lines up."""
    picking = (node for node in editing.nodes(model, "TopK", "ArgMax") if layer_of(node).endswith(".merge"))
    return [str(node.outputs[-1].name) for node in picking]


def expose_integer_convolutions(model: ir.Model) -> None:
    """One that feeds the next never becomes float, so it is given a lossless round trip to read."""
    for node in editing.nodes(model, "QLinearConv"):
        levels, parameters = node.outputs[0], node.inputs[6:8]
        readers, emit = list(levels.uses()), Emitter(node, after=True)
        floats = emit.op("DequantizeLinear", levels, *parameters)
        floats.type = ir.TensorType(FP32)
        again = emit.op("QuantizeLinear", floats, *parameters)
        for reader, slot in readers:
            if reader.op_type == "DequantizeLinear":
                editing.replace(reader.outputs[0], floats)
            else:
                reader.replace_input_with(slot, again)
        model.graph.remove([each for each, _ in readers if each.op_type == "DequantizeLinear"], safe=True)


def with_outputs(model: ir.Model, shown: Sequence[str], replaced: Sequence[str]) -> ir.Model:
    """A copy that returns the tensors `shown`. The readers of each `replaced` get the input `given(name)`."""
    copy = model.clone()
    values = values_by_name(copy)
    copy.graph.outputs.clear()
    for name in replaced:
        value = values[name]
        kind = FP32 if value.dtype in (FP16, FP32) else ir.DataType.INT64
        copy.graph.inputs.append(new := ir.Value(name=given(name), type=ir.TensorType(kind)))
        value.replace_all_uses_with(new)
    for name in shown:
        source = values[name].producer()
        assert source is not None
        output = Emitter(source, after=True).op("Cast", values[name], to=FP32)
        output.type = ir.TensorType(FP32)
        copy.graph.outputs.append(output)
    return copy


def given(name: str) -> str:
    return f"{name}/given"


def _numbered_products(model: ir.Model) -> Iterator[tuple[tuple[str, int], ir.Node]]:
    """Every form of a model has the same products in each module, in the same order."""
    seen: Counter[str] = Counter()
    for node in editing.nodes(model, *_PRODUCTS):
        seen[layer_of(node)] += 1
        yield (layer_of(node), seen[layer_of(node)]), node


def _output(product: ir.Node) -> ir.Value:
    """After its bias. A convolution's is also after its ReLU, which the integer kernel does itself."""
    value = product.outputs[0]
    if product.op_type == "QLinearConv":
        value = next(each for each in value.consumers() if each.op_type == "DequantizeLinear").outputs[0]
    if product.op_type in ("MatMulIntegerToFloat", "Gemm"):
        return value
    cast = editing.sole_consumer(value, "Cast")
    last = editing.sole_consumer(cast.outputs[0] if cast else value, epilogue_of(product))
    if last is None or last.op_type == "Relu":
        return last.outputs[0] if last else value
    has_bias = any(dims(each) == dims(value)[-1:] for each in last.inputs if each and is_constant(each))
    return last.outputs[0] if has_bias else value


def _precision(product: ir.Node) -> Precision:
    if product.op_type in _INTEGER_PRODUCTS:
        return "int8"
    if stored := editing.producer(operand(product, 1), "DequantizeLinear"):
        return "fp8" if operand(stored).dtype == ir.DataType.FLOAT8E4M3FN else "int8"
    return "fp16" if product.outputs[0].dtype == FP16 else "fp32"


def _block_ends(model: ir.Model) -> dict[str, ir.Node]:
    """A block is a numbered module, or else any, and it ends in its last sum of two whole tensors."""
    ends = {}
    for node in editing.nodes(model, "Add"):
        shape, module = dims(node.outputs[0]), layer_of(node)
        is_residual = all(each and not is_constant(each) and dims(each) == shape for each in node.inputs)
        if is_residual and len(shape) > 2 and "/" in str(node.name) and not module.endswith(".merge"):
            numbered = re.match(r".*\.\d+(?=\.|$)", module)
            ends[numbered[0] if numbered else module] = node
    return ends
