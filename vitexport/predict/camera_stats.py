"""A camera's frame rate, drops and latency, in memory that does not grow with the run."""

import time
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from vitexport.tasks.prediction import Prediction

_KEPT = 10_000
_RECENT_SECONDS = 5.0


@dataclass
class CameraStats:
    source: str
    results: int = 0
    dropped: int = 0
    last: Prediction | None = None
    _first: float = 0.0
    _latest: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_KEPT))
    """When each result came, and its latency."""

    def add(self, prediction: Prediction) -> None:
        self.last = prediction
        if not prediction.error:
            now = time.monotonic()
            self._first = self._first or now
            self._latest.append((now, prediction.latency_ms or 0.0))
            self.results += 1
            self.dropped += prediction.dropped or 0

    @property
    def error(self) -> str | None:
        """While it is down."""
        return self.last.error if self.last else None

    def is_up(self) -> bool:
        return self.last is not None and not self.last.error

    @property
    def rate(self) -> float:
        """Results a second, from the first to the last."""
        seconds = self._latest[-1][0] - self._first if self.results else 0
        return (self.results - 1) / seconds if seconds else 0.0

    def latency_ms(self, percent: float) -> float:
        """A percentile of the latest results, of which there must be one."""
        return float(np.percentile([latency for _, latency in list(self._latest)], percent))

    def recent(self) -> tuple[float, float | None]:
        """The rate and the median latency of the last few seconds."""
        now, latest = time.monotonic(), list(self._latest)
        start = max(now - _RECENT_SECONDS, self._first)
        latencies = [latency for _, latency in latest[bisect_left(latest, (start, np.inf)) :]]
        return (len(latencies) / (now - start), float(np.median(latencies))) if latencies else (0.0, None)
