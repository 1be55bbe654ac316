"""What a model costs. Things are timed in turn, so that whatever else the machine does slows all alike."""

import math
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

from vitexport import progress
from vitexport.backends.choice import open_pipeline
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, filled
from vitexport.crashes import Crash, run_apart
from vitexport.errors import VitexportError, warn
from vitexport.extras import quiet

_WARM_UP_ROUNDS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 100
_CLEAR_GAIN = 1.02


def one_run(bundle: Bundle, pipeline: Pipeline, batch: int | None = None) -> Callable[[], object]:
    """Of built-in photos, by default the fewest. With state, it is the next clip, of which one hop is new."""
    takes = pipeline.input
    samples = np.resize(bundle.references(pipeline.spec.size)[0], takes.batched(batch or takes.shape[0]))
    if (state := pipeline.new_state()) is None:
        return partial(pipeline.run, samples)
    window = deque(samples[0])

    def advance() -> None:
        # To the state, a view is another frame.
        window.extend(window.popleft().view() for _ in range(pipeline.usual_hop))
        state.run(list(window), 0.0)

    return advance


def next_prompt_ms(bundle: Bundle, pipeline: Pipeline, rounds: int) -> float:
    """The first round to warm up encodes the image. It is mirrored, so that no other timing finds it kept."""
    image = bundle.references(pipeline.spec.size)[0][:1, :, ::-1]
    return median(time_interleaved([partial(pipeline.run, pipeline.signature.feeds(image))], rounds)[0])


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


def peak_megabytes(bundle: Bundle, spec: RunSpec, batch: int) -> float | None:
    """Resident host memory, over starting Python, loading the model and running a batch."""
    try:
        return run_apart(partial(_after_one_batch, bundle, spec, batch)) / 1e6
    except (Crash, VitexportError, MemoryError) as error:
        warn(f"The peak memory of {spec.precision} could not be measured ({error}).")
        return None


def _after_one_batch(bundle: Bundle, spec: RunSpec, batch: int) -> int:
    # Its notes were given when this process's parent loaded it.
    with quiet(), open_pipeline(bundle, spec) as pipeline:
        pipeline.run(filled(bundle.references(spec.size)[0][:batch], batch))
    return own_peak_bytes()


def own_peak_bytes() -> int:
    if sys.platform == "linux":  # Here getrusage would start from the parent's peak.
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
