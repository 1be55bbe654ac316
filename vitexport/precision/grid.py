"""How a site's input is put on 256 levels, and the search for the way that harms its output least."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from vitexport.bundle.reading import Floats
from vitexport.precision.sites import Site
from vitexport.precision.statistics import Extent, Statistics
from vitexport.precision.weights import quantize_weight

ALPHAS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
CLIPS = ((0.85, 0.7, 0.55, 0.4, 0.3), (1.2, 1.5, 2.0))
"""Shares of the measured range: tighter ones, and then wider ones for pictures that go beyond it."""
_QUIETEST_CHANNEL = 1e-2
_OUTPUT_HEADROOM = 1.1

Style = Literal["centred", "one-sided", "symmetric"]
"""Convolutions are symmetric: they pad with zeros, so a shift or TensorRT's offset would not be exact."""


@dataclass(frozen=True)
class Unsigned:
    """How the CPU's kernels hold a tensor: as round(x / scale) + zero_point, from 0 to 255."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, extent: Extent) -> "Unsigned":
        low, high = min(float(extent.low.min()), 0), max(float(extent.high.max()), 1e-6)
        return cls(_OUTPUT_HEADROOM * (high - low) / 255, round(-255 * low / (high - low)))

    def error(self, values: Floats) -> Floats:
        return np.rint(values / self.scale) * np.float32(self.scale) - values


@dataclass(frozen=True)
class Grid:
    """Channel c is stored as round((x - shift[c]) / steps[c]) + zero_point, within 0 to 255.

    In the graph, the input is shifted and multiplied by `scale / steps`, the weight's rows are divided
    by the same, and one `scale` then serves the whole tensor.
    """

    shift: Floats
    steps: Floats
    zero_point: int
    scale: float
    mean_levels: Floats | None = None
    """The mean of `levels` over the calibration pictures, for bias correction."""
    mean_error: Floats | None = None
    """What rounding and clipping take away from that mean."""
    never_negative: bool = False
    outputs: tuple[Unsigned, ...] = ()
    """For each convolution of the site."""

    @property
    def unsigned(self) -> Unsigned:
        # After ReLU a symmetric grid leaves half of its levels unused. The CPU can spend them on finer steps.
        return Unsigned(self.scale / 2, 0) if self.never_negative else Unsigned(self.scale, self.zero_point)

    @property
    def gain(self) -> Floats:
        return np.float32(self.scale) / self.steps

    def exact_levels(self, values: Floats) -> Floats:
        return (values - self.shift) / self.steps

    def levels(self, values: Floats) -> Floats:
        """Counted from the zero point."""
        levels = self.exact_levels(values)
        return np.clip(np.rint(levels, out=levels), -self.zero_point, 255 - self.zero_point, out=levels)

    def smooth(self, weight: Floats) -> Floats:
        """A convolution's weight has the channels once for each place in its window."""
        return weight / np.resize(self.gain, len(weight))[:, None]

    def bias_correction(self, smoothed: Floats, rounded: Floats) -> Floats:
        """What to add to the bias so that the layer's mean output is as it was."""
        assert self.mean_levels is not None and self.mean_error is not None
        levels, error = (np.resize(mean, len(rounded)) for mean in (self.mean_levels, self.mean_error))
        return np.float32(self.scale) * (levels @ (smoothed - rounded) + error @ rounded)


def search_grid(statistics: Statistics, site: Site) -> tuple[Grid, Grid]:
    """First the smoothing strength, then the clipping, by the layer's output error on unseen tokens.

    Returns the grid over all pictures, and its twin over the first half, to be tried on the second.
    """
    rows, shares, weight = statistics.rows, statistics.shares, site.weight
    style: Style = "symmetric" if site.convolutions else "one-sided" if site.one_sided else "centred"
    weight_peaks = _floored(np.abs(weight).max(axis=1))
    exact = (rows - shares @ rows) @ weight

    def error(alpha: float, clip: float) -> float:
        grid = _grid(statistics.first_half, weight_peaks, style, alpha, clip)
        levels = grid.levels(rows)
        levels -= shares @ levels  # The mean error is corrected in the bias.
        difference = levels @ (quantize_weight(grid.smooth(weight)).values * np.float32(grid.scale)) - exact
        return float(shares @ np.einsum("ij,ij->i", difference, difference))

    least, alpha = min((error(alpha, 1), alpha) for alpha in ALPHAS)
    clip = 1.0
    for direction in CLIPS:
        for tried in direction:
            if (found := error(alpha, tried)) >= least:
                break
            least, clip = found, tried
        if clip != 1:
            break

    def finished(extent: Extent) -> Grid:
        grid = _grid(extent, weight_peaks, style, alpha, clip)
        mean = shares @ grid.exact_levels(rows)
        return replace(
            grid,
            mean_levels=mean,
            mean_error=mean - shares @ grid.levels(rows),
            never_negative=style == "symmetric" and site.one_sided and bool(statistics.extent.low.min() >= 0),
            outputs=tuple(map(Unsigned.spanning, statistics.outputs)),
        )

    return finished(statistics.extent), finished(statistics.first_half)


def _grid(extent: Extent, weight_peaks: Floats, style: Style, alpha: float, clip: float) -> Grid:
    low, high = extent.low, extent.high
    # After GELU most values are zero, and a shift would make each of them round to something else.
    shift = (low + high) / 2 if style == "centred" else np.zeros_like(low)
    peaks = _floored(np.maximum(high - shift, shift - low))
    smoothing = peaks**alpha / weight_peaks ** (1 - alpha)
    top = clip * float((peaks / smoothing).max())
    if style == "one-sided":
        bottom = max(0.0, float((-low / smoothing).max()))
        step = (top + bottom) / 255
        zero_point = round(bottom / step)
    else:
        step, zero_point = top / 127, 128
    steps = (smoothing * step).astype(np.float32)
    # Any scale gives the same integers. This one leaves input and weight equally far from FP16's limits.
    balanced = np.sqrt(np.median(steps * weight_peaks) / 127)
    return Grid(shift, steps, zero_point, float(2 ** np.clip(np.rint(np.log2(balanced)), -12, 4)))


def _floored(peaks: Floats) -> Floats:
    """A channel that was silent in calibration may not be later."""
    return np.maximum(peaks, _QUIETEST_CHANNEL * float(peaks.mean()) or 1e-6)
