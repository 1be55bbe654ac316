"""What `predict` and `check` share on a cluster: which back end runs, and how files are dealt out."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import Bundle
from vitexport.engine.manifest import built_engines
from vitexport.media.video import is_video
from vitexport.runtime.choice import ON_GPU, cpu_backend, require_threads
from vitexport.runtime.cluster import Cluster, Needs

T = TypeVar("T")

_MOST_PICTURES = 64
_SHARES_A_WORKER = 4


def backend_for(
    cluster: Cluster, bundle: Bundle, precision: Precision | None, backend: BackendOption
) -> BackendOption:
    """`auto` is settled once, by the cluster's hardware, so that every answer is from the same model."""
    if backend != "auto":
        return backend
    return "tensorrt" if built_engines(bundle, precision) and cluster.has_gpu else cpu_backend(bundle)


def needs_of(backend: str, threads: int | None) -> Needs:
    """Many workers of one thread get through more than few of many."""
    require_threads(threads)
    return Needs(cpus=threads or 1, gpus=int(backend in ON_GPU))


def shares(items: Sequence[T], workers: int, path: Callable[[T], Path]) -> list[list[T]]:
    """In order. A video is a share by itself."""
    size = min(math.ceil(len(items) / (workers * _SHARES_A_WORKER)), _MOST_PICTURES)
    dealt: list[list[T]] = []
    for item in items:
        if not dealt or len(dealt[-1]) == size or is_video(path(item)) or is_video(path(dealt[-1][0])):
            dealt.append([])
        dealt[-1].append(item)
    return dealt
