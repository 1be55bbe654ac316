"""Where INT8 applies. A site is one tensor with the linear layers that read it, such as q, k and v."""

import math
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from vitexport.bundle.reading import Floats
from vitexport.graph import editing
from vitexport.graph.linear import Linear
from vitexport.precision import fp32_rules

_SMALLEST_SIDE = 16
"""Below this in any direction, a product is bound by memory and integer kernels gain nothing."""
_ONE_SIDED = ("Gelu", "Relu", "HardSwish")


@dataclass(frozen=True)
class Site:
    name: str
    layers: list[Linear]

    @property
    def input(self) -> ir.Value:
        return self.layers[0].input

    @property
    def channels(self) -> int:
        return self.layers[0].shape[0]

    @property
    def weight(self) -> Floats:
        """All the layers' weights, side by side."""
        return np.concatenate([layer.weight for layer in self.layers], axis=1)

    @property
    def one_sided(self) -> bool:
        return editing.producer(self.input, *_ONE_SIDED) is not None

    @property
    def multiply_adds(self) -> int:
        return _rows(self.input) * sum(math.prod(layer.shape) for layer in self.layers)


def find_sites(model: ir.Model) -> dict[str, Site]:
    """By name, in the order in which they run."""
    fragile = fp32_rules.by_construction(model)
    by_input: dict[ir.Value, list[Linear]] = {}
    for node in model.graph:
        layer = Linear.at(node)
        if layer is None or node in fragile or editing.is_constant(layer.input):
            continue
        if min(_rows(layer.input), *layer.shape) >= _SMALLEST_SIDE:
            by_input.setdefault(layer.input, []).append(layer)

    sites: dict[str, Site] = {}
    for layers in by_input.values():
        name = stem = _common_module(layers) or layers[0].name
        while name in sites:  # A module that is called twice.
            name = f"{stem}#{sum(known.partition('#')[0] == stem for known in sites) + 1}"
        sites[name] = Site(name, layers)
    return sites


def _common_module(layers: list[Linear]) -> str:
    levels = zip(*(layer.name.split(".") for layer in layers), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _rows(value: ir.Value) -> int:
    return math.prod(side for side in editing.dims(value)[:-1] if isinstance(side, int))
