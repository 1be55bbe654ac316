"""A TensorRT engine on the GPU."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vitexport.backends.gpu import Gpu, find_gpu
from vitexport.backends.runner import Runner, RunSpec, filled, use_the_cpu
from vitexport.backends.tensorrt.library import Library
from vitexport.backends.tensorrt.manifest import read_engine, require_whole, unusable
from vitexport.backends.tensorrt.session import EngineSession
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.errors import InputError, MachineError


class TensorRtRunner(Runner):
    on_gpu = overlaps = True

    def __init__(
        self,
        manifest: Manifest,
        spec: RunSpec,
        path: Path,
        library: Library,
        gpu: Gpu,
        refusal: Callable[[str], InputError],
    ) -> None:
        """Any plan with the model's input and outputs. `refusal` makes the error for one that is unfit."""
        super().__init__(manifest, spec, path)
        self._session = EngineSession(library, path.read_bytes(), self.input, self.outputs, refusal)
        self._lock = threading.Lock()
        # Also at exit, while CUDA is still there, and after any thread that is still running.
        self._finalize = weakref.finalize(self, _close, self._session, self._lock)
        self.where = f"{library} on {gpu}" + ", as a CUDA graph" * self._session.replays

    @classmethod
    def open(cls, bundle: Bundle, spec: RunSpec) -> Runner:
        gpu = require_gpu(use_the_cpu())
        path, built = read_engine(bundle, spec.variant)
        library = built.library_here()
        library.require_precision(spec.precision, gpu)
        detail = f" It was built with {built.maker}, and this is {library} on {gpu}."
        refusal = partial(unusable, bundle, spec.variant, detail=detail)
        if not built.fits(library, gpu):
            raise refusal("is for another machine")
        require_whole(path, built, refusal)
        runner = cls(bundle.manifest, spec, path, library, gpu, refusal)
        runner.what = spec.variant.engine
        # If it was built without a GPU, loading is the first chance to see its outputs.
        rebuild = f"Rebuild it on this machine: {bundle.call_to_build(spec.precision, spec.variant.form)}"
        runner.fix_if_it_drifts = None if built.verified else rebuild
        return runner

    def information(self) -> str | None:
        """The JSON of TensorRT's inspector."""
        with self._alone() as session:
            return session.information()

    def start(self, batch: Pixels) -> Callable[[], Floats]:
        with self._alone() as session:
            flight = session.start(filled(self._accept(batch), self.input.shape[0]))

        def wait() -> Floats:
            with self._alone() as session:
                return session.wait(flight)[: len(batch)]

        return wait

    def close(self) -> None:
        super().close()
        self._finalize()

    def _infer(self, batch: Pixels) -> Floats:
        with self._alone() as session:
            return session.run(batch)

    @contextmanager
    def _alone(self) -> Iterator[EngineSession]:
        with self._lock:
            if not self._finalize.alive:
                raise InputError("This model has been closed.", "Load it again.")
            yield self._session


def require_gpu(fix: str) -> Gpu:
    if (gpu := find_gpu()) is None:
        raise MachineError("TensorRT needs an NVIDIA GPU, and there is none here.", fix)
    return gpu


def _close(session: EngineSession, lock: threading.Lock) -> None:
    with lock:
        session.close()
