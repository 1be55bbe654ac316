"""Decoding and resizing on other threads, a bounded way ahead of whoever uses the results.

The threads are daemons, as an executor's cannot be: a read that never returns must not outlast Ctrl-C.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import TypeVar

T = TypeVar("T")

WORKERS = min(max((os.cpu_count() or 1) // 2, 1), 4)
"""For decoding. They leave cores to the model, and each may hold a whole decoded image."""
_SECONDS_TO_FINISH = 2


@contextmanager
def working_ahead(jobs: Generator[Callable[[], T], None, None], lead: int) -> Iterator[Iterator[T]]:
    """The jobs' results in order, with at least `lead` of them under way. An error is raised in its turn.

    The generator has a thread to itself, so it may be slow too, as one that decodes a video is.
    """
    to_do: SimpleQueue[tuple[Callable[[], T], Future[T]] | None] = SimpleQueue()
    in_order: SimpleQueue[Future[T] | None] = SimpleQueue()
    room, stopped = Semaphore(lead + WORKERS), Event()

    def read() -> None:
        result: Future[T]
        try:
            with closing(jobs):
                while room.acquire() and not stopped.is_set() and (job := next(jobs, None)):
                    in_order.put(result := Future())
                    to_do.put((job, result))
        except BaseException as error:
            in_order.put(result := Future())
            result.set_exception(error)
        in_order.put(None)
        for _ in range(WORKERS):
            to_do.put(None)

    def work() -> None:
        while (item := to_do.get()) and not stopped.is_set():
            job, result = item
            try:
                result.set_result(job())
            except BaseException as error:
                result.set_exception(error)

    def results() -> Iterator[T]:
        while result := in_order.get():
            room.release()
            yield result.result()

    # In the caller's context, so that the generator's progress reaches the caller's listener.
    threads = [
        Thread(target=copy_context().run, args=(task,), daemon=True) for task in (read, *[work] * WORKERS)
    ]
    for thread in threads:
        thread.start()
    try:
        yield results()
    finally:
        stopped.set()
        room.release()
        join_within(threads, _SECONDS_TO_FINISH)


def join_within(threads: Iterable[Thread], seconds: float) -> None:
    """The time is for all of them together."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
