"""Frames that the caller captures: pushed one at a time, or drawn from an iterator."""

import math
from collections.abc import Generator, Iterable, Sequence
from numbers import Real
from os import PathLike, fspath
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, TypeAlias

from vitexport.backends.runner import Closable
from vitexport.errors import InputError, opt
from vitexport.media.images import ImageLike
from vitexport.predict.mqtt import Publisher
from vitexport.predict.run import Run, Stream
from vitexport.tasks.prediction import Prediction

if TYPE_CHECKING:
    import av

FrameLike: TypeAlias = "ImageLike | av.VideoFrame"


class Session(Closable):
    """One video's or camera's frames, in order. Each needs its own, and they may share a predictor."""

    def __init__(self, run: Run, publisher: Publisher | None = None) -> None:
        self._run, self._stream = run, Stream(run, Prediction(None, []), is_live=True)
        self._publisher = publisher

    def push(self, frame: FrameLike, time: float | None = None, bgr: bool = False) -> Prediction | None:
        """The prediction, or None while the next clip is filling or if `every` passes the frame over.

        `time` is in seconds. By default it is a PyAV frame's own, or else the time since the first push.
        `bgr` declares an array to be in OpenCV's order. The frame is not kept, so its buffer may be reused.
        """
        if time is not None and not (isinstance(time, Real) and math.isfinite(time)):
            raise InputError(f"A frame's time cannot be {time!r}.", "Pass seconds, or leave it out.")
        if not (job := self._stream.push(self._stream.borrow(frame, time, bgr))):
            return None
        prediction = self._run.now([job()])
        if self._publisher:
            self._publisher.publish(prediction)
        return prediction

    def close(self) -> None:
        """It delivers the events that still wait for a broker. Closing the predictor does so too."""
        if self._publisher:
            self._publisher.close()


def from_frames(frames: Iterable[FrameLike], run: Run, stop: Event) -> Generator[Prediction, None, None]:
    """Each is asked for on the caller's thread, and only once the last is done, so a camera's is fresh."""
    stream = Stream(run, into := Prediction(None, []), is_live=True)
    for given in frames:
        try:
            if (frame := stream.borrow(given, None, run.reader.bgr)).time >= run.duration:
                return
            if job := stream.push(frame):
                yield run.now([job()])
        except InputError as error:
            source = fspath(given) if isinstance(given, str | PathLike) else None
            yield run.failed(Prediction(source, []), error).prediction
        if stop.is_set():
            return
    if job := stream.last():
        yield run.now([run.guarded(into, job)])


def frames_among(given: Sequence[Any], run: Run, annotate: Path | None) -> Iterable[FrameLike]:
    frames = given[0]
    if len(given) > 1:
        raise InputError(
            "stream() takes paths, cameras, or one iterator of frames.",
            "Give each iterator a stream of its own.",
        )
    is_one = isinstance(frames, bytes | bytearray | memoryview) or hasattr(frames, "read")
    if is_one or getattr(frames, "ndim", 4) != 4 or not isinstance(frames, Iterable):
        raise InputError(
            f"This {type(frames).__name__} is not a path, a camera or an iterator of frames.",
            "For one image or one file's bytes, call predict().",
        )
    if run.views or annotate:
        raise InputError(f"{opt.views} and {opt.annotate} are for files and cameras.", "Leave them out.")
    return frames
