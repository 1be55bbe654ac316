"""Quantizing to INT8: collect statistics, choose scales, then fall back to float by sensitivity."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle.reading import Floats
from vitexport.errors import InputError, opt, warn
from vitexport.graph.layers import Convolution
from vitexport.precision.int8.scale_search import search_params
from vitexport.precision.int8.scales import QuantParams, pair_limited
from vitexport.precision.int8.sites import Site, find_sites, multiply_adds
from vitexport.precision.int8.statistics import Splits, collect
from vitexport.precision.layer_names import named_sites
from vitexport.precision.sensitivity import fallbacks


@dataclass(frozen=True)
class Candidate:
    by_site: dict[str, QuantParams]
    float_layers: list[str]
    int8_fraction: float
    """Of all the model's multiply-adds."""


def candidates(model: ir.Model, splits: Splits, keep_float: Sequence[str] = ()) -> Iterator[Candidate]:
    """First all but the named layers in INT8, then more and more of the most sensitive kept in float."""
    sites = find_sites(model)
    if not sites:
        raise InputError(
            "INT8 would gain nothing: no linear layer or convolution has 16 or more tokens and channels, "
            "other than any whose GELU feeds a float layer.",
            f"Use FP16, or a larger {opt.size}.",
        )
    asked = named_sites(sites, keep_float)
    if len(asked) == len(sites):
        raise InputError(f"{opt.keep_float} leaves no layer for INT8.", "Name fewer, or use FP16.")
    for name in keep_float:
        if not named_sites(sites, [name]):
            warn(f"{name} is never made INT8, so keeping it in float changes nothing there.")
    sites = {name: site for name, site in sites.items() if name not in asked}
    statistics = collect(model, sites, splits)
    by_site, ranking = {}, {}
    for name, site in progress.track(sites.items(), "Choosing scales"):
        by_site[name], ranking[name] = search_params(statistics.pop(name), site)
    total = multiply_adds(model)
    work = {name: site.multiply_adds / total for name, site in sites.items()}
    yield Candidate(by_site, asked, sum(work.values()))

    for floats in fallbacks(model, sites, partial(output_errors, ranking), splits[1]):
        kept = {name: params for name, params in by_site.items() if name not in floats}
        yield Candidate(kept, [*asked, *floats], sum(work[name] for name in kept))


def output_errors(by_site: Mapping[str, QuantParams], site: Site, values: Floats) -> Iterator[Floats]:
    params = by_site[site.name]
    rounded_and_not = params.levels(values), params.exact_levels(values)
    for place, layer in enumerate(site.layers):
        levels, exact = (
            map(layer.windows, rounded_and_not) if isinstance(layer, Convolution) else rounded_and_not
        )
        smoothed = params.smooth(layer.weight)
        rounded = pair_limited(smoothed).values  # The coarser of the two files' weights.
        wanted = np.float32(params.scale) * (exact @ smoothed)
        error = (
            np.float32(params.scale) * (levels @ rounded) - wanted + params.bias_correction(smoothed, rounded)
        )
        if isinstance(layer, Convolution):
            error = np.moveaxis(error + params.outputs[place].error(wanted + layer.bias), -1, 1)
        yield np.ascontiguousarray(error)
