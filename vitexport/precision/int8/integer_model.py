"""The calibrated model that both INT8 files are written from."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vitexport.precision.int8.scales import IntegerWeight, Quantizer, QuantParams
from vitexport.precision.int8.sites import Layer, find_sites, layer_at
from vitexport.precision.int8.smoothquant import smooth


@dataclass(frozen=True)
class IntegerLayer:
    layer: Layer
    params: QuantParams
    weight: IntegerWeight
    place: int
    """Among the layers of its site."""


@dataclass(frozen=True)
class IntegerModel:
    smoothed: ir.Model
    """The float graph after SmoothQuant."""
    by_site: dict[str, tuple[QuantParams, int]]
    """By the name of the MatMul or Conv node, with its place among the layers of its site."""

    def rounded(self, quantize: Quantizer) -> tuple[ir.Model, list[IntegerLayer]]:
        """A copy whose weights are rounded to their integer levels, with the biases corrected."""
        model, layers = self.smoothed.clone(), []
        for node in list(model.graph):
            if str(node.name) in self.by_site and (layer := layer_at(node)):
                params, place = self.by_site[str(node.name)]
                weight = quantize(layer.weight)
                layer.set_bias(layer.bias + params.bias_correction(layer.weight, weight.values))
                layer.set_weight(weight.values)
                layers.append(IntegerLayer(layer, params, weight, place))
        return model, layers


def make_integer_model(model: ir.Model, by_site: Mapping[str, QuantParams]) -> IntegerModel:
    """Only the sites that it has, and that have parameters, are changed, in a copy."""
    smoothed = model.clone()
    sites = find_sites(smoothed)
    by_site = {name: params for name, params in by_site.items() if name in sites}
    chosen = {
        str(layer.node.name): (params, place)
        for name, params in by_site.items()
        for place, layer in enumerate(sites[name].layers)
    }
    smooth(smoothed, by_site)
    return IntegerModel(smoothed, chosen)
