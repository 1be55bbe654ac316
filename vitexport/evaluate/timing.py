"""Timing several things in turn, so that whatever else the machine does slows all alike."""

import time
from collections.abc import Callable, Sequence

from vitexport import progress

_WARM_UP_ROUNDS = 3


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
