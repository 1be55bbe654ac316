"""Samples from any number of callers, batched for one model."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import cycle
from threading import Condition, Thread

import numpy as np

from vitexport.backends.runner import Runner
from vitexport.bundle.reading import Floats, Pixels

_Waiting = tuple[Pixels, Future[Floats]]


class BatchQueue:
    """A batch never waits to fill: it is the samples that came while the last one ran."""

    def __init__(self, runner: Runner, count: Callable[[int], None]) -> None:
        """`count` is told each batch's size."""
        self._runner, self._count, self._batch = runner, count, runner.input.batches[-1]
        self._alone, self._together = deque[_Waiting](), deque[_Waiting]()
        self._changed, self._is_closed = Condition(), False
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._alone) + len(self._together)

    def submit(self, samples: Sequence[Pixels]) -> list[Future[Floats]]:
        waiting = [(sample, Future[Floats]()) for sample in samples]
        with self._changed:
            (self._together if len(waiting) > 1 else self._alone).extend(waiting)
            self._changed.notify()
        return [output for _, output in waiting]

    def close(self) -> None:
        """Once those that wait are done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _batches(self) -> Iterator[list[_Waiting]]:
        """Lone samples and callers' own batches take turns, so that one never waits for hundreds."""
        # On a CPU a batch is hardly quicker than its samples, so it would only delay the lone ones.
        theirs = self._batch if self._runner.spec.on_gpu else self._runner.input.batches[0]
        for queue, size in cycle(((self._alone, self._batch), (self._together, theirs))):
            with self._changed:
                self._changed.wait_for(lambda: len(self) or self._is_closed)
                if not len(self):
                    return
                taken = [queue.popleft() for _ in range(min(len(queue), size))]
            if taken:
                yield taken

    def _work(self) -> None:
        finish_last = _nothing
        for taken in self._batches():
            finish = self._start([each for each in taken if each[1].set_running_or_notify_cancel()])
            finish_last()
            # Only a full batch is uploaded while the last one runs. A smaller one gains by waiting.
            if self._runner.overlaps and len(self) >= self._batch:
                finish_last = finish
            else:
                finish_last = _nothing
                finish()
        finish_last()

    def _start(self, batch: list[_Waiting]) -> Callable[[], None]:
        """What it returns hands out the outputs."""
        futures = [future for _, future in batch]

        def fail(error: Exception) -> None:
            for future in futures:
                future.set_exception(error)

        def finish() -> None:
            try:
                outputs = wait()
            except Exception as error:
                fail(error)
            else:
                for future, output in zip(futures, outputs, strict=True):
                    future.set_result(output)

        if not batch:
            return _nothing
        self._count(len(batch))
        try:
            wait = self._runner.start(np.stack([sample for sample, _ in batch]))
        except Exception as error:
            fail(error)
            return _nothing
        return finish


def _nothing() -> None:
    pass
