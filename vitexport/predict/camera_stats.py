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
    _failed: float = 0.0
    _latest: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_KEPT))
    """When each result came, and its latency."""

    def add(self, prediction: Prediction) -> None:
        self.last, now = prediction, time.monotonic()
        if prediction.error:
            self._failed = now
        else:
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
        """The rate and the median latency of the last few seconds, or of the last two results.

        A rate needs two results since the last outage, and falls while the next one is overdue.
        """
        latest = list(self._latest)
        if not (latest := latest[bisect_left(latest, (self._failed, np.inf)) :]):
            return 0.0, None
        start = bisect_left(latest, (latest[-1][0] - _RECENT_SECONDS, np.inf))
        times, latencies = zip(*latest[max(start - 1, 0) :], strict=True)
        gaps, seconds = len(times) - 1, times[-1] - times[0]
        rate = gaps / max(seconds, time.monotonic() - times[0] - seconds / gaps) if seconds else 0.0
        return rate, float(np.median(latencies))
