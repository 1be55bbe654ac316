"""Weights as 8-bit integers, with a scale for each output channel."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle.reading import Floats
from vitexport.precision.fp32_rules import FP16_MAX, FP16_SMALLEST_NORMAL

PAIR_LIMIT = 128
"""x86 without VNNI adds the products of two neighbouring input channels in 16 bits: 255 * 128 still fits."""


@dataclass(frozen=True)
class IntegerWeight:
    levels: NDArray[np.int8]
    scale: Floats

    @property
    def values(self) -> Floats:
        return self.levels * self.scale


def quantize_weight(weight: Floats) -> IntegerWeight:
    """`weight` is input channels by output channels.

    No pair of neighbours sums past PAIR_LIMIT, so the result is exact on every CPU. That costs well under
    the whole bit that the usual remedy, 7-bit weights, does.
    """
    paired = len(weight) // 2 * 2
    pair_peak = np.abs(weight[:paired:2] + weight[1:paired:2]).max(axis=0, initial=0)
    # Rounding both of a pair away from zero adds at most 1 to the 127.
    scale = _up_to_fp16(np.maximum(np.abs(weight).max(axis=0), pair_peak) / (PAIR_LIMIT - 1))
    return IntegerWeight(np.rint(weight / scale).clip(-127, 127).astype(np.int8), scale)


def _up_to_fp16(scale: Floats) -> Floats:
    """TensorRT reads the scales as FP16 and refuses zero. Rounding them here gives both forms one grid."""
    scale = scale.clip(FP16_SMALLEST_NORMAL, FP16_MAX)
    nearest = scale.astype(np.float16)
    below = nearest < scale
    nearest[below] = np.nextafter(nearest[below], np.float16(np.inf))
    return nearest.astype(np.float32)
