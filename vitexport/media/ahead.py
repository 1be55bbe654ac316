"""Decoding and resizing on other threads, a bounded way ahead of whoever uses the results."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")

_MOST_WORKERS = 4
"""Each may hold a whole decoded picture."""


@contextmanager
def working_ahead(jobs: Generator[Callable[[], T], None, None], lead: int) -> Iterator[Iterator[T]]:
    """The jobs' results in order, with at least `lead` of them under way. An error is raised in its turn.

    The generator has a thread to itself, so it may be slow too, as one that decodes a video is.
    """
    count = min(max((os.cpu_count() or 1) // 2, 1), _MOST_WORKERS)
    reader, workers = ThreadPoolExecutor(1, "vitexport-read"), ThreadPoolExecutor(count, "vitexport-prepare")
    context = copy_context()  # The generator reports its progress to the caller's listener.

    def start_next() -> Future[T] | None:
        job = next(jobs, None)
        return None if job is None else workers.submit(job)

    def results() -> Iterator[T]:
        pending = deque(reader.submit(context.run, start_next) for _ in range(lead + count))
        while (started := pending.popleft().result()) is not None:
            pending.append(reader.submit(context.run, start_next))
            yield started.result()

    with closing(jobs):
        try:
            yield results()
        finally:
            for pool in (reader, workers):
                pool.shutdown(cancel_futures=True)
