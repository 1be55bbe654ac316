"""Every signal that asks a command to end is treated as Ctrl-C is, so that it can clean up first."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
_ECHO_SECONDS = 2.0
"""A closing terminal, and `timeout`, send theirs twice. The second must not break off the cleaning up."""

_received: list[int] = []


@contextmanager
def interrupting() -> Iterator[None]:
    """The exit code is then 128 and the signal's number, whatever a library has made of the interrupt."""
    _received.clear()

    def interrupt(number: int) -> None:
        _received.append(number)
        # Through Ctrl-C's handler, which TensorRT's builder replaces while it cannot take an exception.
        if number != signal.SIGINT and callable(handler := signal.getsignal(signal.SIGINT)):
            handler(signal.SIGINT, None)
        else:
            raise KeyboardInterrupt

    try:
        with _handling(interrupt):
            yield
    except BaseException:
        if _received:
            sys.exit(128 + _received[0])
        raise


@contextmanager
def stopping() -> Iterator[threading.Event]:
    """A signal is how a camera's run ends, so it finishes its files and succeeds. A second one interrupts."""
    stop = threading.Event()

    def ask(number: int) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    # A shell starts a background job with SIGINT ignored, and a script may still stop it with kill -INT.
    with _handling(ask, always=signal.SIGINT):
        if _received:  # A library has swallowed its interrupt, and this run has no other end.
            stop.set()
        yield stop


@contextmanager
def _handling(act: Callable[[int], None], always: int | None = None) -> Iterator[None]:
    last = -_ECHO_SECONDS

    def handle(number: int, frame: object) -> None:
        nonlocal last
        if number == signal.SIGINT or time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            act(number)

    names = _ENDING if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    # One that is ignored stays so: that is what nohup asks for.
    heeded = [
        each for each in numbers if each == always or signal.getsignal(each) not in (signal.SIG_IGN, None)
    ]
    previous = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
