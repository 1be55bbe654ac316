"""How a site's input is put on 256 levels, and the search for the way that harms its output least."""

from dataclasses import dataclass, replace

import numpy as np

from vitexport.bundle.reading import Floats
from vitexport.precision.statistics import Statistics
from vitexport.precision.weights import quantize_weight

ALPHAS = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
CLIPS = (0.85, 0.7, 0.55, 0.4, 0.3, 0.2)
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


def search_grid(statistics: Statistics, weight: Floats, one_sided: bool) -> Grid:
    """First the smoothing strength, then the clipping, by the layer's output error on the sampled tokens."""
    rows, shares = statistics.rows, statistics.shares
    weight_peaks = _floored(np.abs(weight).max(axis=1))
    exact = (rows - shares @ rows) @ weight

    def error(grid: Grid) -> float:
        levels = grid.levels(rows)
        levels -= shares @ levels  # The mean error is corrected in the bias.
        difference = levels @ (quantize_weight(grid.smooth(weight)).values * np.float32(grid.scale)) - exact
        return float(shares @ np.einsum("ij,ij->i", difference, difference))

    def candidate(alpha: float, clip: float) -> Grid:
        return _grid(statistics, weight_peaks, one_sided, alpha, clip)

    best_error, alpha = min((error(candidate(alpha, 1)), alpha) for alpha in ALPHAS)
    best = candidate(alpha, 1)
    for clip in CLIPS:
        grid = candidate(alpha, clip)
        if (found := error(grid)) >= best_error:
            break
        best, best_error = grid, found
    mean = shares @ best.exact_levels(rows)
    return replace(best, mean_levels=mean, mean_error=mean - shares @ best.levels(rows))


def _grid(statistics: Statistics, weight_peaks: Floats, one_sided: bool, alpha: float, clip: float) -> Grid:
    low, high = statistics.low, statistics.high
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
