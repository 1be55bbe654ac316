"""How much memory Python and numpy take for something."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def traced_peak():
    """What it gives tells the bytes, once the block has ended."""
    tracemalloc.start()
    try:
        yield lambda: peak
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
