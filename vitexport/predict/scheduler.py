"""Who gets the model next.

Each user of it asks for turns: a list of files, a session, a set of cameras, or a server's requests. A turn
is a function that takes a batch. It is called only when the model is ready, so it can take the newest.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from threading import Condition, Thread
from typing import Any

import numpy as np

from vitexport.backends.pipeline import Pipeline, State, stacked
from vitexport.bundle import Tensors
from vitexport.media.frames import Frame
from vitexport.predict.analytics import Scene
from vitexport.tasks.prediction import Prediction


@dataclass(eq=False)
class Sample:
    pipeline: Pipeline | None = None
    input: Any = None
    """Its pixels, a clip's in a list, or tensors by name. None if it only keeps a place among the results."""
    prediction: Prediction = field(default_factory=lambda: Prediction(None, []))
    """What is known before the model runs."""
    state: State | None = None
    """What the pipeline keeps between the samples of one stream, all of which share this."""
    is_view: bool = False
    """Whether it is averaged into the next sample that is not."""
    arrival: float | None = None
    """Of a live frame, by `perf_counter`."""
    scene: Scene | None = None
    frame: Frame | None = None
    """Kept only for a second model to look at."""
    output: Future[Tensors] = field(default_factory=Future)


Turn = Callable[[], list[Sample]]


class Scheduler:
    """It has no thread: a batch runs on that of whoever asked for the turn."""

    def __init__(self, pipeline: Pipeline) -> None:
        """For that one, and for those of the model's other sizes."""
        self.spec, self._overlaps = pipeline.spec, pipeline.overlaps
        self.batch = 1 if pipeline.new_state() else pipeline.input.batches[-1]
        """The most samples that run at once."""
        self.polite_batch = self.batch if self.spec.on_gpu else min(pipeline.input.batches[0], self.batch)
        """On a CPU a batch is hardly quicker than its samples, so a larger one would only delay others."""
        self._line, self._moved = dict[object, None](), Condition()

    def run(self, turns: Iterable[Turn], has_more: Callable[[], bool] = bool) -> Iterator[Sample]:
        """The samples in their order, each with its `output` done.

        Where the caller `has_more`, a full batch, that is uploaded while the last one runs.
        """
        running: deque[Turn] = deque()
        try:
            for take in turns:
                with self._turn() if self.spec.on_gpu else nullcontext():  # A CPU serves all at once.
                    running.append(self._start(take()))
                    left = self._overlaps and has_more()
                    done = [sample for _ in range(len(running) - left) for sample in running.popleft()()]
                yield from done
        except Exception:  # It comes after the results before it.
            yield from running.pop()() if running else ()
            raise
        yield from running.pop()() if running else ()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A GPU is had in the order of asking, which a lock does not promise."""
        own = object()
        try:
            with self._moved:
                self._line[own] = None
                self._moved.wait_for(lambda: next(iter(self._line)) is own)
            yield
        finally:
            with self._moved:
                self._line.pop(own, None)
                self._moved.notify_all()

    def _start(self, batch: list[Sample]) -> Turn:
        """What it returns waits for the outputs."""
        groups, started = defaultdict(list), []
        for sample in batch:
            if sample.pipeline and sample.input is not None and sample.output.set_running_or_notify_cancel():
                groups[sample.pipeline, isinstance(sample.input, Mapping)].append(sample)
        for (pipeline, _), samples in groups.items():
            with _failing(samples):
                started.append((samples, _call(pipeline, samples)))

        def finish() -> list[Sample]:
            for samples, wait in started:
                with _failing(samples):
                    for sample, output in zip(samples, wait(), strict=True):
                        sample.output.set_result(output)
            return batch

        return finish


def _call(pipeline: Pipeline, samples: list[Sample]) -> Callable[[], Iterable[Tensors]]:
    """The one place that stacks samples, calls a model, and cuts its outputs into theirs."""
    first, inputs = samples[0], [each.input for each in samples]
    if first.state:
        time = first.prediction.time
        outputs = first.state.run(first.input, math.nan if time is None else time)
        if first.state.tokens:
            first.prediction = replace(first.prediction, work=first.state.tokens.work)
        return lambda: [outputs]
    if isinstance(first.input, Mapping):
        wait = pipeline.start({name: np.stack([each[name] for each in inputs]) for name in first.input})
    else:
        wait = pipeline.start(stacked(inputs))
    return lambda: _unstacked(wait())


def _unstacked(batch: Tensors) -> list[Tensors]:
    """Each sample's own, which share no memory with the others'."""
    rows = range(len(next(iter(batch.values()))))
    return [
        {name: each[row, ...].copy() if len(rows) > 1 else each[row, ...] for name, each in batch.items()}
        for row in rows
    ]


@contextmanager
def _failing(samples: list[Sample]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for sample in samples:
            sample.output.set_exception(error)


class Requests:
    """Samples from any number of callers. A batch never waits to fill: it is those that came meanwhile."""

    def __init__(self, scheduler: Scheduler, count: Callable[[int], None]) -> None:
        """`count` is told each batch's size."""
        self._scheduler, self._count = scheduler, count
        self._alone, self._together = deque[Sample](), deque[Sample]()
        self._changed, self._is_closed = Condition(), False
        done = scheduler.run(self._turns(), has_more=lambda: len(self) >= scheduler.batch)
        self._thread = Thread(target=deque, args=(done, 0), daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._alone) + len(self._together)

    def submit(self, samples: Sequence[Sample]) -> None:
        with self._changed:
            (self._together if len(samples) > 1 else self._alone).extend(samples)
            self._changed.notify()

    def close(self) -> None:
        """Once those that wait are done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _turns(self) -> Iterator[Turn]:
        """Lone samples and callers' own batches alternate, so that one never waits for hundreds."""
        queues = (self._alone, self._scheduler.batch), (self._together, self._scheduler.polite_batch)
        for queue, most in cycle(queues):
            with self._changed:
                self._changed.wait_for(lambda: len(self) or self._is_closed)
                if not len(self):
                    return
            if queue:
                yield partial(self._take, queue, most)

    def _take(self, queue: deque[Sample], most: int) -> list[Sample]:
        taken = [queue.popleft() for _ in range(min(len(queue), most))]
        self._count(len(taken))
        return taken
