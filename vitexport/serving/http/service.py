"""The model behind the routes. The event loop only moves bytes: decoding and inference have their threads."""

import asyncio
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import numpy as np
from PIL import PngImagePlugin
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.requests import Request

from vitexport.bundle import MAX_BATCH, Tensors
from vitexport.errors import InputError, MachineError
from vitexport.predict.ahead import WORKERS
from vitexport.predict.mqtt import Publisher
from vitexport.predict.predictor import Predictor
from vitexport.predict.run import Run
from vitexport.predict.scheduler import Requests, Sample
from vitexport.serving.http import budget
from vitexport.serving.http.bodies import JSON, Part, Reply
from vitexport.serving.http.budget import Busy, Claim, Share
from vitexport.serving.http.connections import connection_of

T = TypeVar("T")

_TIME_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_BATCHES = [1 << power for power in range(MAX_BATCH.bit_length())]
_CAMERA = ("camera", "source")
STUCK_SECONDS = 30.0
_LANES = (30_000_000, 90_000_000, 270_000_000)
"""Requests are sorted by the memory that they need, which also tells how long they take. Each lane has its
own threads, and leaves an eighth of the queue to the one before, so small images never wait for huge ones."""
_BUSY_SECONDS = 5.0
_SWITCH_SECONDS = 0.0005
_MOST_PNG_TEXT = 4 << 20


