"""The model behind the routes. The event loop only moves bytes: decoding and inference have their threads."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from vitexport.bundle.reading import Floats, Pixels
from vitexport.errors import MachineError
from vitexport.predict.ahead import WORKERS
from vitexport.predict.batch_queue import BatchQueue
from vitexport.predict.jobs import Sampler
from vitexport.predict.predictor import Predictor
from vitexport.serving.http.bodies import require_within
from vitexport.serving.http.metrics import Metrics

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    name: str
    top: int
    threshold: float | None
    max_body: int
    """In bytes."""
    max_queue: int


class Service:
    def __init__(self, model: Predictor, sampler: Sampler, settings: Settings) -> None:
        self.model, self.sampler, self.settings = model, sampler, settings
        self.fault: Exception | None = None
        """Why the model cannot run any more."""
        self.task, self.manifest = model._task, model._manifest
        about = {"name": settings.name, "precision": model.precision, "backend": model.backend}
        self.metrics = Metrics(about | {"task": self.manifest.task})
        self._admitted = 0
        self.metrics.queue.set_function(lambda: self._admitted)
        self._queue = BatchQueue(model._runner, self.metrics.batches.observe)
        # One more than a folder gets, so that a slow image does not hold up the others.
        self._pool = ThreadPoolExecutor(WORKERS + 1)

    @contextmanager
    def admitting(self, request: Request) -> Iterator[None]:
        """A request counts from before its body is read, which bounds the memory that bodies take."""
        require_within(request, self.settings.max_body)
        if self._admitted >= self.settings.max_queue:
            reason = f"The queue of {self.settings.max_queue} is full. Try again shortly."
            raise HTTPException(503, reason, {"Retry-After": "1"})
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._pool.submit(work, *arguments))

    async def infer(self, samples: Sequence[Pixels]) -> list[Floats]:
        try:
            return await asyncio.gather(*(asyncio.wrap_future(self._queue.submit(each)) for each in samples))
        except MachineError as error:  # After a GPU's fault, only a new process can use it again.
            self.fault = self.fault or error
            raise

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._queue.close()
