"""The calibrated model that both INT8 files are written from."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.precision.int8.scales import Grid, IntegerWeight, Quantizer
from vitexport.precision.int8.sites import Layer, find_sites, layer_at
from vitexport.precision.int8.smoothquant import smooth


@dataclass(frozen=True)
class IntegerLayer:
    layer: Layer
    grid: Grid
    weight: IntegerWeight
    place: int
    """Among the layers of its site."""


@dataclass(frozen=True)
class IntegerModel:
    smoothed: ir.Model
    """The float graph after SmoothQuant."""
    grids: dict[str, tuple[Grid, int]]
    """By the name of the MatMul or Conv node, with its place among the layers of its site."""

    def rounded(self, quantize: Quantizer) -> tuple[ir.Model, list[IntegerLayer]]:
        """A copy whose weights lie on their integer grids, with the biases corrected for it."""
        model, layers = self.smoothed.clone(), []
        for node in list(model.graph):
            if str(node.name) in self.grids and (layer := layer_at(node)):
                grid, place = self.grids[str(node.name)]
                weight = quantize(layer.weight)
                layer.set_bias(layer.bias + grid.bias_correction(layer.weight, weight.values))
                layer.set_weight(weight.values)
                layers.append(IntegerLayer(layer, grid, weight, place))
        return model, layers


def make_integer_model(model: ir.Model, grids: Mapping[str, Grid]) -> IntegerModel:
    """Only the sites that it has, and that have a grid, are changed, in a copy."""
    smoothed = model.clone()
    sites = find_sites(smoothed)
    grids = {name: grid for name, grid in grids.items() if name in sites}
    chosen = {
        str(layer.node.name): (grid, place)
        for name, grid in grids.items()
        for place, layer in enumerate(sites[name].layers)
    }
    smooth(smoothed, grids)
    return IntegerModel(smoothed, chosen)
