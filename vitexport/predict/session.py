"""Frames that the caller captures, one at a time."""

import math
from collections.abc import Generator, Iterable
from numbers import Real
from os import PathLike, fspath
from threading import Event
from typing import TYPE_CHECKING, TypeAlias

from vitexport.errors import InputError
from vitexport.media.images import ImageLike
from vitexport.predict.run import Run, Stream
from vitexport.tasks.prediction import Prediction

if TYPE_CHECKING:
    import av

FrameLike: TypeAlias = "ImageLike | av.VideoFrame"


class Session:
    """One video's or camera's frames, in order. Each needs its own, and they may share a predictor."""

    def __init__(self, run: Run) -> None:
        self._run, self._stream = run, Stream(run, Prediction(None, []), is_live=True)

    def push(self, frame: FrameLike, time: float | None = None, bgr: bool = False) -> Prediction | None:
        """The prediction, or None while the next clip is filling or if `every` passes the frame over.

        `time` is in seconds. By default it is a PyAV frame's own, or else the time since the first push.
        `bgr` declares an array to be in OpenCV's order. The frame is not kept, so its buffer may be reused.
        """
        if time is not None and not (isinstance(time, Real) and math.isfinite(time)):
            raise InputError(f"A frame's time cannot be {time!r}.", "Pass seconds, or leave it out.")
        job = self._stream.push(self._stream.borrow(frame, time, bgr))
        return self._run.now([job()]) if job else None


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
