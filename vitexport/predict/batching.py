"""Samples through the model and into predictions, a batch at a time."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from vitexport.backends.runner import Runner
from vitexport.backends.streaming import StepCache, StreamingRunner
from vitexport.bundle.reading import Floats
from vitexport.errors import GateError, InputError
from vitexport.media.preprocess import as_sample
from vitexport.predict.ahead import working_ahead
from vitexport.predict.jobs import Job, Pending
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_Started = tuple[list[Pending], Callable[[], Iterable[Floats]]]
"""A batch, and what waits for its outputs."""


class Batcher:
    """One call's worth: it holds that call's caches of time steps, so threads can share the runner."""

    def __init__(self, task: Task, runner: Runner, top: int) -> None:
        if top < 1:
            raise InputError(f"The top {top} classes are none.", "Ask for 1 or more.")
        self.task, self._runner, self._top = task, runner, top
        self._caches: dict[int | None, StepCache] | None = None
        """One for each camera, since a cache keeps only its last clip."""
        if isinstance(runner, StreamingRunner):
            self._caches = defaultdict(partial(StepCache, runner))

    @property
    def usual_hop(self) -> int:
        """Half a clip. Where time steps are cached, the smallest hop costs hardly more than any other."""
        if isinstance(self._runner, StreamingRunner):
            return self._runner.step_frames
        return (self.task.manifest.preprocessing.frames or 1) // 2 or 1

    @property
    def batch(self) -> int:
        """The most samples that run at once."""
        return self._runner.input.batches[-1] if self._caches is None else 1

    @property
    def live_batch(self) -> int:
        """Of one camera's frames. On a CPU a batch is hardly quicker, so it would only delay the newest."""
        return self.batch if self._runner.spec.on_gpu else 1

    def run_jobs(self, jobs: Generator[Job, None, None]) -> Generator[Prediction, None, None]:
        """The next batch is read while this one runs, and on a GPU it is uploaded too."""
        with working_ahead(jobs, self.batch) as pending:
            started = map(self._start, iter(lambda: list(islice(pending, self.batch)), []))
            yield from self._finish(_one_ahead(started) if self._runner.overlaps else started)

    def run_batches(self, batches: Iterable[list[Pending]]) -> Iterator[Prediction]:
        return self._finish(map(self._start, batches))

    def _start(self, batch: list[Pending]) -> _Started:
        samples, recipe = [each for each in batch if each.frames], self.task.manifest.preprocessing
        if not samples:
            return batch, list
        if self._caches is not None:
            outputs = [self._caches[each.prediction.camera].run(each.frames) for each in samples]
            return batch, lambda: outputs
        return batch, self._runner.start(np.stack([as_sample(each.frames, recipe) for each in samples]))

    def _finish(self, started: Iterable[_Started]) -> Iterator[Prediction]:
        views: list[Floats] = []
        for batch, wait in started:
            outputs = iter(wait())
            for each in batch:
                if each.frames:
                    views.append(next(outputs))
                if not each.is_view:
                    yield each.prediction if each.prediction.error else self.decode(each, views)
                    views = []

    def decode(self, pending: Pending, views: list[Floats]) -> Prediction:
        """From the model's output for each of its views, of which there is usually one."""
        output = np.mean(views, axis=0) if len(views) > 1 else views[0].copy()
        prediction = replace(pending.prediction, size=pending.size if self.task.is_spatial else None)
        if not np.isfinite(output).all():
            raise GateError(
                f"The {self._runner.spec.precision} model gave NaN or infinity.", "Use `precision='fp32'`."
            )
        prediction = self.task.decode(output, prediction, self._top)
        if pending.arrival is None:
            return prediction
        latency = time.perf_counter() - pending.arrival
        return replace(prediction, timestamp=time.time() - latency, latency_ms=1000 * latency)


def _one_ahead(started: Iterator[_Started]) -> Iterator[_Started]:
    """Each is given once the next has been started. An error in that comes after it, in its turn."""
    last: list[_Started] = []
    try:
        for following in started:
            yield from last
            last = [following]
    except Exception:
        yield from last
        raise
    yield from last
