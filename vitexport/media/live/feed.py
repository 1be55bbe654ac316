"""A live source, read without pause on a thread of its own, and connected again when it breaks."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path
from threading import Condition, Event, Thread
from typing import Generic, TypeVar

from PIL import Image

from vitexport.errors import InputError, Option, VitexportError, warn
from vitexport.media import jetson
from vitexport.media.frames import VideoFrame
from vitexport.media.live.cameras import (
    SILENT,
    Busy,
    Camera,
    FFmpegCamera,
    FileCamera,
    GStreamerCamera,
    Unauthorized,
)
from vitexport.media.live.connections import play, read_pipeline, read_stream
from vitexport.media.preprocess import require_rgb
from vitexport.media.sources import Reader

T = TypeVar("T")
Drawing = Callable[[Image.Image], Image.Image]
"""It puts one prediction on a frame."""

_LONGEST_SILENCE = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 1.0
"""Between two tries at connecting."""
_PAUSES_AFTER_REJECTIONS = (10, 60, 300, 900, 3600)
"""Cameras lock an account after about five wrong passwords, often for half an hour."""
_GRACE = 0.2
"""After `duration`, for a camera that is giving frames to end its own last clip."""
_NOTABLE_SILENCE = 2.0


class LatestQueue(Generic[T]):
    """A short queue between two threads. A new item replaces the oldest, so a slow reader never lags."""

    def __init__(self, length: int = 1) -> None:
        self._changed = Condition()
        self._items: deque[T] = deque(maxlen=length)
        self._dropped = 0
        self._closed = False

    def put(self, item: T) -> None:
        with self._changed:
            self._dropped += len(self._items) == self._items.maxlen
            self._items.append(item)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def exhausted(self) -> bool:
        with self._changed:
            return self._closed and not self._items

    def take(self, timeout: float | None = 0) -> tuple[list[T], int]:
        """All items, and how many they replaced. There are none if none comes in time, or ever will."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed, timeout)
            items, dropped, self._dropped = list(self._items), self._dropped, 0
            self._items.clear()
        return items, dropped


class Viewer:
    """It sees all of one camera's frames, and how to draw the latest result on them."""

    def __init__(self) -> None:
        self.latest: LatestQueue[VideoFrame] = LatestQueue()
        self.drawing: Drawing = lambda image: image

    def watch(self, frame: VideoFrame) -> VideoFrame:
        self.latest.put(copy(frame))
        return frame

    def show(self, drawing: Drawing) -> None:
        self.drawing = drawing


