"""Timing a video or a camera, from each frame to its result."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from threading import Event
from typing import Literal

from vitexport.errors import InputError
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import is_live, parse_camera
from vitexport.names import DEFAULT_TIMEOUT
from vitexport.predict.files import from_files
from vitexport.predict.live import feeds_of, follow
from vitexport.predict.run import Job, Run, Stream
from vitexport.predict.scheduler import Sample, Turn
from vitexport.tasks.prediction import Prediction
from vitexport.verify.timing import percentile

Step = Literal["camera", "decode", "preprocess", "inference"]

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
    work: float | None = None
    """With token reuse, the mean fraction of the patches that were computed."""


def time_whole_path(source: str, run: Run, results: int) -> WholePath:
    clock = _Clock(run, _WARM_UP + results)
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
        fmean(clock.work[_WARM_UP:]) if clock.work else None,
    )


def slowest_step(steps: dict[Step, float]) -> Step:
    """The camera, if all else keeps up with it. Decoding has its own thread, and the other two share one."""
    busiest = max(steps["decode"], steps["preprocess"] + steps["inference"])
    if busiest < _KEEPING_UP * steps.get("camera", 0):
        return "camera"
    return max((step for step in steps if step != "camera"), key=steps.__getitem__)


class _Clock:
    def __init__(self, run: Run, results: int) -> None:
        self.run, self.results = run, results
        self.seconds: dict[Step, list[float]] = {}
        self.latencies: list[float] = []
        self.work: list[float] = []

    def reading(self, frames: Iterator[Frame], *, live: bool) -> Iterator[Job]:
        """A live source is mostly waited for, so its decoding is told from that by the thread's CPU time."""
        jobs = Stream(self.run, Prediction(None, []), is_live=True).sliding(frames)
        while True:
            start, working = time.perf_counter(), time.thread_time()
            if (job := next(jobs, None)) is None:
                return
            self._add("camera" if live else "decode", time.perf_counter() - start)
            if live:
                self._add("decode", time.thread_time() - working)
            yield job

    def predict(self, turns: Iterable[Turn]) -> list[float]:
        """Returns when each result came."""
        finished: list[float] = []
        for take in turns:
            start = time.perf_counter()
            batch = take()
            prepared = time.perf_counter()
            for sample in self.run.scheduler.run([batch.copy]):
                sample.output.result()  # A camera's outage is raised.
                prediction = self.run.decode(sample)
                self.latencies.append((prediction.latency_ms or 0) / 1000)
                self.work += [] if prediction.work is None else [prediction.work]
            now = time.perf_counter()
            for _ in batch:
                self._add("preprocess", (prepared - start) / len(batch))
                self._add("inference", (now - prepared) / len(batch))
                finished.append(now)
            if len(finished) >= self.results:
                break
        return finished

    def _add(self, step: Step, seconds: float) -> None:
        self.seconds.setdefault(step, []).append(seconds)


def _from_camera(source: str, clock: _Clock) -> tuple[str, list[float]]:
    camera = parse_camera(source)
    feeds = feeds_of([camera], clock.run, DEFAULT_TIMEOUT, lambda _, frames: clock.reading(frames, live=True))
    with closing(follow(feeds, clock.run, Event())) as turns:
        return camera.name, clock.predict(turns)


def _from_file(source: str, clock: _Clock) -> tuple[str, list[float]]:
    """Twice: step by step for the latency, and for the rate with the steps overlapped."""
    with closing(clock.run.reader.frames(Path(source))) as frames:
        count = len(clock.predict(partial(_alone, job) for job in clock.reading(frames, live=False)))
    with closing(from_files([source], clock.run, Event())) as predictions:
        return source, [time.perf_counter() for _ in islice(predictions, count)]


def _alone(job: Job) -> list[Sample]:
    return [job()]
