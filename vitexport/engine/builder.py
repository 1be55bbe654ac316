"""An ONNX file to an engine. Unless typing is weak, every precision is the one in the file."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitexport import progress
from vitexport.bundle.names import Precision
from vitexport.bundle.records import Input
from vitexport.engine.library import RTX, Library
from vitexport.engine.settings import Settings
from vitexport.errors import GateError


@dataclass(frozen=True)
class Built:
    plan: memoryview
    timing_cache: bytes | None
    softmaxes: int


def build(
    library: Library,
    onnx_file: Path,
    takes: Input,
    precision: Precision,
    settings: Settings,
    timing_cache: bytes,
) -> Built:
    trt = library.api
    library.take_errors()

    def failure(reason: str) -> GateError:
        return GateError(
            f"{library} cannot build {onnx_file.name}: {reason}.",
            f"If memory ran out, change --workspace. {settings.what_to_try(library, precision)}",
        )

    builder = trt.Builder(library.logger)
    # The flag's number differs between 10 and 11.
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(0 if settings.weak_typing else strongly_typed)
    config = builder.create_builder_config()
    if network is None or config is None:
        raise failure(library.take_errors())
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(onnx_file)):
        faults = [str(parser.get_error(index)) for index in range(min(parser.num_errors, 3))]
        raise failure(" | ".join(faults) or library.take_errors())

    _configure(trt, config, precision, settings)
    if takes.max_batch:
        # Kernels are chosen for the largest batch, which is what a folder or a video is run in.
        profile, largest = builder.create_optimization_profile(), (takes.max_batch, *takes.shape[1:])
        profile.set_shape(takes.name, takes.shape, largest, largest)
        if config.add_optimization_profile(profile) < 0:
            raise failure(library.take_errors())
    # RTX times nothing while building, and touching the cache would make it demand a GPU.
    cache = None if library.name == RTX else _attach_cache(config, timing_cache)

    with progress.task(f"Building {precision} with {library}") as update, _interrupts() as interrupted:
        monitor = _monitor(trt, update, interrupted)  # Named, so that it outlives the build.
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(library.take_errors())
    timings = None if cache is None else config.get_timing_cache().serialize()
    kinds = [network.get_layer(index).type for index in range(network.num_layers)]
    return Built(
        memoryview(plan), None if timings is None else bytes(timings), kinds.count(trt.LayerType.SOFTMAX)
    )


def _configure(trt: Any, config: Any, precision: Precision, settings: Settings) -> None:
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Or the inspector gives only names.
    if hasattr(trt.BuilderFlag, "TF32"):
        # TF32 has FP16's precision, and what is FP32 in our files is so because FP16 was not enough.
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.weak_typing and precision != "fp32":
        config.set_flag(trt.BuilderFlag.FP16)
    if settings.weak_typing and precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    if settings.workspace_mb is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mb << 20)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level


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
