"""The newest frames of one camera or of several, through one model."""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from threading import Event
from typing import Protocol

from vitexport.errors import InputError
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import Camera, is_live, parse_camera
from vitexport.media.live.round_robin import Outage, Taken, follow
from vitexport.media.video.annotate import Drawing, annotating_live
from vitexport.predict.ahead import WORKERS
from vitexport.predict.batching import Batcher
from vitexport.predict.jobs import Pending, Sampler, SharedFrame
from vitexport.tasks.prediction import Prediction

MAX_CAMERAS = 32


class Viewer(Protocol):
    """It sees all of one camera's frames, and how to draw the latest result on them."""

    def watching(self, frames: Iterator[Frame]) -> Iterator[Frame]: ...
    def show(self, drawing: Drawing) -> None: ...


def parse_cameras(names: Sequence[str], timeout: float) -> list[Camera]:
    for name in names:
        if not (isinstance(name, str) and is_live(name)):
            raise InputError(
                f"{name if isinstance(name, str) else f'A {type(name).__name__}'} is not a camera.",
                "Pass only cameras, each by itself: rtsp://..., /dev/video0, csi://0 or gst:PIPELINE.",
            )
    if len(names) > MAX_CAMERAS:
        raise InputError(f"{len(names)} cameras are too many for one model.", f"Pass up to {MAX_CAMERAS}.")
    if not timeout > 0:
        raise InputError(f"`timeout={timeout}` waits for nothing.", "Pass seconds above 0, or inf.")
    return list(map(parse_camera, names))


def from_cameras(
    cameras: Sequence[Camera],
    sampler: Sampler,
    batcher: Batcher,
    stop: Event,
    timeout: float,
    viewers: Sequence[Viewer] = (),
    *,
    for_ever: bool = False,
) -> Generator[Prediction, None, None]:
    """Nothing is read ahead, which would predict on an older frame than the newest.

    Nor does a batch wait to fill: it is the frames that came while the last one ran.
    """

    def windows(index: int, frames: Iterator[Frame]) -> Iterator[list[SharedFrame]]:
        return sampler.windows(viewers[index].watching(frames) if viewers else frames)

    def prepare(taken: Taken[list[SharedFrame]]) -> Pending:
        into = Prediction(cameras[taken.feed].name, [], dropped=taken.dropped, camera=taken.feed)
        return sampler.prepare_window(into, taken.item, is_live=True)

    def batch_of(taken: list[Taken[list[SharedFrame]]] | Outage) -> list[Pending]:
        if isinstance(taken, Outage):
            name, error = cameras[taken.feed].name, str(taken.error)
            return [Pending(Prediction(name, [], error=error, camera=taken.feed, timestamp=time.time()))]
        # The model is idle meanwhile, so this thread does its share.
        others = pool.map(prepare, taken[1:])
        return [prepare(taken[0]), *others]

    each_ones = max(batcher.live_batch // len(cameras), 1)
    feeds = [sampler.feed(each, partial(windows, at), timeout, each_ones) for at, each in enumerate(cameras)]
    with (
        ThreadPoolExecutor(WORKERS) as pool,
        closing(follow(feeds, batcher.batch, stop, for_ever=for_ever)) as newest,
    ):
        for prediction in batcher.run_batches(map(batch_of, newest)):
            if viewers and prediction.camera is not None and not prediction.error:
                viewers[prediction.camera].show(partial(batcher.task.draw, prediction))
            yield prediction


def recording_cameras(
    cameras: Sequence[Camera],
    sampler: Sampler,
    batcher: Batcher,
    stop: Event,
    timeout: float,
    target: Path,
    overwrite: bool,
) -> Generator[Prediction, None, None]:
    """`target` is the file for one camera, or a folder."""
    is_file = bool(target.suffix) and not target.is_dir()
    if is_file and len(cameras) > 1:
        raise InputError(
            f"Each camera gets a video of its own, and {target} is no folder.", "Pass `annotate=DIR`."
        )
    paths = [target] if is_file else [target / f"camera{index}.mp4" for index in range(len(cameras))]
    with ExitStack() as stack:
        annotators = [stack.enter_context(annotating_live(path, overwrite)) for path in paths]
        errors = {}
        with closing(from_cameras(cameras, sampler, batcher, stop, timeout, annotators)) as predictions:
            for prediction in predictions:
                errors[prediction.camera] = prediction.error
                yield prediction
        for index, annotator in enumerate(annotators):
            if not (errors.get(index) or stop.is_set()):
                annotator.finish()
