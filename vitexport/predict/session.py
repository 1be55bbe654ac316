"""Frames that the caller captures, one at a time."""

import math
from collections.abc import Generator, Iterable
from functools import partial
from numbers import Real
from threading import Event
from time import perf_counter
from typing import TYPE_CHECKING, TypeAlias

from vitexport.errors import InputError
from vitexport.media.clips import Window
from vitexport.media.encoded import in_memory, source_of
from vitexport.media.frames import Frame
from vitexport.media.images import ImageLike, read_for
from vitexport.predict.batching import Batcher
from vitexport.predict.jobs import Sampler, SharedFrame, failed
from vitexport.tasks.prediction import Prediction

if TYPE_CHECKING:
    from av import VideoFrame

FrameLike: TypeAlias = "ImageLike | VideoFrame"


class Session:
    """One video's or camera's frames, in order. Each needs its own, and they may share a predictor."""

    def __init__(self, sampler: Sampler, batcher: Batcher) -> None:
        self._sampler, self._batcher = sampler, batcher
        self._window: Window[SharedFrame] = Window(sampler.recipe.frames or 1, sampler.hop)
        self._pushed, self._time = 0, 0.0
        self._start: float | None = None

    def push(self, frame: FrameLike, time: float | None = None, bgr: bool = False) -> Prediction | None:
        """The prediction, or None while the next clip is filling or if `every` passes the frame over.

        `time` is in seconds. By default it is a PyAV frame's own, or else the time since the first push.
        `bgr` declares an array to be in OpenCV's order. The frame is not kept, so its buffer may be reused.
        """
        if time is not None and not (isinstance(time, Real) and math.isfinite(time)):
            raise InputError(f"A frame's time cannot be {time!r}.", "Pass seconds, or leave it out.")
        frame = in_memory(frame)
        shared, is_used = self._shared(frame, time, bgr), self._pushed % self._sampler.stride == 0
        if is_used:
            shared.pixels()
        self._pushed, self._time = self._pushed + 1, shared.time
        return self._predict(self._window.push(shared), source_of(frame)) if is_used else None

    def _shared(self, frame: FrameLike, time: float | None, bgr: bool) -> SharedFrame:
        from av import VideoFrame

        sampler, arrival = self._sampler, perf_counter()
        self._start = self._start or arrival
        if time is None and isinstance(frame, VideoFrame) and frame.pts is not None and frame.time_base:
            time = frame.time
        time = arrival - self._start if time is None else float(time)
        if isinstance(frame, VideoFrame):
            return sampler.shared(Frame(frame, time, bit_depth=sampler.recipe.bit_depth))
        return SharedFrame(
            partial(read_for, sampler.recipe, sampler.fast, bgr, frame), sampler.recipe, time, arrival
        )

    def _predict(self, clip: list[SharedFrame] | None, source: str | None) -> Prediction | None:
        if clip is None:
            return None
        pending = self._sampler.prepare_window(Prediction(source, []), clip, is_live=True)
        return next(self._batcher.run_batches([[pending]]))


def through_frames(
    frames: Iterable[FrameLike], sampler: Sampler, batcher: Batcher, stop: Event
) -> Generator[Prediction, None, None]:
    """Each is asked for on the caller's thread, and only once the last is done, so a camera's is fresh."""
    session = Session(sampler, batcher)
    for frame in frames:
        try:
            prediction = session.push(frame, bgr=sampler.bgr)
        except InputError as error:
            prediction = failed(source_of(frame), error).prediction
        if session._time >= sampler.duration:
            return
        if prediction:
            yield prediction
        if stop.is_set():
            return
    if last := session._predict(session._window.last(), None):
        yield last
