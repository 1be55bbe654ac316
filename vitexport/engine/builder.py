"""An ONNX file to a strongly typed engine: every precision is the one in the file."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitexport import progress
from vitexport.bundle.records import Input
from vitexport.engine.library import RTX, Library
from vitexport.errors import GateError


@dataclass(frozen=True)
class Built:
    plan: memoryview
    timing_cache: bytes | None


def build(library: Library, onnx_file: Path, takes: Input, timing_cache: bytes = b"") -> Built:
    trt = library.api
    library.take_errors()

    def failure(reason: str) -> GateError:
        return GateError(
            f"{library} cannot build {onnx_file.name}: {reason}.",
            "Try a newer TensorRT, or another precision.",
        )

    builder = trt.Builder(library.logger)
    # The flag's number differs between 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(onnx_file)):
        faults = [str(parser.get_error(index)) for index in range(min(parser.num_errors, 3))]
        raise failure(" | ".join(faults) or library.take_errors())

    config = builder.create_builder_config()
    if takes.max_batch:
        # Kernels are chosen for the largest batch, which is what a folder or a video is run in.
        profile, largest = builder.create_optimization_profile(), (takes.max_batch, *takes.shape[1:])
        profile.set_shape(takes.name, takes.shape, largest, largest)
        if config.add_optimization_profile(profile) < 0:
            raise failure(library.take_errors())
    if hasattr(trt.BuilderFlag, "TF32"):
        # TF32 has FP16's precision, and what is FP32 in our files is so because FP16 was not enough.
        config.clear_flag(trt.BuilderFlag.TF32)
    # RTX times nothing while building, and touching the cache would make it demand a GPU.
    cache = None if library.name == RTX else _attach_cache(config, timing_cache)

    with progress.task(f"Building {onnx_file.stem} with {library}") as update, _interrupts() as interrupted:
        monitor = _monitor(trt, update, interrupted)  # Named, so that it outlives the build.
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(library.take_errors())
    return Built(memoryview(plan), None if cache is None else bytes(config.get_timing_cache().serialize()))


def _attach_cache(config: Any, saved: bytes) -> Any:
    """A cache that is damaged, or is another device's, is replaced by an empty one."""
    for blob in (saved, b""):
        cache = config.create_timing_cache(blob)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def _monitor(trt: Any, update: progress.Update, interrupted: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Follows the outermost phase."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.steps[name] = steps
                update(0, steps)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.steps:
                update(step + 1, self.steps[name])
            return not interrupted.is_set()

        def phase_finish(self, name: str) -> None:
            self.steps.pop(name, None)

    return Monitor()


@contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """Hold Ctrl-C back until the build has stopped: raised inside a callback, TensorRT would swallow it."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupted.is_set():
        raise KeyboardInterrupt
