"""FFmpeg's complaints. Some, such as a Matroska file's early end, it only logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

Log = tuple[int, str, str]
"""Its level, the name of what wrote it, and its text."""

_lock = Lock()
_listeners: list[tuple[int | None, bool]] = []
"""For each, PyAV's settings from before the first."""

logging.getLogger("libav").addHandler(
    logging.NullHandler()
)  # Or other threads' errors are printed meanwhile.


@contextmanager
def listening() -> Iterator[list[Log]]:
    """To this thread. PyAV's log is the whole program's, and slows its decoders, so it is on only so long."""
    from av import logging as log

    with _lock:
        _listeners.append(_listeners[0] if _listeners else (log.get_level(), log.get_skip_repeated()))
        log.set_level(max(log.get_level() or 0, log.INFO))
        log.set_skip_repeated(False)  # The next file may have the same fault.
    try:
        with log.Capture() as heard:
            yield heard
    finally:
        with _lock:
            level, skips = _listeners.pop()
            if not _listeners:
                log.set_level(level)
                log.set_skip_repeated(skips)
