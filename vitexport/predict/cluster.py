"""Work distributed over a Ray cluster. Results, errors and notes come back as if it had been done here."""

import logging
import math
import os
import pickle
import re
import socket
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from vitexport import errors, progress
from vitexport.backends.choice import cpu_backend
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.manifest import built_engines
from vitexport.bundle import Bundle
from vitexport.errors import InputError, MachineError, VitexportError, VitexportWarning, first_line, opt, warn
from vitexport.extras import quiet, require
from vitexport.media.video.reading import is_video
from vitexport.names import BackendOption, Precision

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_TO_CONNECT = 5
_MOST_IMAGES = 64
_SHARDS_A_WORKER = 4
_MOST_BLOCKS = 5000
_START = "Pass the head's HOST:PORT, or auto on one of its nodes. Start one with: ray start --head"


@dataclass(frozen=True)
class Needs:
    """Of each worker."""

    cpus: int
    gpus: int

    @classmethod
    def of(cls, spec: RunSpec) -> "Needs":
        """Many workers of one thread get through more than few of many."""
        return cls(spec.threads or 1, int(spec.on_gpu))


class Cluster:
    def __init__(self, address: str) -> None:
        """A program that is connected already keeps its connection."""
        self._ray = ray = require("ray", extra="ray")
        require("ray.data", extra="ray")
        self._is_ours = not ray.is_initialized()
        self._warn_once = cache(warn)  # Each worker has the same to say about the model.
        self._spelling = os.environ.get(errors.SPELL_AS_FLAGS, "")  # A worker does not inherit it.
        if self._is_ours:
            _require_listening(address)
            try:
                with quiet():
                    ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
            except Exception as error:
                ray.shutdown()
                raise MachineError(f"Cannot join Ray at {address}: {first_line(error)}.", _START) from error

    @property
    def has_gpu(self) -> bool:
        return bool(self._ray.cluster_resources().get("GPU"))

    def workers(self, needs: Needs) -> int:
        """How many fit. Ray itself would wait for ever for one that does not."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        wanted = {kind: count for kind, count in (("CPU", needs.cpus), ("GPU", needs.gpus)) if count}
        count = sum(min(node.get(kind, 0) // each for kind, each in wanted.items()) for node in nodes)
        if not count:
            lacking = " and ".join(f"{each} {kind}" for kind, each in wanted.items())
            raise MachineError(
                f"No node of the cluster has {lacking}.",
                f"Add one that has, or change {opt.threads} or {opt.backend}.",
            )
        return int(count)

    def call(self, function: Callable[[], R], needs: Needs) -> R:
        self.workers(needs)
        task = self._ray.remote(num_cpus=needs.cpus, num_gpus=needs.gpus)(_relayed)
        with self._translating():
            return self._received(self._ray.get(task.remote(function, self._spelling)))

    def map(
        self, start: Callable[[], Callable[[T], R]], items: Sequence[T], needs: Needs, title: str
    ) -> Generator[R, None, None]:
        """In order. Each worker calls `start` once, for the function that it then applies to items."""
        pool = self._ray.data.ActorPoolStrategy(min_size=1, max_size=min(self.workers(needs), len(items)))
        with self._translating(), progress.task(title) as update:
            rows = [{"item": pickle.dumps(item)} for item in items]
            dataset = self._ray.data.from_items(rows, override_num_blocks=min(len(rows), _MOST_BLOCKS))
            dataset.context.execution_options.preserve_order = True
            dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
            arguments = start, self._spelling
            results = dataset.map(
                _Worker, fn_constructor_args=arguments, compute=pool, num_cpus=needs.cpus, num_gpus=needs.gpus
            )
            for done, row in enumerate(results.iter_rows(), 1):
                update(done, len(items))
                yield self._received(row["outcome"])

    def close(self) -> None:
        if self._is_ours:
            self._is_ours = False
            with quiet():
                self._ray.shutdown()

    def _received(self, outcome: bytes) -> Any:
        result, notes = pickle.loads(outcome)
        for note in notes:
            self._warn_once(note)
        if isinstance(result, VitexportError):
            raise type(result)(f"On the cluster: {result.cause}", result.fix)
        return result

    @contextmanager
    def _translating(self) -> Iterator[None]:
        logger = logging.getLogger("ray.data")
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise MachineError(
                f"The cluster failed: {first_line(getattr(error, 'cause', None) or error)}.",
                "Each node needs this vitexport, memory for its workers, and the files under the same paths.",
            ) from error
        finally:
            logger.setLevel(level)


class _Worker:
    def __init__(self, start: Callable[[], Callable[[Any], Any]], spelling: str) -> None:
        # It starts at its first item, since Ray would wrap and retry an error from the constructor.
        self._start, self._spelling = cache(start), spelling

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"outcome": _relayed(lambda: self._start()(pickle.loads(row["item"])), self._spelling)}


def _relayed(function: Callable[[], object], spelling: str) -> bytes:
    os.environ[errors.SPELL_AS_FLAGS] = spelling
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", VitexportWarning)
        try:
            result = function()
        except VitexportError as error:
            result = error
    return pickle.dumps((result, [str(each.message) for each in caught if each.category is VitexportWarning]))


def _require_listening(address: str) -> None:
    """Ray would try for minutes."""
    if address == "auto":
        return
    found = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if address.startswith("ray://"):
        raise InputError("Ray Data does not work through ray://, which is the Ray Client's.", _START)
    if not found or int(found[2]) > 0xFFFF:
        raise InputError(f"{address} is not the address of a cluster's head.", _START)
    try:
        socket.create_connection((found[1], int(found[2])), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise MachineError(f"Nothing answers at {address}: {first_line(error)}.", _START) from error


def backend_for(
    cluster: Cluster, bundle: Bundle, precision: Precision | None, backend: BackendOption
) -> BackendOption:
    """`auto` is settled once, by the cluster's hardware, so that every prediction is from the same model."""
    if backend != "auto":
        return backend
    return "tensorrt" if built_engines(bundle, precision) and cluster.has_gpu else cpu_backend(bundle)


def shards(items: Sequence[T], workers: int, path: Callable[[T], Path]) -> list[list[T]]:
    """In order. A video is a shard by itself."""
    size = min(math.ceil(len(items) / (workers * _SHARDS_A_WORKER)), _MOST_IMAGES)
    groups: list[list[T]] = []
    for item in items:
        if not groups or len(groups[-1]) == size or is_video(path(item)) or is_video(path(groups[-1][0])):
            groups.append([])
        groups[-1].append(item)
    return groups