class Feed(Generic[T]):
    """`group` turns one connection's frames into what the model takes, so no clip spans a break."""

    def __init__(
        self,
        camera: Camera,
        group: Callable[[Iterator[VideoFrame]], Iterator[T]],
        timeout: float,
        duration: float,
        reader: Reader,
        batch: int = 1,
    ) -> None:
        require_rgb(camera.name, reader.preprocessing)
        self._camera, self._group, self._timeout, self._duration = camera, group, timeout, duration
        self.name, self.batch = camera.name, batch
        self._stopped = Event()
        self.has_child = reader.fast.in_hardware or isinstance(camera, GStreamerCamera)
        """Whether it may have a process to stop."""
        self._connect = self._connection(reader)
        self.latest: LatestQueue[T] = LatestQueue(batch)
        self._first_frame: float | None = None
        self._last_frame = time.monotonic()
        # A camera takes some seconds to open, which a short `duration` does not allow for.
        self._deadline = self._last_frame + max(duration, _LONGEST_SILENCE)
        self._time, self._rejections, self._is_rejected = 0.0, 0, False
        self._fault = SILENT
        self._refusal: InputError | None = None
        self._error: BaseException | None = None

    def start(self, changed: Event, *, keeps_trying: bool, restarts: bool) -> Thread:
        """It sets `changed` for each item, and as it ends.

        One that `keeps_trying` waits for a camera that is off at first. One that `restarts` has no end.
        """
        self._changed, self._keeps_trying, self._restarts = changed, keeps_trying, restarts
        thread = Thread(target=self._read, daemon=True)
        thread.start()
        return thread

    def stop(self) -> None:
        self._stopped.set()

    @property
    def has_ended(self) -> bool:
        """Its reader is not waited for past `duration`, since a camera may have stalled."""
        if not self._stopped.is_set() and not self.latest.exhausted and time.monotonic() > self._deadline:
            self._give_up()
        return self.latest.exhausted

    def failure(self) -> VitexportError | None:
        """Why it gives nothing at present. Its reader cannot say, since a driver's read may never return."""
        if self.latest:
            return None
        if self.latest.exhausted:
            if self._error is None or isinstance(self._error, VitexportError):
                return self._error
            raise self._error
        if self._refusal is None and time.monotonic() - self._last_frame > self._timeout:
            return self._no_frame(self._timeout, "timeout")
        return self._refusal

    def _no_frame(self, seconds: float, option: str) -> InputError:
        return InputError(
            f"{self.name} gave no frame for {seconds:g} s: {self._fault}.",
            f"Check the camera and the network, or wait longer with {Option(option)}.",
        )

    def _give_up(self) -> None:
        silence = time.monotonic() - self._last_frame
        if self._first_frame is None:
            self._error = self._refusal or self._no_frame(round(silence), "duration")
        elif silence > _NOTABLE_SILENCE:
            warn(f"{self.name} gave no frame in its last {silence:.0f} s: {self._fault}.")
        self.stop()
        self.latest.close()

    def _read(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._stopped.is_set():
                before, self._is_rejected = self._last_frame, False
                if self._read_to_the_end() and not self._restarts:
                    break
                pause = _FIRST_PAUSE if self._last_frame != before else min(2 * pause, _LONGEST_PAUSE)
                waits = _PAUSES_AFTER_REJECTIONS[: self._rejections] if self._is_rejected else [pause]
                self._stopped.wait(waits[-1])
        except BaseException as error:
            self._error = error
        self.latest.close()
        self._changed.set()

    def _read_to_the_end(self) -> bool:
        """Whether it ended, as a pipeline may, or only broke."""
        before = self._last_frame
        try:
            with closing(self._connect(min(self._timeout / 2, _LONGEST_SILENCE))) as frames:
                for item in self._group(self._timed(frames)):
                    self.latest.put(item)
                    self._changed.set()
            if self._first_frame is None:
                raise ConnectionError("it ended without a frame")
        except ConnectionError as error:
            if not self._stopped.is_set():
                self._broke(error, had_frames=self._last_frame != before)
            return False
        return True

    def _broke(self, error: ConnectionError, *, had_frames: bool) -> None:
        is_new, self._fault = str(error) != self._fault, str(error)
        self._is_rejected = isinstance(error, Unauthorized)
        self._rejections += self._is_rejected
        if had_frames:
            warn(f"Lost {self.name} at {self._time:.1f} s: {error}. Connecting again.")
        if self._first_frame is not None or self._fault == SILENT:
            return
        if isinstance(error, Busy) and not self._restarts:  # It has until `timeout`.
            if is_new:
                warn(f"{self.name} cannot be opened: {error}. Trying again.")
            return
        self._refusal = InputError(
            f"{self.name} cannot be opened: {error}.",
            "Close any other program that has it, or run: sudo systemctl restart nvargus-daemon"
            if isinstance(error, Busy)
            else "Check how it is written, and that the camera is on.",
        )
        if not self._keeps_trying:
            raise self._refusal from None

    def _connection(self, reader: Reader) -> Callable[[float], Generator[VideoFrame, None, None]]:
        """It makes one connection, given the longest silence to bear."""
        camera, depth = self._camera, reader.preprocessing.bit_depth
        if isinstance(camera, FileCamera):
            return lambda _: play(reader.frames(Path(camera.name)), self._stopped)
        if isinstance(camera, GStreamerCamera):
            return partial(read_pipeline, camera, stopped=self._stopped)
        assert isinstance(camera, FFmpegCamera)
        if reader.fast.in_hardware and camera.address.startswith("rtsp"):
            return partial(jetson.RtspReader(camera, depth, self._heard_from).connect, stopped=self._stopped)
        return partial(read_stream, camera, bit_depth=depth)

    def _heard_from(self) -> None:
        self._last_frame, self._fault = time.monotonic(), SILENT
        self._refusal = None

    def _timed(self, frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
        """By their arrival. A stream's own stamps may be false: FFmpeg counts Motion JPEG at 25 fps."""
        for frame in frames:
            self._heard_from()
            if self._first_frame is None:
                self._first_frame = self._last_frame
                self._deadline = self._first_frame + self._duration + _GRACE
            frame.time = self._time = self._last_frame - self._first_frame
            self._rejections = 0
            if self._stopped.is_set() or frame.time >= self._duration:
                return
            yield frame
