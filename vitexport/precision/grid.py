"""How a site's input is put on 256 levels, and the search for the way that harms its output least."""

from dataclasses import dataclass, replace

import numpy as np

from vitexport.bundle.reading import Floats
from vitexport.precision.statistics import Extent, Statistics
from vitexport.precision.weights import quantize_weight

ALPHAS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
CLIPS = ((0.85, 0.7, 0.55, 0.4, 0.3), (1.2, 1.5, 2.0))
"""Shares of the measured range: tighter ones, and then wider ones for pictures that go beyond it."""
_QUIETEST_CHANNEL = 1e-2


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
        return weight / self.gain[:, None]

    def bias_correction(self, smoothed: Floats, rounded: Floats) -> Floats:
        """What to add to the bias so that the layer's mean output is as it was."""
        assert self.mean_levels is not None and self.mean_error is not None
        return np.float32(self.scale) * (self.mean_levels @ (smoothed - rounded) + self.mean_error @ rounded)


def search_grid(statistics: Statistics, weight: Floats, one_sided: bool) -> tuple[Grid, Grid]:
    """First the smoothing strength, then the clipping, by the layer's output error on unseen tokens.

    Returns the grid over all pictures, and its twin over the first half, to be tried on the second.
    """
    rows, shares = statistics.rows, statistics.shares
    weight_peaks = _floored(np.abs(weight).max(axis=1))
    exact = (rows - shares @ rows) @ weight

    def error(alpha: float, clip: float) -> float:
        grid = _grid(statistics.first_half, weight_peaks, one_sided, alpha, clip)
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
        grid = _grid(extent, weight_peaks, one_sided, alpha, clip)
        mean = shares @ grid.exact_levels(rows)
        return replace(grid, mean_levels=mean, mean_error=mean - shares @ grid.levels(rows))

    return finished(statistics.extent), finished(statistics.first_half)


def _grid(extent: Extent, weight_peaks: Floats, one_sided: bool, alpha: float, clip: float) -> Grid:
    low, high = extent.low, extent.high
    # After GELU most values are zero, and a shift would make each of them round to something else.
    shift = np.zeros_like(low) if one_sided else (low + high) / 2
    peaks = _floored(np.maximum(high - shift, shift - low))
    smoothing = peaks**alpha / weight_peaks ** (1 - alpha)
    top = clip * float((peaks / smoothing).max())
    if one_sided:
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
