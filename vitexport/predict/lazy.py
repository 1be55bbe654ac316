"""What a predictor loads only for videos and cameras, and only once it meets a size that needs it."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

from vitexport.backends.runner import Closable
from vitexport.bundle import Size

C = TypeVar("C", bound=Closable)


class Lazy(Closable, Generic[C]):
    def __init__(self, open_one: Callable[[Size], C | None] | None) -> None:
        self._open, self._opened, self._lock = open_one, dict[Size, C | None](), Lock()

    def __call__(self, size: Size) -> C | None:
        with self._lock:
            if self._open and size not in self._opened:
                self._opened[size] = self._open(size)
            return self._opened.get(size)

    def close(self) -> None:
        with self._lock:
            self._open = None
            for each in filter(None, self._opened.values()):
                each.close()
