"""Shifting and scaling each channel of a site's input, and undoing it in the weights: the output stays."""

from collections.abc import Mapping

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.attention import BY_HEAD, Heads, averaging_softmax
from vitexport.graph.editing import Emitter, operand
from vitexport.graph.linear import norm_parameters
from vitexport.precision.grid import Grid
from vitexport.precision.sites import Site, find_sites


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
    """Attention averages each channel of the values with weights that sum to 1, so both pass through it."""
    joined = editing.producer(site.input, "Reshape")
    by_token = editing.private_producer(operand(joined), "Transpose") if joined else None
    mix = editing.private_producer(operand(by_token), "MatMul") if by_token else None
    if by_token is None or mix is None or tuple(editing.permutation(by_token)) != BY_HEAD:
        return False
    heads = Heads.making(operand(mix, 1), BY_HEAD)
    if heads is None or averaging_softmax(mix) is None or heads.linear.shape[1] != site.channels:
        return False
    values = heads.linear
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
