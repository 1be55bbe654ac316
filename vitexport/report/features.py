"""What is measured in an inspection: dead and extreme channels, similar positions, and merged patches."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle import Floats, Preprocessing
from vitexport.errors import InputError

Integers = NDArray[np.int64]

DEAD_BELOW, EXTREME_ABOVE = 0.01, 10
RULE = (
    "A channel's peak is its largest magnitude over this image's positions. It is dead if that is at most "
    f"{DEAD_BELOW:.0%} of the layer's typical peak, and extreme if it is over {EXTREME_ABOVE} times that. "
    "The typical peak is the median of those that are not zero."
)


@dataclass(frozen=True)
class Channels:
    """One layer's channels."""

    name: str
    count: int
    dead: list[int]
    extreme: list[int]


@dataclass(frozen=True)
class InspectedModel:
    """What one model computed on one image."""

    name: str
    random_weights: bool
    answer: str | None
    """Its prediction, in words."""
    layers: list[Channels]
    picture: NDArray[np.uint8] = field(repr=False)
    """As the model saw it."""
    maps: dict[str, Floats] = field(repr=False)
    """Channels by rows by columns, for a shallow, a middle and a deep layer."""
    position_similarity: Floats | None = field(repr=False)
    """The cosine of each position with each other: rows, columns, rows, columns."""
    class_attention: dict[str, Floats] = field(repr=False)
    """Over the patches, as the mean of the heads, for a shallow, a middle and a deep block."""
    merged: Integers | None = field(default=None, repr=False)
    """For each patch, the token that it ends up in."""
    drawn: NDArray[np.uint8] | None = field(default=None, repr=False)
    """The picture with its boxes, mask or depth drawn on."""


def require_images(name: str, preprocessing: Preprocessing) -> None:
    if preprocessing.frames:
        raise InputError(f"{name} takes clips, and inspect draws single images.", "Name an image model.")


def judge_channels(name: str, maps: Floats) -> Channels:
    peaks = np.nan_to_num(np.abs(maps).max(axis=(1, 2)), nan=np.inf, posinf=np.inf)
    living = peaks[(peaks > 0) & np.isfinite(peaks)]
    typical = np.median(living) if living.size else 0
    dead, extreme = peaks <= DEAD_BELOW * typical, peaks > EXTREME_ABOVE * typical
    return Channels(name, len(maps), np.flatnonzero(dead).tolist(), np.flatnonzero(extreme).tolist())


def position_similarity(table: Floats) -> Floats:
    """`table` is rows by columns by width."""
    unit = table / np.linalg.norm(table, axis=-1, keepdims=True).clip(min=1e-30)
    return np.tensordot(unit, unit, (-1, -1)).astype(np.float32)
