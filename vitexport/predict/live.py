"""The newest frames of cameras, in turn. One that is fast, slow or dead takes nothing from the others."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Event

from vitexport.errors import GateError, InputError
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import Camera
from vitexport.media.live.feed import Feed, Viewer
from vitexport.predict.ahead import WORKERS
from vitexport.predict.run import Job, Run, Stream
from vitexport.predict.scheduler import Sample, Turn
from vitexport.tasks.prediction import Prediction
from vitexport.threads import join_within

_PAUSE = 0.1
"""Between two looks at whether to stop."""
_SECONDS_TO_FINISH, _SECONDS_FOR_A_FRAME = 3, 0.3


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

    def jobs(index: int, frames: Iterator[VideoFrame]) -> Iterator[Job]:
        into = Prediction(cameras[index].name, [], camera=index)
        seen = map(viewers[index].watch, frames) if viewers else frames
        return (partial(run.guarded, into, job) for job in Stream(run, into, is_live=True).sliding(seen))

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
