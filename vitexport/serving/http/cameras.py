"""The server's cameras. A client knows one by its number, and sees only the name that has no password."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from threading import Event, Lock
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from vitexport.bundle import Preprocessing
from vitexport.errors import warn
from vitexport.media.live.cameras import Camera
from vitexport.media.live.feed import Viewer
from vitexport.predict.live import CameraStats, from_cameras
from vitexport.predict.mqtt import Publisher
from vitexport.predict.run import Run
from vitexport.serving.http.bodies import as_jpeg, as_json
from vitexport.serving.http.service import Service
from vitexport.tasks.prediction import Prediction

_MOST_LISTENERS = 64
_BACKLOG = 256
_SENT_AT_ONCE = 8
"""Listeners share the lines that wait, but each has its own copy of those that are being sent."""
_HEARTBEAT_SECONDS = 15.0
"""Proxies close a connection that is silent."""
_SHORT_SIDE = 360
_SHRINKING = Preprocessing(
    size=(_SHORT_SIDE, _SHORT_SIDE), short_side=_SHORT_SIDE, interpolation="bilinear", mean=(0,), std=(1,)
)


class _Listener:
    def __init__(self, topic: int | None, first: Sequence[str]) -> None:
        self.topic, self.lines, self.has_news = topic, deque(first, _BACKLOG), asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.has_news.set)


class Broadcast:
    """Server-sent events from one thread to any client. A slow client loses its oldest and delays nobody."""

    def __init__(self) -> None:
        self.listeners: set[_Listener] = set()
        self._is_closed = False

    def send(self, topic: int, line: str) -> None:
        for listener in self.listeners.copy():
            if listener.topic in (None, topic):
                listener.lines.append(line)
                listener.wake()

    async def listen(self, topic: int | None, first: Sequence[str]) -> AsyncIterator[str]:
        """To one topic, or with None to all."""
        self.listeners.add(listener := _Listener(topic, first))
        try:
            while not self._is_closed:
                listener.has_news.clear()
                lines = [listener.lines.popleft() for _ in range(min(len(listener.lines), _SENT_AT_ONCE))]
                yield "".join(f"data: {line}\n\n" for line in lines) or ":\n\n"
                with anyio.move_on_after(0 if listener.lines else _HEARTBEAT_SECONDS):
                    await listener.has_news.wait()
        finally:
            self.listeners.remove(listener)

    def close(self) -> None:
        self._is_closed = True
        for listener in self.listeners.copy():
            listener.wake()


class _Preview(Viewer):
    """A camera's newest frame with its latest result drawn on. It costs nothing until somebody looks."""

    def __init__(self) -> None:
        super().__init__()
        self._jpeg: bytes | None = None
        self._lock = Lock()

    def jpeg(self) -> bytes | None:
        """Each frame is drawn at most once, however many are looking."""
        with self._lock:
            for frame in self.latest.take()[0]:
                height, width = frame.size
                scale = min(_SHORT_SIDE / min(height, width), 3 * _SHORT_SIDE / max(height, width))
                size = max(round(scale * width), 1), max(round(scale * height), 1)
                self._jpeg = as_jpeg(self.drawing(frame.shrunk_for(_SHRINKING).resize(size)))
            return self._jpeg


class Cameras:
    def __init__(
        self, cameras: Sequence[Camera], run: Run, service: Service, publisher: Publisher | None
    ) -> None:
        self._run, self._publisher = run, publisher
        self._cameras, self._service, self.broadcast = cameras, service, Broadcast()
        self.stats = [CameraStats(each.name) for each in cameras]
        self._previews = [_Preview() for _ in cameras]
        for index, stats in enumerate(self.stats):
            service.metrics.camera_up.labels(index, stats.source).set_function(stats.is_up)
            # A counter that first appears at 1 would hide its first event from Prometheus's increase().
            for region in run.analytics.regions_of(index):
                for direction, kind in region.events.items():
                    service.metrics.events.labels(index, stats.source, region.name, kind, direction)
        if publisher:
            service.metrics.watch(publisher)

    @property
    def up(self) -> int:
        return sum(each.is_up() for each in self.stats)

    def run(self, stop: Event, timeout: float) -> None:
        """Until `stop` is set, however long a camera is away."""
        predictions = from_cameras(self._cameras, self._run, stop, timeout, self._previews, for_ever=True)
        with self._publisher or nullcontext(), closing(predictions):
            for prediction in predictions:
                self._publish(prediction)

    def status(self) -> Iterator[dict[str, Any]]:
        for index, stats in enumerate(self.stats):
            latest, (rate, latency) = stats.last, stats.recent()
            yield {
                "camera": index,
                "source": stats.source,
                "results": stats.results,
                "dropped": stats.dropped,
                "results_per_second": round(rate, 4),
                "latency_ms": latency and round(latency, 2),
                "captions": self._service.task.captions(latest) if latest and not latest.error else [],
                "size": latest.size if latest and self._service.task.finds_objects else None,
                "counts": latest and latest.counts,
                "error": stats.error,
            }

    async def events(self, request: Request) -> Response:
        asked = request.query_params.get("camera")
        topic = None if asked is None and self.stats else self._index(asked)
        if len(self.broadcast.listeners) >= _MOST_LISTENERS:
            raise HTTPException(503, "Too many clients are listening. Close one.", {"Retry-After": "5"})
        latest = [each.last for at, each in enumerate(self.stats) if topic in (None, at)]
        down = [each for each in latest if each and each.error]
        lines = self.broadcast.listen(topic, list(map(self._line, down)))
        return StreamingResponse(lines, 200, {"X-Accel-Buffering": "no"}, "text/event-stream")

    async def frame(self, request: Request) -> Response:
        index = self._index(request.path_params["camera"])
        error = self.stats[index].error
        content = None if error else await self._service.aside(self._previews[index].jpeg)
        if content is None:
            raise HTTPException(503, error or "That camera has given no frame yet.", {"Retry-After": "1"})
        return Response(content, media_type="image/jpeg")

    def _index(self, asked: str | None) -> int:
        if not self.stats:
            raise HTTPException(404, "This server has no cameras. Name them when you start it.")
        if asked not in [str(index) for index in range(len(self.stats))]:
            raise HTTPException(404, f"The cameras are numbered from 0 to {len(self.stats) - 1}.")
        return int(str(asked))

    def _publish(self, prediction: Prediction) -> None:
        index, metrics = prediction.camera or 0, self._service.metrics
        self.stats[index].add(prediction)
        if prediction.error:
            warn(prediction.error)
        else:
            metrics.dropped.labels(index, prediction.source).inc(prediction.dropped or 0)
            metrics.latency.labels(index, prediction.source).observe((prediction.latency_ms or 0) / 1000)
            metrics.work.labels(index, prediction.source).inc(
                1 if prediction.work is None else prediction.work
            )
        for event in prediction.events or ():
            metrics.events.labels(index, prediction.source, event.name, event.kind, event.direction).inc()
        for name, counts in (prediction.counts or {}).items():
            if "inside" in counts:
                metrics.inside.labels(index, prediction.source, name).set(counts["inside"])
        if self._publisher:
            self._publisher.publish(prediction)
        if self.broadcast.listeners:
            self.broadcast.send(index, self._line(prediction))

    def _line(self, prediction: Prediction) -> str:
        return as_json(self._service.model.line(prediction))
