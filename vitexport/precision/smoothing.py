"""Shifting and scaling each channel of a site's input, with the inverse in its weights. The output is unchanged."""

from collections.abc import Mapping

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter, dims, operand
from vitexport.graph.linear import Linear, norm_parameters
from vitexport.precision.grid import Grid
from vitexport.precision.sites import Site, find_sites

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def smooth(model: ir.Model, grids: Mapping[str, Grid]) -> int:
    """In place. Returns the number of sites at which it cost no extra operator."""
    sites = find_sites(model)
    folded = 0
    for name, grid in grids.items():
        site = sites[name]
        for layer in site.layers:
            weight = layer.weight
            layer.set_bias(layer.bias + grid.shift @ weight)
            layer.set_weight(grid.smooth(weight))
        if _is_private(site) and (_fold_into_norm(site, grid) or _fold_into_values(site, grid)):
            folded += 1
        else:
            _insert(site, grid)
    editing.tidy(model)
    return folded


def _is_private(site: Site) -> bool:
    return len(site.input.uses()) == len(site.layers) and not site.input.is_graph_output()


def _fold_into_norm(site: Site, grid: Grid) -> bool:
    norm = editing.producer(site.input, "LayerNormalization")
    if norm is None or (parameters := norm_parameters(norm)) is None:
        return False
    scale, bias = parameters
    emit = Emitter(norm)
    norm.resize_inputs(3)
    norm.replace_input_with(1, emit.constant(scale * grid.gain, "scale"))
    norm.replace_input_with(2, emit.constant((bias - grid.shift) * grid.gain, "bias"))
    return True


def _fold_into_values(site: Site, grid: Grid) -> bool:
    """Attention averages the values channel by channel, with weights that sum to 1, so both pass through it."""
    joined = editing.producer(site.input, "Reshape")
    by_token = joined and editing.private_producer(operand(joined), "Transpose")
    mixed = by_token and editing.private_producer(operand(by_token), "MatMul")
    softmax = mixed and editing.producer(operand(mixed), "Softmax")
    by_head = mixed and editing.private_producer(operand(mixed, 1), "Transpose")
    split = by_head and editing.private_producer(operand(by_head), "Reshape")
    if by_token is None or softmax is None or by_head is None or split is None:
        return False
    values = Linear.making(operand(split)) if editing.sole_consumer(operand(split)) else None
    if (
        values is None
        or softmax.attributes.get_int("axis", -1) not in (-1, 3)
        or any(editing.permutation(node) != _SWAP_HEADS_AND_TOKENS for node in (by_token, by_head))
        or dims(split.outputs[0])[2:] != dims(by_token.outputs[0])[2:]
        or dims(split.outputs[0])[:2] != dims(values.output)[:-1]
        or values.shape[1] != site.channels
    ):
        return False
    values.set_bias((values.bias - grid.shift) * grid.gain)
    values.set_weight(values.weight * grid.gain)
    return True


def _insert(site: Site, grid: Grid) -> None:
    emit = Emitter(site.layers[0].matmul, site.name)
    value = site.input
    if grid.shift.any():
        value = emit.op("Sub", value, emit.constant(grid.shift, "shift"))
    value = emit.op("Mul", value, emit.constant(grid.gain, "gain"))
    for layer in site.layers:
        layer.matmul.replace_input_with(0, value)
