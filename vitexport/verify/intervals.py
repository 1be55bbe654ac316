"""What a count of agreeing images says about the true rate: Clopper and Pearson's exact interval, at 95%.

Wilson's is narrower, but on few images it is too sure: by it, one flip in five disproves a rate of 97%,
though one sample of five in seven has such a flip.
"""

import math
from bisect import bisect_left

import numpy as np

MOST_IMAGES = 100_000
"""A rate that so many cannot tell from the budget is, in practice, on it."""
_TAIL = 0.025
_STEPS = 10**6


def interval(fraction: float, images: int) -> tuple[float, float]:
    return lower_end(fraction, images), upper_end(fraction, images)


def lower_end(fraction: float, images: int) -> float:
    """Where crops of an image make a fraction of a success, it is rounded outwards, at either end."""
    return _lower(math.floor(round(fraction * images, 6)), images)


def upper_end(fraction: float, images: int) -> float:
    return round(1 - _lower(images - math.ceil(round(fraction * images, 6)), images), 6)


def images_to_settle(fraction: float, budget: float, images: int = 0) -> int | None:
    """How many more than `images` would move the interval clear of the budget, at the same rate."""

    def settles(count: int) -> bool:
        # Rounded towards the budget, so that the answer does not hang on one lucky count.
        if fraction > budget:
            return _at_least(math.floor(round(fraction * count, 6)), count, budget) <= _TAIL
        return _at_least(math.floor(round((1 - fraction) * count, 6)), count, 1 - budget) <= _TAIL

    counts = range(images + 1, images + MOST_IMAGES + 1)
    place = bisect_left(counts, True, key=settles)
    return place + 1 if place < len(counts) else None


def images_to_narrow(margin: float, room: float, images: int) -> int | None:
    """How many more would bring a mean's margin within the room that it has."""
    more = images * ((margin / room) ** 2 - 1) if room > 0 else math.inf
    return math.ceil(more) if more <= MOST_IMAGES else None


def _lower(successes: int, images: int) -> float:
    """The rate below which so many successes would be a surprise."""
    if not successes:
        return 0.0
    rates = range(1, _STEPS)
    return bisect_left(rates, _TAIL, key=lambda rate: _at_least(successes, images, rate / _STEPS)) / _STEPS


def _at_least(successes: int, images: int, rate: float) -> float:
    """The binomial distribution's upper tail. A board has no SciPy."""
    counts = np.arange(images + 1)
    log_choices = np.cumsum(np.log(np.append(1, counts[:0:-1] / counts[1:])))
    log_chances = log_choices + counts * math.log(rate) + (images - counts) * math.log1p(-rate)
    return float(np.exp(log_chances[successes:]).sum())
