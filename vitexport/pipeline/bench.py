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
    batch: int | None = None,
) -> BenchReport:
    """Time each precision in turn on a stored picture, from the host's input to the host's logits.

    `batch` is a size that the bundle takes. By default, its smallest.
    """
    if runs < 1:
        raise InputError(f"{runs} runs measure nothing.", "Ask for 1 or more.")
    opened = open_bundle(bundle)
    # A CPU widens FP16 again, so that time says nothing unless it is asked for.
    stages = [stage for stage in choose(opened, precision, backend) if precision or stage != ("fp16", "cpu")]
    sizes = opened.manifest.input.batches
    if batch is not None and batch not in sizes:
        takes = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        raise InputError(f"{opened.path} takes batches of {takes}.", f"Export it with --batch {batch}.")
    pictures = np.resize(opened.references()[0], (batch or sizes[0], *opened.manifest.input.shape[1:]))
    with ExitStack() as cleanup:
        runners = [cleanup.enter_context(open_runner(opened, *stage, threads)) for stage in stages]
        times = time_interleaved([partial(runner.run, pictures) for runner in runners], runs)
    timings = [
        Timing(
            runner.precision,
            runner.backend,
            runner.how,
            p50_ms=median(each),
            images_per_second=1000 * len(pictures) / fmean(each),
            speedup=median(times[0]) / median(each),
        )
        for runner, each in zip(runners, times, strict=True)
    ]
    return BenchReport(len(pictures), runs, threads, timings, opened.manifest.random_weights)