class Metrics:
    """What Prometheus is told. No label comes from a client, so their number is bounded."""

    def __init__(self, about: dict[str, str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry, buckets=_TIME_BUCKETS)
        Info("vitexport_model", "What runs.", registry=self.registry).info(about)
        self.requests = counter("vitexport_requests", "Requests that ended.", ("route", "status"))
        self.seconds = histogram("vitexport_request_seconds", "Time to a good reply.", ("route",))
        self.queue = gauge("vitexport_queue_requests", "Requests for the model, not yet answered.")
        self.claimed = gauge("vitexport_claimed_bytes", "Of the requests' memory budget.")
        self.batches = histogram("vitexport_batch_size", "Requests' samples run at once.", buckets=_BATCHES)
        self.camera_up = gauge("vitexport_camera_up", "Whether it gives results.", _CAMERA)
        self.dropped = counter("vitexport_camera_dropped", "Frames or clips skipped.", _CAMERA)
        self.work = counter(
            "vitexport_camera_work", "What its results took, in runs of the whole model.", _CAMERA
        )
        self.latency = histogram("vitexport_camera_latency_seconds", "From a frame to its result.", _CAMERA)
        self.events = counter(
            "vitexport_events", "At lines and zones.", (*_CAMERA, "name", "kind", "direction")
        )
        self.inside = gauge("vitexport_zone_inside", "Objects that are in it now.", (*_CAMERA, "name"))

    def watch(self, publisher: Publisher) -> None:
        gauge = partial(Gauge, registry=self.registry)
        gauge("vitexport_mqtt_up", "Whether the broker is connected.").set_function(publisher.is_up)
        gauge("vitexport_mqtt_waiting", "Events not yet delivered.").set_function(publisher.waiting)
        publisher.on_drop = Counter("vitexport_mqtt_dropped", "Events lost.", registry=self.registry).inc


class Service:
    def __init__(self, model: Predictor, run: Run, name: str, max_body: int, max_queue: int) -> None:
        """`max_body` is in bytes."""
        self.model, self.run, self.name, self.max_body, self.max_queue = model, run, name, max_body, max_queue
        self.fault: Exception | None = None
        """Why the model cannot run any more."""
        self.task, self.manifest = model.task, model.task.manifest
        models = [model, *([run.analytics.then.predictor] if run.analytics.then else [])]
        self.how, self.second_model = ", then ".join(each.how for each in models), asyncio.Lock()
        inputs = [each.input for each in model.pipelines]
        self.sample_bytes = max(math.prod(each.shape[1:]) * np.dtype(each.dtype).itemsize for each in inputs)
        # The first run is the slowest, and the largest batch takes all the memory that the model will.
        started = monotonic()
        for pipeline in (each for predictor in models for each in predictor.pipelines):
            pipeline.run(np.zeros(pipeline.input.batched(pipeline.input.batches[-1]), pipeline.input.dtype))
        self._first_run = monotonic() - started
        budget.map_large_blocks()
        # Pillow inflates a PNG's text as it reads the header, which is before any memory has been claimed.
        PngImagePlugin.MAX_TEXT_MEMORY = min(PngImagePlugin.MAX_TEXT_MEMORY, _MOST_PNG_TEXT)
        # The event loop waits so long after each system call, while a thread parses or writes JSON.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))

        self.bodies, self.work = Share(max(budget.BODIES, 2 * max_body)), Share(budget.WORK)
        self.admitted = self._inferring = 0
        self._refused = self._answered = -math.inf
        about = {"name": name, "precision": model.precision, "backend": model.backend}
        self.metrics = Metrics(about | {"task": self.manifest.task})
        self.metrics.queue.set_function(lambda: self.admitted)
        self.metrics.claimed.set_function(lambda: self.bodies.used + self.work.used)
        self._queue = Requests(run.scheduler, self.metrics.batches.observe)
        # One more than a folder gets, so that a slow image does not hold up the others.
        self._lanes = [ThreadPoolExecutor(WORKERS + 1), *(ThreadPoolExecutor(WORKERS) for _ in _LANES)]

    @property
    def is_busy(self) -> bool:
        """Whether it is turning requests away."""
        return self.admitted >= self.max_queue or monotonic() - self._refused < _BUSY_SECONDS

    @property
    def is_stuck(self) -> bool:
        """Whether requests have waited far longer for the model than any batch takes."""
        return bool(self._inferring) and monotonic() - self._answered > STUCK_SECONDS + 10 * self._first_run

    @contextmanager
    def ticket(self, request: Request) -> Iterator["Ticket"]:
        ticket = Ticket(self, request)
        try:
            self.require_place(0)  # It may as well be told before it sends its body.
            yield ticket
        except Busy:
            self._refused = monotonic()
            raise
        finally:
            ticket.close()

    def require_place(self, lane: int) -> None:
        places = self.max_queue
        if self.admitted >= places - lane * places // 8:
            problem = "has no place for so large a request" if lane else "is full"
            raise Busy(f"The queue of {places} {problem}.")

    async def aside(self, work: Callable[..., T], *arguments: Any, lane: int = 0) -> T:
        def run() -> T:
            try:
                return work(*arguments)
            except Exception as error:
                budget.forget_locals(error)
                raise
            finally:
                if lane:
                    budget.trim_heap()

        return await asyncio.wrap_future(self._lanes[lane].submit(run))

    async def infer(self, samples: Sequence[Sample]) -> list[Tensors]:
        with self.inferring():
            self._queue.submit(samples)
            return await asyncio.gather(*(asyncio.wrap_future(each.output) for each in samples))

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """Around a wait for a model, which may fail or hang."""
        self._answered = self._answered if self._inferring else monotonic()
        self._inferring += 1
        try:
            yield
        except MachineError as error:  # After a GPU's fault, only a new process can use it again.
            self.fault = self.fault or error
            raise
        finally:
            self._inferring, self._answered = self._inferring - 1, monotonic()

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(cancel_futures=True)
        self._queue.close()


class Ticket:
    """What one request for the model holds: its memory, and once its body is whole, a place in the queue."""

    def __init__(self, service: Service, request: Request) -> None:
        connection = connection_of(request.scope)
        self.body, self._work = Claim(service.bodies, connection), Claim(service.work, connection)
        self._service, self._lane, self._has_place, self._has_reply = service, 0, False, False

    async def reserve(self, size: int, what: str, fix: str) -> None:
        """Memory for its next step, in place of the last one's. Waiting with that in hand could deadlock."""
        service, lane = self._service, bisect_left(_LANES, size + self.body.held)
        if size > service.work.largest:
            needed, limit = math.ceil(size / 1e6), service.work.largest // 10**6
            raise InputError(f"{what} needs {needed:,} MB of memory, and a request may have {limit} MB.", fix)
        if not self._has_place:
            service.require_place(lane)
            service.admitted, self._has_place = service.admitted + 1, True
        self._lane = lane
        self._work.hold(0)
        await self._work.take(size, of=size)

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await self._service.aside(work, *arguments, lane=self._lane)

    def reply(
        self, parts: Sequence[Part], kind: str = JSON, headers: Mapping[str, str] | None = None
    ) -> Reply:
        self._has_reply = True
        return Reply(parts, self._work, kind, headers or {})

    def close(self) -> None:
        self._service.admitted -= self._has_place
        self.body.hold(0)
        if not self._has_reply:
            self._work.hold(0)
