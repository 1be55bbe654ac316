"""Who gets the model next.

Each user of it asks for turns: a list of files, a session, a set of cameras, or a server's requests. A turn
is a function that takes a batch. It is called only when the model is ready, so it can take the newest.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from threading import Condition, Thread
from typing import Any

import numpy as np

from vitexport.backends.runner import Runner
from vitexport.backends.streaming import StepCache, StreamingRunner
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Size
from vitexport.tasks.prediction import Prediction


@dataclass(eq=False)
class Sample:
    preprocessing: Preprocessing
    """Its `size` says which model takes it."""
    input: Any = None
    """None for a sample that only keeps its place among the results."""
    prediction: Prediction = field(default_factory=lambda: Prediction(None, []))
    """What is known before the model runs."""
    state: dict[Size, Any] | None = None
    """What each size's model keeps between the samples of its stream, all of which share this."""
    is_view: bool = False
    """Whether it is averaged into the next sample that is not."""
    arrival: float | None = None
    """Of a live frame, by `perf_counter`."""
    output: Future[Any] = field(default_factory=Future)


Turn = Callable[[], list[Sample]]


class Scheduler:
    """It has no thread: a batch runs on that of whoever asked for the turn."""

    def __init__(self, runners: Mapping[Size, Runner]) -> None:
        """Looking up a size that cannot run here may raise an InputError."""
        self.runners, runner = runners, next(iter(runners.values()))
        self.spec, self.how, self._overlaps = runner.spec, runner.how, runner.overlaps
        self.step = runner.step_frames if isinstance(runner, StreamingRunner) else None
        """The frames in a time step, if the model keeps those of a stream."""
        self.batch = 1 if self.step else runner.input.batches[-1]
        """The most samples that run at once."""
        self.polite_batch = self.batch if self.spec.on_gpu else min(runner.input.batches[0], self.batch)
        """On a CPU a batch is hardly quicker than its samples, so a larger one would only delay others."""
        self._line, self._moved = dict[object, None](), Condition()

    def run(self, turns: Iterable[Turn], has_more: Callable[[], bool] = bool) -> Iterator[Sample]:
        """The samples in their order, each with its `output` done.

        Where the caller `has_more`, a full batch, that is uploaded while the last one runs.
        """
        running: deque[Turn] = deque()
        try:
            for take in turns:
                with self._turn():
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
        """A GPU is had in the order of asking, which a lock does not promise. A CPU serves all at once."""
        own = object()
        try:
            with self._moved:
                self._line[own] = None
                self._moved.wait_for(lambda: next(iter(self._line)) is own or not self.spec.on_gpu)
            yield
        finally:
            with self._moved:
                self._line.pop(own, None)
                self._moved.notify_all()

    def _start(self, batch: list[Sample]) -> Turn:
        """What it returns waits for the outputs."""
        by_size, started = defaultdict(list), []
        for sample in batch:
            if sample.input is not None and sample.output.set_running_or_notify_cancel():
                by_size[sample.preprocessing.size].append(sample)
        for size, samples in by_size.items():
            with _failing(samples):
                started.append((samples, self._call(size, samples)))

        def finish() -> list[Sample]:
            for samples, wait in started:
                with _failing(samples):
                    for sample, output in zip(samples, wait(), strict=True):
                        sample.output.set_result(output)
            return batch

        return finish

    def _call(self, size: Size, samples: list[Sample]) -> Callable[[], Iterable[Any]]:
        """The one place that stacks samples, calls a model, and has its result cut into theirs."""
        runner, state = self.runners[size], samples[0].state
        if isinstance(runner, StreamingRunner) and state is not None:
            output = state.setdefault(size, StepCache(runner)).run(samples[0].input)
            return lambda: [output]
        return runner.start(np.stack([each.input for each in samples]))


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
