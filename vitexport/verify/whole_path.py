"""Timing a video or a camera, from each frame to its result."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from threading import Event
from typing import Literal

from vitexport.bundle.names import DEFAULT_TIMEOUT
from vitexport.errors import InputError
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import is_live, parse_camera
from vitexport.media.live.round_robin import Outage, Taken, follow
from vitexport.predict.batching import Batcher
from vitexport.predict.jobs import Sampler, SharedFrame
from vitexport.tasks.prediction import Prediction
from vitexport.verify.timing import percentile

Step = Literal["camera", "decode", "preprocess", "inference"]
Window = list[SharedFrame]

_WARM_UP = 3
_KEEPING_UP = 0.9


@dataclass(frozen=True)
class WholePath:
    source: str
    results: int
    """How many were timed."""
    results_per_second: float
    latency_p50_ms: float
    """From a decoded frame, or a clip's last, to its result. What a camera takes before that is unseen."""
    latency_p95_ms: float
    steps_ms: dict[Step, float]
    """Each step's time for one result. A camera's is the time between its frames."""
    slowest: Step


def time_whole_path(source: str, sampler: Sampler, batcher: Batcher, results: int) -> WholePath:
    clock = _Clock(sampler, batcher, _WARM_UP + results)
    name, finished = _from_camera(source, clock) if is_live(source) else _from_file(source, clock)
    if len(finished) < _WARM_UP + 2:
        raise InputError(f"{name} gave {len(finished)} results, too few to time.", "Pass a longer video.")
    steps = {step: 1000 * fmean(each[_WARM_UP:]) for step, each in clock.seconds.items()}
    latencies, timed = clock.latencies[_WARM_UP:], finished[_WARM_UP - 1 :]
    return WholePath(
        name,
        len(latencies),
        (len(timed) - 1) / (timed[-1] - timed[0]),
        1000 * median(latencies),
        1000 * percentile(latencies, 95),
        steps,
        slowest_step(steps),
    )


def slowest_step(steps: dict[Step, float]) -> Step:
    """The camera, if all else keeps up with it. Decoding has its own thread, and the other two share one."""
    busiest = max(steps["decode"], steps["preprocess"] + steps["inference"])
    if busiest < _KEEPING_UP * steps.get("camera", 0):
        return "camera"
    return max((step for step in steps if step != "camera"), key=steps.__getitem__)


class _Clock:
    def __init__(self, sampler: Sampler, batcher: Batcher, results: int) -> None:
        self.sampler, self.batcher, self.results = sampler, batcher, results
        self.seconds: dict[Step, list[float]] = {}
        self.latencies: list[float] = []

    def reading(self, windows: Iterator[Window], *, live: bool) -> Iterator[Window]:
        """A live source is mostly waited for, so its decoding is told from that by the thread's CPU time."""
        while True:
            start, working = time.perf_counter(), time.thread_time()
            if (window := next(windows, None)) is None:
                return
            self._add("camera" if live else "decode", time.perf_counter() - start)
            if live:
                self._add("decode", time.thread_time() - working)
            yield window

    def predict(self, batches: Iterable[list[Window]]) -> list[float]:
        """Returns when each result came."""
        finished: list[float] = []
        for windows in batches:
            start = time.perf_counter()
            batch = [self.sampler.prepare_window(Prediction(None, []), each) for each in windows]
            prepared = time.perf_counter()
            list(self.batcher.run_batches([batch]))
            now = time.perf_counter()
            for window in windows:
                self._add("preprocess", (prepared - start) / len(windows))
                self._add("inference", (now - prepared) / len(windows))
                self.latencies.append(now - window[-1].arrival)
                finished.append(now)
            if len(finished) >= self.results:
                break
        return finished

    def _add(self, step: Step, seconds: float) -> None:
        self.seconds.setdefault(step, []).append(seconds)


def _from_camera(source: str, clock: _Clock) -> tuple[str, list[float]]:
    def windows(frames: Iterator[Frame]) -> Iterator[Window]:
        return clock.reading(clock.sampler.windows(frames), live=True)

    camera = parse_camera(source)
    feed = clock.sampler.feed(camera, windows, DEFAULT_TIMEOUT, clock.batcher.live_batch)
    with closing(follow([feed], feed.batch, Event())) as newest:
        return camera.name, clock.predict(map(_windows_of, newest))


def _windows_of(taken: list[Taken[Window]] | Outage) -> list[Window]:
    if isinstance(taken, Outage):
        raise taken.error
    return [each.item for each in taken]


def _from_file(source: str, clock: _Clock) -> tuple[str, list[float]]:
    """Twice: step by step for the latency, and for the rate with the steps overlapped."""
    with closing(clock.sampler.frames_of(Path(source))) as frames:
        count = len(
            clock.predict([each] for each in clock.reading(clock.sampler.windows(frames), live=False))
        )
    with closing(clock.batcher.run_jobs(clock.sampler.files([source]))) as predictions:
        return source, [time.perf_counter() for _ in islice(predictions, count)]
