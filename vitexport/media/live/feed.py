"""A live source, read without pause on a thread of its own, and connected again when it breaks."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from threading import Condition, Event, Thread
from typing import Generic, TypeVar

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.errors import InputError, VitexportError, warn
from vitexport.media import jetson
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import (
    SILENT,
    Camera,
    CsiCamera,
    FFmpegCamera,
    GStreamerCamera,
    Unauthorized,
)
from vitexport.media.live.gstreamer import read_pipeline
from vitexport.media.live.network import read_stream

T = TypeVar("T")

_LONGEST_SILENCE = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 1.0
"""Between two tries at connecting."""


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

    @property
    def is_empty(self) -> bool:
        return not self._items

    @property
    def exhausted(self) -> bool:
        with self._changed:
            return self._closed and not self._items

    def take(self, timeout: float | None = None) -> tuple[list[T], int] | None:
        """All items, and how many they replaced. None if there is none in time, or will be no more."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._closed, timeout)
            items, dropped, self._dropped = list(self._items), self._dropped, 0
            self._items.clear()
        return (items, dropped) if items else None


class Feed(Generic[T]):
    """`group` turns one connection's frames into what the model takes, so no clip spans a break."""

    def __init__(
        self,
        camera: Camera,
        group: Callable[[Iterator[Frame]], Iterator[T]],
        timeout: float,
        duration: float,
        recipe: Preprocessing,
        *,
        batch: int = 1,
        in_hardware: bool = False,
    ) -> None:
        self._camera, self._group, self._timeout, self._duration = camera, group, timeout, duration
        self.name, self.batch = camera.name, batch
        self._connect = self._reader(recipe, in_hardware)
        self._latest: LatestQueue[T] = LatestQueue(batch)
        self._stopped = Event()
        self._first_frame: float | None = None
        self._last_frame = time.monotonic()
        self._time = 0.0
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

    def take(self) -> tuple[list[T], int]:
        """The newest items, up to a batch, and how many were dropped before them."""
        return self._latest.take(0) or ([], 0)

    @property
    def has_ended(self) -> bool:
        return self._latest.exhausted

    def failure(self) -> VitexportError | None:
        """Why it gives nothing at present. Its reader cannot say, since a driver's read may never return."""
        if not self._latest.is_empty:
            return None
        if self.has_ended:
            if self._error is None or isinstance(self._error, VitexportError):
                return self._error
            raise self._error
        if self._refusal is None and time.monotonic() - self._last_frame > self._timeout:
            return InputError(
                f"{self.name} gave no frame for {self._timeout:g} s: {self._fault}.",
                "Check the camera and the network, or wait longer with `timeout`.",
            )
        return self._refusal

    def _read(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._stopped.is_set():
                before = self._last_frame
                if self._read_to_the_end() and not self._restarts:
                    break
                pause = _FIRST_PAUSE if self._last_frame != before else min(2 * pause, _LONGEST_PAUSE)
                self._stopped.wait(pause)
        except BaseException as error:
            self._error = error
        self._latest.close()
        self._changed.set()

    def _read_to_the_end(self) -> bool:
        """Whether it ended, as a pipeline may, or only broke."""
        before, name = self._last_frame, self.name
        try:
            with closing(self._connect(min(self._timeout / 2, _LONGEST_SILENCE))) as frames:
                for item in self._group(self._on_one_clock(frames)):
                    self._latest.put(item)
                    self._changed.set()
        except ConnectionError as error:
            self._fault = str(error)
            if self._first_frame is None and self._fault != SILENT:
                refusal = InputError(
                    f"{name} cannot be opened: {error}.",
                    "Check how it is written, and that the camera is on.",
                )
                if isinstance(error, Unauthorized) or not self._keeps_trying:
                    raise refusal from None
                self._refusal = refusal
            if self._last_frame != before and not self._stopped.is_set():
                warn(f"Lost {name} at {self._time:.1f} s: {error}. Connecting again.")
            return False
        if self._first_frame is None and not self._stopped.is_set():
            raise InputError(f"{name} ended without a frame.", "Check it with gst-launch-1.0.")
        return True

    def _reader(
        self, recipe: Preprocessing, in_hardware: bool
    ) -> Callable[[float], Generator[Frame, None, None]]:
        """It makes one connection, given the longest silence to bear."""
        camera = self._camera
        if isinstance(camera, CsiCamera) and in_hardware:
            return partial(jetson.read_scaled, camera, recipe)
        if isinstance(camera, GStreamerCamera):
            return partial(read_pipeline, camera)
        assert isinstance(camera, FFmpegCamera)
        if in_hardware and camera.address.startswith("rtsp"):
            return jetson.RtspReader(camera, recipe, self._heard_from).connect
        return partial(read_stream, camera, bit_depth=recipe.bit_depth)

    def _heard_from(self) -> None:
        self._last_frame, self._fault = time.monotonic(), SILENT
        self._refusal = None

    def _on_one_clock(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Each connection counts from zero, so the time that has passed before it is added."""
        offset = None
        for frame in frames:
            self._heard_from()
            self._first_frame = self._first_frame or self._last_frame
            if offset is None:
                offset = max(self._last_frame - self._first_frame, self._time)
            frame.time = self._time = frame.time + offset
            if self._stopped.is_set() or frame.time >= self._duration:
                return
            yield frame
