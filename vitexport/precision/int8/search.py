"""Quantizing to INT8: collect statistics, choose scales, then fall back to float by sensitivity."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle import Floats
from vitexport.errors import InputError, opt, warn
from vitexport.graph.layers import Convolution
from vitexport.precision.int8.scales import QuantParams, Unsigned, full_range, pair_limited
from vitexport.precision.int8.sites import Site, find_sites, multiply_adds
from vitexport.precision.int8.smoothquant import fold_target
from vitexport.precision.int8.statistics import Extent, Splits, Statistics, collect
from vitexport.precision.layer_names import named_sites
from vitexport.precision.sensitivity import fallbacks

_ALPHAS = (0.0, 0.15, 0.3, 0.5, 0.7, 0.9)
_ALPHAS_WITH_WEIGHTS = (0.2, 0.35, 0.5, 0.65, 0.8)
_CLIPS = ((0.85, 0.7, 0.55, 0.4, 0.3), (1.2, 1.5, 2.0))
"""Fractions of the measured range: tighter ones, and then wider ones for images that go beyond it."""
_WORTH_AN_OPERATOR = 1.25
"""SmoothQuant that has to run as an operator of its own must divide the squared error by this."""
_SMALLEST_PEAK = 1e-2
_COLUMNS_TO_JUDGE_BY = 768

Style = Literal["centred", "one-sided", "symmetric", "plain"]
"""Convolutions are symmetric: they pad with zeros, so a shift or TensorRT's offset would not be exact.

The plain style has one step for all channels, and leaves the layer's input and weight as they are.
"""


@dataclass(frozen=True)
class Candidate:
    by_site: dict[str, QuantParams]
    float_layers: list[str]
    int8_fraction: float
    """Of all the model's multiply-adds."""
    small: dict[str, QuantParams] = field(default_factory=dict)
    """Further sites, which are INT8 only in the CPU's file."""

    def small_by_kind(self) -> list[dict[str, QuantParams]]:
        """The linear layers, and then the convolutions, whose error is usually larger."""
        kinds = (
            {name: it for name, it in self.small.items() if bool(it.outputs) == convolves}
            for convolves in (False, True)
        )
        return list(filter(None, kinds))


def candidates(
    model: ir.Model, splits: Splits, keep_float: Sequence[str] = (), *, with_small: bool = False
) -> Iterator[Candidate]:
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
    every = {name: it for name, it in find_sites(model, with_small=with_small).items() if name not in asked}
    sites = {name: site for name, site in every.items() if name in sites}
    statistics = collect(model, every, splits)
    by_site, ranking = {}, {}
    for name, site in progress.track(every.items(), "Choosing scales"):
        by_site[name], ranking[name] = search_params(statistics.pop(name), site, is_small=name not in sites)
    small = {name: by_site.pop(name) for name in every if name not in sites}
    total = multiply_adds(model)
    work = {name: site.multiply_adds / total for name, site in sites.items()}
    yield Candidate(by_site, asked, sum(work.values()), small)

    for floats in fallbacks(model, sites, partial(output_errors, ranking), splits[1]):
        kept = {name: params for name, params in by_site.items() if name not in floats}
        yield Candidate(kept, [*asked, *floats], sum(work[name] for name in kept), small)


def output_errors(by_site: Mapping[str, QuantParams], site: Site, values: Floats) -> Iterator[Floats]:
    params = by_site[site.name]
    rounded_and_not = params.levels(values), params.exact_levels(values)
    for place, layer in enumerate(site.layers):
        levels, exact = map(layer.windows, rounded_and_not)
        smoothed = params.smooth(layer.weight)
        rounded = pair_limited(smoothed).values  # The coarser of the two files' weights.
        wanted = np.float32(params.scale) * (exact @ smoothed)
        error = np.float32(params.scale) * (levels @ rounded) - wanted
        error += params.bias_correction(smoothed, rounded)
        if isinstance(layer, Convolution):
            error = np.moveaxis(error + params.outputs[place].error(wanted + layer.bias), -1, 1)
        yield np.ascontiguousarray(error)


@dataclass(frozen=True)
class _Setting:
    """Each channel is divided by peak^alpha / weight peak^beta."""

    style: Style
    alpha: float = 0
    beta: float = 0
    clip: float = 1


