"""Finding the recipe that gives what another library's transform gives, by trying it on pictures.

Reading a processor's settings is not enough: each model family has its own rules for them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import get_args

import numpy as np
from PIL import Image

from vitexport.bundle.names import Interpolation
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Preprocessing, Size
from vitexport.media.preprocess import preprocess

Transform = Callable[[Image.Image], Floats]
"""From a picture to 3, height, width."""

# Width and height. Between them their margins are odd and even, so that crop roundings differ.
_PROBES = ((343, 256), (257, 389), (401, 300), (767, 575), (331, 240), (300, 413))


@dataclass(frozen=True)
class Match:
    recipe: Preprocessing
    bgr: bool
    error: float
    """The mean difference on noise, in grey levels of 255."""


def match_transform(transform: Transform, sides: Iterable[int]) -> Match:
    """`sides` are the lengths that the transform may resize to before it crops."""
    black, white, red = (transform(Image.new("RGB", (256, 256), name)) for name in ("black", "white", "red"))
    size: Size = black.shape[1:]
    low, high, reddened = (flat[:, size[0] // 2, size[1] // 2].astype(float) for flat in (black, white, red))
    bgr = bool(reddened[2] - low[2] > reddened[0] - low[0])
    order = slice(None, None, -1 if bgr else 1)
    std, mean = (1 / (high - low))[order], (-low / (high - low))[order]
    colours = {"mean": tuple(mean.round(6) + 0.0), "std": tuple(np.round(std, 6 + 3 * int(std.max() < 0.1)))}

    random = np.random.default_rng(0)
    probes = [Image.fromarray(random.integers(0, 256, (high, wide, 3), np.uint8)) for wide, high in _PROBES]
    wanted = [transform(probe)[order] for probe in probes]

    def error(recipe: Preprocessing, count: int) -> float:
        if any(result.shape != black.shape for result in wanted):
            return np.inf  # It keeps each picture's own proportions.
        pairs = zip(probes[:count], wanted, strict=False)
        differences = [
            np.abs(preprocess(probe, recipe) - result).mean(axis=(1, 2)) for probe, result in pairs
        ]
        return float(np.mean(np.array(differences) * std * 255))

    larger = sorted({side for side in sides if max(size) <= side <= 4 * max(size)} | {max(size)})
    fits = [{}, *({"short_side": side} for side in larger), *({"squash": (side, side)} for side in larger)]
    recipes = [
        Preprocessing.model_validate(
            {"size": size, "short_side": None, "interpolation": kind, "crop_rounding": rounding}
            | colours
            | fit
        )
        for fit, rounding, kind in product(fits, ("down", "nearest"), get_args(Interpolation))
    ]
    promising = sorted(recipes, key=lambda recipe: error(recipe, 1))[:4]
    best = min(promising, key=lambda recipe: error(recipe, len(probes)))
    return Match(best, bgr, error(best, len(probes)))
