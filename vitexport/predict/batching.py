"""Samples through the model and into predictions, a batch at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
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
    """One call's worth: it holds that call's cache of time steps, so threads can share the runner."""

    def __init__(self, task: Task, runner: Runner, top: int) -> None:
        if top < 1:
            raise InputError(f"The top {top} classes are none.", "Ask for 1 or more.")
        self.task, self._runner, self._top = task, runner, top
        self._cache = StepCache(runner) if isinstance(runner, StreamingRunner) else None

    @property
    def usual_hop(self) -> int:
        """Half a clip. Where time steps are cached, the smallest hop costs hardly more than any other."""
        if isinstance(self._runner, StreamingRunner):
            return self._runner.step_frames
        return (self.task.manifest.preprocessing.frames or 1) // 2 or 1

    @property
    def live_batch(self) -> int:
        """On a CPU a batch is no quicker than its samples in turn, so it would only delay the newest."""
        takes = self._runner.input
        return takes.batches[-1] if self._runner.spec.on_gpu and not self._cache else 1

    def run_jobs(self, jobs: Generator[Job, None, None]) -> Generator[Prediction, None, None]:
        """The next batch is read while this one runs, and on a GPU it is uploaded too."""
        batch = 1 if self._cache else self._runner.input.batches[-1]
        with working_ahead(jobs, batch) as pending:
            started = map(self._start, iter(lambda: list(islice(pending, batch)), []))
            yield from self._finish(_one_ahead(started) if self._runner.overlaps else started)

    def run_batches(self, batches: Iterable[list[Pending]]) -> Iterator[Prediction]:
        return self._finish(map(self._start, batches))

    def _start(self, batch: list[Pending]) -> _Started:
        samples = [each.frames for each in batch if each.frames]
        if self._cache or not samples:
            outputs = [self._cache.run(frames) for frames in samples] if self._cache else []
            return batch, lambda: outputs
        recipe = self.task.manifest.preprocessing
        return batch, self._runner.start(np.stack([as_sample(frames, recipe) for frames in samples]))

    def _finish(self, started: Iterable[_Started]) -> Iterator[Prediction]:
        views: list[Floats] = []
        for batch, wait in started:
            outputs = iter(wait())
            for each in batch:
                if each.frames:
                    views.append(next(outputs))
                if not each.is_view:
                    yield each.prediction if each.prediction.error else self._decode(each, views)
                    views = []

    def _decode(self, pending: Pending, views: list[Floats]) -> Prediction:
        output = np.mean(views, axis=0) if len(views) > 1 else views[0].copy()
        prediction = replace(pending.prediction, size=pending.size if self.task.is_spatial else None)
        if not np.isfinite(output).all():
            raise GateError(
                f"The {self._runner.spec.precision} model gave NaN or infinity.", "Use `precision='fp32'`."
            )
        return self.task.decode(output, prediction, self._top)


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