def search_params(
    statistics: Statistics, site: Site, *, is_small: bool = False
) -> tuple[QuantParams, QuantParams]:
    """The parameters over all images, and the same over the first split alone, to try on the second."""
    rows, fractions, weight = statistics.rows, statistics.fractions, site.weight
    style: Style = "symmetric" if site.convolutions else "one-sided" if site.one_sided else "centred"
    weight_peaks = _floored(np.abs(weight).max(axis=1))
    weight = np.ascontiguousarray(weight[:, :: max(weight.shape[1] // _COLUMNS_TO_JUDGE_BY, 1)])
    exact = (rows - fractions @ rows) @ weight

    @cache
    def rounded(unclipped: _Setting) -> Floats:
        """Times the steps. A clip scales all channels alike, so the weight's integers stay the same."""
        return full_range(
            weight * _params(statistics.first_split, weight_peaks, unclipped).steps[:, None]
        ).values

    def error(setting: _Setting) -> float:
        params, unclipped = _params(statistics.first_split, weight_peaks, setting), replace(setting, clip=1)
        widening = params.steps[0] / _params(statistics.first_split, weight_peaks, unclipped).steps[0]
        difference = params.levels(rows) @ rounded(unclipped)
        difference *= widening
        difference -= exact
        difference -= fractions @ difference  # The mean error is corrected in the bias.
        return float(fractions @ np.einsum("ij,ij->i", difference, difference))

    by_input = [_Setting(style, alpha) for alpha in _ALPHAS]
    by_both = [_Setting(style, alpha, 1 - alpha) for alpha in _ALPHAS_WITH_WEIGHTS]
    least, setting = _best([by_input, by_both], error)
    if fold_target(site) is None and not site.convolutions:
        unsmoothed, plain = _best([[_Setting("plain")]], error)
        setting = plain if unsmoothed <= _WORTH_AN_OPERATOR * least else setting

    # A patch embedding's channels differ widely in size, and its output is rounded to 8 bits too.
    gains = [_floored(np.maximum(-each.low, each.high)) for each in statistics.outputs if is_small]
    evened = [
        Extent(each.low / gain, each.high / gain)
        for each, gain in zip(statistics.outputs, gains, strict=False)
    ]

    def finished(extent: Extent) -> QuantParams:
        params = _params(extent, weight_peaks, setting)
        mean = fractions @ params.exact_levels(rows)
        return replace(
            params,
            mean_levels=mean,
            mean_error=mean - fractions @ params.levels(rows),
            never_negative=style == "symmetric" and site.one_sided and bool(statistics.extent.low.min() >= 0),
            outputs=tuple(map(Unsigned.spanning, evened or statistics.outputs)),
            output_gains=tuple(gains),
        )

    return finished(statistics.extent), finished(statistics.first_split)


def _valley(settings: Sequence[_Setting], error: Callable[[_Setting], float]) -> tuple[float, _Setting]:
    """The error has one minimum along them, so it is followed downhill from the middle."""
    middle = len(settings) // 2
    least, best = error(settings[middle]), settings[middle]
    for direction in (settings[:middle][::-1], settings[middle + 1 :]):
        for setting in direction:
            if (found := error(setting)) >= least:
                break
            least, best = found, setting
        if best != settings[middle]:
            break
    return least, best


def _best(series: Sequence[Sequence[_Setting]], error: Callable[[_Setting], float]) -> tuple[float, _Setting]:
    least, best = min((_valley(each, error) for each in series), key=lambda tried: tried[0])
    for direction in _CLIPS:
        for clip in direction:
            if (found := error(replace(best, clip=clip))) >= least:
                break
            least, best = found, replace(best, clip=clip)
        if best.clip != 1:
            break
    return least, best


def _params(extent: Extent, weight_peaks: Floats, setting: _Setting) -> QuantParams:
    low, high = extent.low, extent.high
    # After GELU most values are zero, and a shift would make each of them round to something else.
    shift = (low + high) / 2 if setting.style == "centred" else np.zeros_like(low)
    peaks = _floored(np.maximum(high - shift, shift - low))
    factors = peaks**setting.alpha / weight_peaks**setting.beta
    top, bottom = setting.clip * float((peaks / factors).max()), max(0.0, float((-low / factors).max()))
    if setting.style in ("one-sided", "plain"):
        step = float(np.float32((top + bottom) / 255))
        zero_point = round(bottom / step)
    else:
        step, zero_point = top / 127, 128
    steps = (factors * step).astype(np.float32)
    if setting.style == "plain":
        return QuantParams(shift, steps, zero_point, step)
    # Any scale gives the same integers. This one leaves input and weight equally far from FP16's limits.
    balanced = np.sqrt(np.median(steps * weight_peaks) / 127)
    return QuantParams(shift, steps, zero_point, float(2 ** np.clip(np.rint(np.log2(balanced)), -12, 4)))


def _floored(peaks: Floats) -> Floats:
    """A channel that was near zero in calibration may not be later."""
    return np.maximum(peaks, _SMALLEST_PEAK * float(peaks.mean()) or 1e-6)
