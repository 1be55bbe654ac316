"""Samples from any number of callers, batched for one model."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread

import numpy as np

from vitexport.backends.runner import Runner
from vitexport.bundle.reading import Floats, Pixels

_Waiting = tuple[Pixels, Future[Floats]]


class BatchQueue:
    """A batch never waits to fill: it is the samples that came while the last one ran."""

    def __init__(self, runner: Runner, count: Callable[[int], None]) -> None:
        """`count` is told each batch's size."""
        self._runner, self._count, self._batch = runner, count, runner.input.batches[-1]
        self._waiting: SimpleQueue[_Waiting | None] = SimpleQueue()
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, sample: Pixels) -> Future[Floats]:
        output: Future[Floats] = Future()
        self._waiting.put((sample, output))
        return output

    def close(self) -> None:
        """Once those that wait are done."""
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        finish_last, is_closed = _nothing, False
        while not is_closed:
            taken = [self._waiting.get()]
            while len(taken) < self._batch and not self._waiting.empty():
                taken.append(self._waiting.get())
            is_closed = None in taken
            finish = self._start([each for each in taken if each and each[1].set_running_or_notify_cancel()])
            finish_last()
            # Only a full batch is uploaded while the last one runs. A smaller one gains by waiting.
            if self._runner.overlaps and self._waiting.qsize() >= self._batch:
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
