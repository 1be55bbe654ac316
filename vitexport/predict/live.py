"""The newest frames of cameras, in turn. One that is fast, slow or dead takes nothing from the others."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from threading import Event

import numpy as np

from vitexport.errors import GateError, InputError
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import Camera
from vitexport.media.live.feed import Feed, Viewer
from vitexport.predict.ahead import WORKERS, join_within
from vitexport.predict.run import Job, Run, Stream
from vitexport.predict.scheduler import Sample, Turn
from vitexport.tasks.prediction import Prediction

_PAUSE = 0.1
"""Between two looks at whether to stop."""
_SECONDS_TO_FINISH, _SECONDS_FOR_A_FRAME = 3, 0.3
_KEPT = 10_000
_RECENT_SECONDS = 5.0


def from_cameras(
    cameras: Sequence[Camera],
    run: Run,
    stop: Event,
    timeout: float,
    viewers: Sequence[Viewer] = (),
    *,
    for_ever: bool = False,
) -> Generator[Prediction, None, None]:
    """`for_ever` is a server's way: neither a camera's end nor a frame that overflows the model stops it."""
    scenes = [run.scene(index) for index in range(len(cameras))]

    def jobs(index: int, frames: Iterator[VideoFrame]) -> Iterator[Job]:
        into = Prediction(cameras[index].name, [], camera=index)
        seen = map(viewers[index].watch, frames) if viewers else frames
        stream = Stream(run, into, (scene := scenes[index]) and scene.after_a_break(), is_live=True)
        return (partial(run.guarded, into, job) for job in stream.sliding(seen))

    with closing(follow(feeds_of(cameras, run, timeout, jobs), run, stop, for_ever=for_ever)) as turns:
        for sample in run.scheduler.run(turns):
            try:
                prediction = run.decode(sample)
            except GateError as error:
                if not for_ever:
                    raise
                prediction = run.failed(sample.prediction, error).prediction
            if viewers and prediction.camera is not None and not prediction.error:
                viewers[prediction.camera].show(partial(run.task.draw, prediction))
            yield prediction


def feeds_of(
    cameras: Sequence[Camera],
    run: Run,
    timeout: float,
    jobs: Callable[[int, Iterator[VideoFrame]], Iterator[Job]],
) -> list[Feed[Job]]:
    # On a CPU a batch is hardly quicker, so several of one camera's frames would only delay the newest.
    share = max(run.scheduler.batch // len(cameras), 1) if run.scheduler.spec.on_gpu else 1
    return [
        Feed(camera, partial(jobs, index), timeout, run.duration, run.reader, share)
        for index, camera in enumerate(cameras)
    ]


def follow(
    feeds: Sequence[Feed[Job]], run: Run, stop: Event, *, for_ever: bool = False
) -> Generator[Turn, None, None]:
    """A turn whenever a frame waits, until each feed has ended or is down. An outage is told only once."""
    changed, line, reported = Event(), list(feeds), set[Feed[Job]]()
    pool, keeps_trying = ThreadPoolExecutor(WORKERS), for_ever or len(feeds) > 1

    def take() -> list[Sample]:
        """A feed that is served goes to the back of the line."""
        jobs: list[Job] = []
        for feed in [each for each in line if each.latest]:
            if len(jobs) + feed.batch > run.scheduler.batch:
                break
            newest, dropped = feed.latest.take()
            jobs += [partial(job, dropped=0 if at else dropped) for at, job in enumerate(newest)]
            line.append(line.pop(line.index(feed)))
            reported.discard(feed)
        others = pool.map(lambda job: job(), jobs[1:])
        return [jobs[0](), *others]  # The model is idle meanwhile, so this thread does its share.

    threads = [feed.start(changed, keeps_trying=keeps_trying, restarts=for_ever) for feed in feeds]
    try:
        while not stop.is_set():
            changed.clear()
            if has_frames := any(feed.latest for feed in feeds):
                yield take
            # Asked first: a feed that ends between the two questions must still have its error seen.
            ended, failures = [feed.has_ended for feed in feeds], [feed.failure() for feed in feeds]
            for index, (feed, error) in enumerate(zip(feeds, failures, strict=True)):
                if error and not (for_ever or isinstance(error, InputError)):
                    raise error
                if error and feed not in reported:
                    reported.add(feed)
                    yield [run.failed(Prediction(feed.name, [], camera=index), error)].copy
            if not for_ever and all(map(any, zip(ended, failures, strict=True))):
                return
            if not has_frames:
                changed.wait(_PAUSE)
    finally:
        for feed in feeds:
            feed.stop()
        pool.shutdown()
        with_children = (thread for feed, thread in zip(feeds, threads, strict=True) if feed.has_child)
        join_within(with_children, _SECONDS_TO_FINISH)
        # FFmpeg's read of a stalled camera cannot be interrupted, and ends by itself.
        join_within(threads, _SECONDS_FOR_A_FRAME)


@dataclass
class CameraStats:
    """A camera's frame rate, drops and latency, in memory that does not grow with the run."""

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
