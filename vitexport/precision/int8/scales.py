"""Scales and zero points: how activations and weights are put on 256 levels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle import Floats
from vitexport.precision.int8.statistics import Extent

_OUTPUT_HEADROOM = 1.1
_SMALLEST_SCALE = 2.0**-40
"""For a dead channel. TensorRT refuses a scale of zero, and multiplies this one by the input's."""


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
class QuantParams:
    """Channel c is stored as round((x - shift[c]) / steps[c]) + zero_point, within 0 to 255.

    In the graph, the input is shifted and multiplied by `scale / steps`, the weight's rows are divided
    by the same, and one `scale` then serves the whole tensor.
    """

    shift: Floats
    steps: Floats
    zero_point: int
    scale: float
    mean_levels: Floats | None = None
    """The mean of `levels` over the calibration images, for bias correction."""
    mean_error: Floats | None = None
    """What rounding and clipping take away from that mean."""
    never_negative: bool = False
    outputs: tuple[Unsigned, ...] = ()
    """For each convolution of the site."""
    output_gains: tuple[Floats, ...] = ()
    """Likewise, where each of the output's channels has a scale of its own: that over the common one."""

    @property
    def unsigned(self) -> Unsigned:
        # After ReLU symmetric levels leave half of the range unused. The CPU can spend it on finer steps.
        return Unsigned(self.scale / 2, 0) if self.never_negative else Unsigned(self.scale, self.zero_point)

    @property
    def gain(self) -> Floats:
        return np.float32(self.scale) / self.steps

    @property
    def is_plain(self) -> bool:
        return not self.shift.any() and bool((self.gain == 1).all())

    def exact_levels(self, values: Floats) -> Floats:
        levels = values - self.shift
        levels /= self.steps
        return levels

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


@dataclass(frozen=True)
class IntegerWeight:
    """Input channels by output channels, with a scale for each output channel."""

    levels: NDArray[np.int8]
    scale: Floats

    @property
    def values(self) -> Floats:
        return self.levels * self.scale


Quantizer = Callable[[Floats], IntegerWeight]


def full_range(weight: Floats) -> IntegerWeight:
    return _with_peak(weight, np.abs(weight).max(axis=0))


def pair_limited(weight: Floats) -> IntegerWeight:
    """x86 without VNNI adds the products of two neighbouring input channels in 16 bits.

    255 * 128 still fits, so no pair of neighbours may sum past 128. That costs well under the whole bit
    that the usual remedy, 7-bit weights, does.
    """
    paired = len(weight) // 2 * 2
    pair_peak = np.abs(weight[:paired:2] + weight[1:paired:2]).max(axis=0, initial=0)
    # Rounding both of a pair away from zero adds at most 1 to the 127.
    return _with_peak(weight, np.maximum(np.abs(weight).max(axis=0), pair_peak))


def _with_peak(weight: Floats, peak: Floats) -> IntegerWeight:
    scale = np.maximum(peak / 127, _SMALLEST_SCALE).astype(np.float32)
    return IntegerWeight(np.rint(weight / scale).clip(-127, 127).astype(np.int8), scale)
