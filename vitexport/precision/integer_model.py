"""The calibrated model that both INT8 files are written from."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.graph import editing
from vitexport.precision.grid import Grid
from vitexport.precision.sites import Layer, find_sites, layer_at
from vitexport.precision.smoothing import smooth
from vitexport.precision.weights import IntegerWeight, quantize_weight


@dataclass(frozen=True)
class IntegerLayer:
    grid: Grid
    weight: IntegerWeight
    place: int
    """Among the layers of its site."""


@dataclass(frozen=True)
class IntegerModel:
    smoothed: ir.Model
    """A float graph with smoothed inputs, weights that lie on their integer grids, and corrected biases."""
    layers: dict[str, IntegerLayer]
    """By the name of the MatMul or Conv node."""

    def layers_in(self, copy: ir.Model) -> list[tuple[Layer, IntegerLayer]]:
        found = ((layer_at(node), self.layers.get(str(node.name))) for node in copy.graph)
        return [(layer, integer) for layer, integer in found if layer and integer]


def make_integer_model(model: ir.Model, grids: Mapping[str, Grid]) -> IntegerModel:
    """Sites without a grid stay as they are. So does `model`."""
    smoothed = model.clone()
    chosen = {
        str(layer.node.name): (grids[name], place)
        for name, site in find_sites(smoothed).items()
        if name in grids
        for place, layer in enumerate(site.layers)
    }
    smooth(smoothed, grids)
    layers = {}
    for node in editing.nodes(smoothed, "MatMul", "Conv"):
        if str(node.name) in chosen and (layer := layer_at(node)):
            grid, place = chosen[str(node.name)]
            weight = quantize_weight(layer.weight)
            layer.set_bias(layer.bias + grid.bias_correction(layer.weight, weight.values))
            layer.set_weight(weight.values)
            layers[str(node.name)] = IntegerLayer(grid, weight, place)
    editing.tidy(smoothed)
    return IntegerModel(smoothed, layers)
