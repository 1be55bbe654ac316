"""Timing several things in turn, so that whatever else the machine does slows all alike."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from statistics import median
from typing import Literal

import numpy as np

from vitexport import progress
from vitexport.backends.pipeline import Pipeline
from vitexport.bundle import Bundle

_WARM_UP_ROUNDS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 100
_CLEAR_GAIN = 1.02


def one_run(bundle: Bundle, pipeline: Pipeline, batch: int | None = None) -> Callable[[], object]:
    """Of built-in photos, by default the fewest. With state, it is the next clip, of which one hop is new."""
    takes = pipeline.input
    samples = np.resize(bundle.references(pipeline.spec.size)[0], takes.batched(batch or takes.shape[0]))
    if (run := pipeline.new_state()) is None:
        return partial(pipeline.run, samples)
    window = deque(samples[0])

    def advance() -> None:
        # To the state, a view is another frame.
        window.extend(window.popleft().view() for _ in range(pipeline.usual_hop))
        run(list(window))

    return advance


def time_interleaved(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Each call's times, in milliseconds."""
    times: list[list[float]] = [[] for _ in calls]
    for round_number in progress.track(range(_WARM_UP_ROUNDS + rounds), "Timing"):
        for step in range(len(calls)):
            index = (round_number + step) % len(calls)  # None always follows the same other.
            start = time.perf_counter()
            calls[index]()
            times[index].append((time.perf_counter() - start) * 1000)
    return [each[_WARM_UP_ROUNDS:] for each in times]


def rounds_within(calls: Sequence[Callable[[], object]], seconds: float) -> int:
    """How many rounds take about so long, but enough for a median and no more than it needs."""
    start = time.perf_counter()
    for call in calls:
        call()
    return min(max(round(seconds / (time.perf_counter() - start)), _FEWEST_ROUNDS), _MOST_ROUNDS)


@dataclass(frozen=True)
class Contest:
    speedup: float
    """The median, over rounds, of the other's time divided by this one's."""
    verdict: Literal["faster", "slower", "no clear difference"]


def contest(times: Sequence[float], others: Sequence[float]) -> Contest:
    """A difference is clear if the median's 95% interval, by the sign test, is 2% or more away from 1."""
    ratios = sorted(other / own for own, other in zip(times, others, strict=True))
    count = len(ratios)
    tails = accumulate(math.comb(count, wins) for wins in range(count // 2))
    outside = sum(1 for _ in takewhile(lambda tail: 40 * tail <= 2**count, tails))
    if outside and ratios[outside - 1] >= _CLEAR_GAIN:
        return Contest(median(ratios), "faster")
    if outside and ratios[-outside] <= 1 / _CLEAR_GAIN:
        return Contest(median(ratios), "slower")
    return Contest(median(ratios), "no clear difference")


def warm_up(calls: Sequence[Callable[[], object]], seconds: float = 0.5) -> None:
    """Long enough, by default, for an idle GPU's clocks to rise."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for call in calls:
            call()


def percentile(times: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is a time that was measured. Of under 100, the 99th is the slowest."""
    return sorted(times)[math.ceil(len(times) * percent / 100) - 1]
