"""Frames that the caller captures, one at a time."""

import math
from collections.abc import Generator, Iterable
from numbers import Real
from threading import Event
from typing import TYPE_CHECKING, TypeAlias

from vitexport.errors import InputError
from vitexport.media.clips import Window
from vitexport.media.frames import Frame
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
        self._window: Window[Frame] = Window(run.reader.preprocessing.frames or 1, run.hop)
        self._pushed = 0
        self._start: float | None = None

    def push(self, frame: FrameLike, time: float | None = None, bgr: bool = False) -> Prediction | None:
        """The prediction, or None while the next clip is filling or if `every` passes the frame over.

        `time` is in seconds. By default it is a PyAV frame's own, or else the time since the first push.
        `bgr` declares an array to be in OpenCV's order. The frame is not kept, so its buffer may be reused.
        """
        if time is not None and not (isinstance(time, Real) and math.isfinite(time)):
            raise InputError(f"A frame's time cannot be {time!r}.", "Pass seconds, or leave it out.")
        return self._push(self._open(frame, time, bgr))

    @classmethod
    def through(cls, frames: Iterable[FrameLike], run: Run, stop: Event) -> Generator[Prediction, None, None]:
        """Each is asked for on the caller's thread, and only once the last is done, so that it is fresh."""
        session = cls(run)
        for given in frames:
            frame = None
            try:
                if (frame := session._open(given, None, run.reader.bgr)).time >= run.duration:
                    return
                prediction = session._push(frame)
            except InputError as error:
                prediction = run.failed(Prediction(frame.source if frame else None, []), error).prediction
            if prediction:
                yield prediction
            if stop.is_set():
                return
        if last := session._predict(session._window.last()):
            yield last

    def _open(self, given: FrameLike, time: float | None, bgr: bool) -> Frame:
        frame = self._run.reader.frame(given, bgr)
        self._start = self._start or frame.arrival
        if time is not None or math.isnan(frame.time):
            frame.time = frame.arrival - self._start if time is None else float(time)
        return frame

    def _push(self, frame: Frame) -> Prediction | None:
        is_used = self._pushed % self._run.stride == 0
        clip = self._window.push(self._stream.preprocess(frame)) if is_used else None
        self._pushed += 1
        return self._predict(clip, frame.source)

    def _predict(self, clip: list[Frame] | None, source: str | None = None) -> Prediction | None:
        if clip is None:
            return None
        return self._run.now([self._stream.window(clip, self._stream.choose(clip[0]), source=source)])
