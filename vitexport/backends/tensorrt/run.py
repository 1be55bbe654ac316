"""A TensorRT engine on the GPU."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from vitexport.backends.gpu import Gpu, find_gpu
from vitexport.backends.runner import Feeds, Runner, RunSpec, Tensor, closed, use_the_cpu
from vitexport.backends.tensorrt.cuda import DeviceArray
from vitexport.backends.tensorrt.library import Library
from vitexport.backends.tensorrt.manifest import call_to_build, unusable, whole_engine
from vitexport.backends.tensorrt.session import EngineSession
from vitexport.bundle import Bundle, Graph
from vitexport.errors import InputError, MachineError


class TensorRtRunner(Runner):
    on_gpu = overlaps = True
    _keeps_outputs = False

    def __init__(
        self,
        graph: Graph,
        spec: RunSpec,
        path: Path,
        library: Library,
        gpu: Gpu,
        refusal: Callable[[str], InputError],
    ) -> None:
        """Any plan with the graph's inputs and outputs. `refusal` makes the error for one that is unfit."""
        super().__init__(graph, spec, path)
        self._session = EngineSession(library, path.read_bytes(), graph, refusal)
        self._lock = threading.Lock()
        # Also at exit, while CUDA is still there, and after any thread that is still running.
        self._finalize = weakref.finalize(self, _close, self._session, self._lock)
        self.where = f"{library} on {gpu}" + ", as a CUDA graph" * self._session.replays

    @classmethod
    def open(cls, bundle: Bundle, graph: Graph, spec: RunSpec) -> Runner:
        gpu = require_gpu(use_the_cpu())
        path, built = whole_engine(bundle, graph, spec.variant)
        library = built.library_here()
        library.require_precision(spec.precision, gpu)
        detail = f" It was built with {built.maker}, and this is {library} on {gpu}."
        refusal = partial(unusable, bundle, graph, spec.variant, detail=detail)
        if not built.fits(library, gpu):
            raise refusal("is for another machine")
        runner = cls(graph, spec, path, library, gpu, refusal)
        runner.what, runner.source = graph.engine(spec.variant), built.source
        # If it was built without a GPU, loading is the first chance to see its outputs.
        call = call_to_build(bundle, graph, spec.variant)
        runner.fix_if_it_drifts = None if built.verified else f"Rebuild it on this machine: {call}"
        return runner

    def keeping_outputs(self) -> "TensorRtRunner":
        """The same engine, whose `infer` leaves every output on the GPU."""
        other = copy(self)
        other._keeps_outputs = True
        return other

    def information(self) -> str | None:
        """The JSON of TensorRT's inspector."""
        with self._alone() as session:
            return session.information()

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        with self._alone() as session:
            return session.run(feeds, keeps_all=self._keeps_outputs)

    def start(self, feeds: Feeds) -> Callable[[], dict[str, Any]]:
        with self._alone() as session:
            started = session.start(feeds)

        def wait() -> dict[str, Any]:
            with self._alone() as session:
                return session.wait(started)

        return wait

    def concatenate(self, parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        on_gpu = [each for each in parts if isinstance(each, DeviceArray)]
        if len(on_gpu) < len(parts):
            return super().concatenate(parts, shape)
        return DeviceArray([block for each in on_gpu for block in each.blocks], shape, on_gpu[0].dtype)

    def close(self) -> None:
        self._finalize()

    @contextmanager
    def _alone(self) -> Iterator[EngineSession]:
        with self._lock:
            if not self._finalize.alive:
                raise closed()
            yield self._session


def require_gpu(fix: str) -> Gpu:
    if (gpu := find_gpu()) is None:
        raise MachineError("TensorRT needs an NVIDIA GPU, and there is none here.", fix)
    return gpu


def _close(session: EngineSession, lock: threading.Lock) -> None:
    with lock:
        session.close()
