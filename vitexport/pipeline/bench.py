"""`vitexport.bench`."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median

import numpy as np

from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import StrPath, open_bundle
from vitexport.errors import InputError
from vitexport.evaluate.timing import time_interleaved
from vitexport.runtime.choice import choose, open_runner


@dataclass(frozen=True)
class Timing:
    precision: Precision
    backend: str
    how: str
    p50_ms: float
    images_per_second: float
    speedup: float
    """Over the first stage."""


@dataclass(frozen=True)
class BenchReport:
    batch: int
    runs: int
    threads: int | None
    stages: list[Timing]
    random_weights: bool


def bench(
    bundle: StrPath,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    runs: int = 30,
) -> BenchReport:
    """Time each precision in turn on a stored picture, from the host's input to the host's logits."""
    if runs < 1:
        raise InputError(f"{runs} runs measure nothing.", "Ask for 1 or more.")
    opened = open_bundle(bundle)
    # A CPU widens FP16 again, so that time says nothing unless it is asked for.
    stages = [stage for stage in choose(opened, precision, backend) if precision or stage != ("fp16", "cpu")]
    batch = np.resize(opened.references()[0], opened.manifest.input.shape)
    with ExitStack() as cleanup:
        runners = [cleanup.enter_context(open_runner(opened, *stage, threads)) for stage in stages]
        times = time_interleaved([partial(runner.run, batch) for runner in runners], runs)
    timings = [
        Timing(
            runner.precision,
            runner.backend,
            runner.how,
            p50_ms=median(each),
            images_per_second=1000 * len(batch) / fmean(each),
            speedup=median(times[0]) / median(each),
        )
        for runner, each in zip(runners, times, strict=True)
    ]
    return BenchReport(len(batch), runs, threads, timings, opened.manifest.random_weights)
