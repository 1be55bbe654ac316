"""A live source, read without pause on a thread of its own, and connected again when it breaks."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from threading import Condition, Event, Thread
from typing import Generic, TypeVar

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.errors import InputError, warn
from vitexport.media import jetson
from vitexport.media.frames import Frame
from vitexport.media.live.cameras import SILENT, Camera, CsiCamera, FFmpegCamera, GStreamerCamera
from vitexport.media.live.gstreamer import read_pipeline
from vitexport.media.live.network import read_stream

T = TypeVar("T")

_LONGEST_SILENCE = 5.0
_PAUSE = 0.25
"""Between two tries at connecting, and between two looks at whether to stop."""
_SECONDS_TO_FINISH = 3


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
        self._connect = self._reader(recipe, in_hardware)
        self._latest: LatestQueue[T] = LatestQueue(batch)
        self._stopped = Event()
        self._first_frame: float | None = None
        self._last_frame = time.monotonic()
        self._time = 0.0
        self._fault = SILENT
        self._error: BaseException | None = None

    def follow(self, stop: Event) -> Generator[tuple[list[T], int], None, None]:
        """The newest items, up to a batch, whenever they are asked for, and how many were dropped before."""
        thread = Thread(target=self._read, daemon=True)
        thread.start()
        try:
            while not (stop.is_set() or self._latest.exhausted):
                if taken := self._latest.take(_PAUSE):
                    yield taken
                # Watched from here, since a driver's read may never return.
                elif time.monotonic() - self._last_frame > self._timeout:
                    raise InputError(
                        f"{self._camera.name} gave no frame for {self._timeout:g} s: {self._fault}.",
                        "Check the camera and the network, or wait longer with `timeout`.",
                    )
            if self._error:
                raise self._error
        finally:
            self._stopped.set()
            thread.join(_SECONDS_TO_FINISH)

    def _read(self) -> None:
        try:
            while not self._stopped.is_set() and not self._read_to_the_end():
                self._stopped.wait(_PAUSE)
        except BaseException as error:
            self._error = error
        self._latest.close()

    def _read_to_the_end(self) -> bool:
        """Whether it ended, as a pipeline may, or only broke."""
        before, name = self._last_frame, self._camera.name
        try:
            with closing(self._connect(min(self._timeout / 2, _LONGEST_SILENCE))) as frames:
                for item in self._group(self._on_one_clock(frames)):
                    self._latest.put(item)
        except ConnectionError as error:
            self._fault = str(error)
            if self._first_frame is None and self._fault != SILENT:
                raise InputError(
                    f"{name} cannot be opened: {error}.",
                    "Check how it is written, and that the camera is on.",
                ) from None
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
