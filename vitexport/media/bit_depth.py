"""Values of more than 8 bits, scaled to bytes. Pillow's own conversion would clip them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitexport.errors import warn

_USUAL_DEPTHS = (8, 10, 12, 14)


def to_bytes(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    return np.rint(values * np.float32(255 / white)).clip(0, 255).astype(np.uint8)


def white_of(values: NDArray[Any], bit_depth: int | None) -> int:
    """For values whose file does not say how many bits they use. `bit_depth` is the bundle's.

    It is never guessed, since a dark image would then be brightened and its neighbours not.
    """
    highest = int(values.max())
    stored = 16 if highest < 1 << 16 else 32
    if bit_depth and highest < 1 << bit_depth:
        return (1 << bit_depth) - 1
    if bit_depth:
        warn(f"An image has values beyond the bundle's {bit_depth} bits, and is scaled as {stored} bits.")
    elif highest and (used := next((bits for bits in _USUAL_DEPTHS if highest < 1 << bits), None)):
        warn(
            f"A 16-bit image has no value above {(1 << used) - 1:,}, so it comes out dark. If such images "
            f"have {used} bits, export the model with --bit-depth {used}. If they are dark, with 16."
        )
    elif stored > 16:
        warn("An image has values beyond 16 bits, and is scaled as 32. Export with --bit-depth N if need be.")
    return (1 << stored) - 1
