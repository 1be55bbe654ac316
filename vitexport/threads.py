"""Waiting for threads that may never end."""

import time
from collections.abc import Iterable
from threading import Thread


def join_within(threads: Iterable[Thread], seconds: float) -> None:
    """The time is for all of them together."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
