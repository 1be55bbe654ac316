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
    scale = up_to_fp16(np.maximum(np.abs(weight).max(axis=0), pair_peak) / (PAIR_LIMIT - 1))
    return IntegerWeight(np.rint(weight / scale).clip(-127, 127).astype(np.int8), scale)


def up_to_fp16(scale: Floats) -> Floats:
    """Up to 4 significant bits. With a level's 7, each weight is then exact in FP16's 11.

    So TensorRT's file, whose weights and scales are FP16, holds the very numbers that the CPU's does.
    """
    fraction, exponent = np.frexp(scale.clip(FP16_SMALLEST_NORMAL, FP16_MAX / 256))
    return np.ldexp(np.ceil(fraction * 16) / 16, exponent).astype(np.float32)
