"""FP8 (E4M3) for TensorRT: Q/DQ on the operands of linear layers and of attention, in an FP16 graph.

A float's error is relative to its size, so a scale need only keep a tensor in range. Each is a power of two.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitexport.bundle import Floats
from vitexport.graph import editing
from vitexport.graph.layers import Linear
from vitexport.precision.fp16 import FP16_SMALLEST_NORMAL, fragile_nodes, retype
from vitexport.precision.int8.sites import Site, find_sites
from vitexport.precision.qdq import Quantizers, find_attentions
from vitexport.precision.session import Range

E4M3 = ir.DataType.FLOAT8E4M3FN.numpy()
_LARGEST = 448
_HEADROOM = 2
"""For images that were not measured."""
_ALIGNMENT = 16
"""Tensor cores take FP8 only in such multiples of channels."""


def fp8_sites(model: ir.Model) -> dict[str, Site]:
    return {
        name: site
        for name, site in find_sites(model).items()
        if not site.convolutions and not any(side % _ALIGNMENT for each in site.layers for side in each.shape)
    }


def convert_to_fp8(
    model: ir.Model, ranges: Mapping[str, Range], layers: Collection[str], *, attention: bool
) -> int:
    """In place, the MatMul nodes of these names. Returns how many attentions are FP8 too."""
    linears = [Linear(node, None) for node in model.graph if node.name in layers]
    attentions = find_attentions(model) if attention else []
    peaks = {(each.node, 0): ranges[str(each.input.name)].peak for each in linears}
    peaks |= {where: peak for each in attentions for where, peak in each.peaks(ranges).items()}
    weights = {each.node: _stored(each.weight) for each in linears}
    retype(model, fragile_nodes(model, ranges))
    quantize = Quantizers(E4M3)
    for (node, slot), peak in peaks.items():
        quantize.on_activation(node, slot, _scale(_HEADROOM * peak))
    for node, (levels, scale) in weights.items():
        quantize.on_weight(node, levels, np.array(scale))
    editing.tidy(model)
    return len(attentions)


def output_errors(site: Site, values: Floats) -> Iterator[Floats]:
    rounded = _rounded(values)
    return (rounded @ _rounded(each.weight) - values @ each.weight for each in site.layers)


def _scale(peak: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(peak / _LARGEST, FP16_SMALLEST_NORMAL)))


def _stored(values: Floats) -> tuple[NDArray[np.generic], float]:
    scale = _scale(float(np.abs(values).max()))
    return (values / scale).astype(E4M3), scale


def _rounded(values: Floats) -> Floats:
    levels, scale = _stored(values)
    return levels.astype(np.float32) * np.float32(scale)
