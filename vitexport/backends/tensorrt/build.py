"""An ONNX file to an engine. Unless typing is weak, every precision is the one in the file."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitexport import progress
from vitexport.backends.gpu import Gpu
from vitexport.backends.tensorrt.kernels import LOG_HEADING, Kernel, from_log
from vitexport.backends.tensorrt.library import Library, Listener
from vitexport.backends.tensorrt.plan import Network
from vitexport.backends.tensorrt.respelling import respelled
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle import Graph
from vitexport.names import Precision
from vitexport.targets import RTX


class BuildError(Exception):
    """No sound engine came of these settings. Others may give one."""


class ParseError(BuildError):
    """TensorRT did not take the file."""


@dataclass(frozen=True)
class Built:
    plan: memoryview
    timing_cache: bytes | None
    network: Network
    kernels: list[Kernel]
    """As the build log lists them, if it does."""


def build(
    library: Library,
    gpu: Gpu | None,
    onnx_file: Path,
    graph: Graph,
    precision: Precision,
    settings: Settings,
    timing_cache: bytes,
) -> Built:
    trt, builder = library.api, library.new_builder()

    def because(reason: str = "") -> str:
        return f"{library} cannot build {onnx_file.name}: {reason or library.take_errors()}."

    # The flag's number differs between 10 and 11.
    strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(0 if settings.weak_typing else strongly_typed)
    config = builder.create_builder_config()
    if network is None or config is None:
        raise BuildError(because())
    parser = trt.OnnxParser(network, library.logger)
    edited, path = respelled(onnx_file), str(onnx_file)
    if not (parser.parse_from_file(path) if edited is None else parser.parse(edited, path)):
        faults = [str(parser.get_error(index)) for index in range(min(parser.num_errors, 3))]
        raise ParseError(because(" | ".join(faults)))

    _configure(trt, config, precision, settings)
    # By default RTX builds for all of its GPUs but Turing, and some of those have no FP8.
    if library.target(gpu).is_rtx_on_turing or (library.name, precision) == (RTX, "fp8"):
        config.num_compute_capabilities = 1
        generation = library.rtx_target(gpu) if gpu else trt.ComputeCapability.SM120
        if not config.set_compute_capability(generation, 0):
            raise BuildError(because())
    if len(graph.batches) > 1 and not _add_profiles(builder, config, graph):
        raise BuildError(because())
    # RTX times nothing while building, and touching the cache would make it demand a GPU.
    cache = None if library.name == RTX else _attach_cache(config, timing_cache)

    with (
        progress.task(f"Building {precision} with {library}") as update,
        _interrupts() as interrupted,
        _logged_kernels(library) as kernels,
    ):
        monitor = _monitor(trt, update, interrupted)  # Named, so that it outlives the build.
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BuildError(because())
    timings = None if cache is None else config.get_timing_cache().serialize()
    return Built(
        memoryview(plan), None if timings is None else bytes(timings), _survey(trt, network, graph), kernels
    )


def _add_profiles(builder: Any, config: Any, graph: Graph) -> bool:
    """A profile's kernels are tuned for one size. A folder runs in the largest, and a camera in the smallest.

    The one that covers the range is first, since that is the one that other programs use.
    """
    for batch in (graph.batches[-1], graph.batches[0]):
        profile = builder.create_optimization_profile()
        for each in graph.inputs:
            profile.set_shape(each.name, each.shape, each.batched(batch), each.batched(batch))
        if config.add_optimization_profile(profile) < 0:
            return False
    return True


@contextmanager
def _logged_kernels(library: Library) -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []

    def read(level: int, message: str) -> None:
        if message.startswith(LOG_HEADING) and not kernels:
            kernels.extend(from_log(message))

    with library.listening(read):
        yield kernels


def _survey(trt: Any, network: Any, graph: Graph) -> Network:
    """It changes the network, so it comes after the build."""
    for place, each in enumerate(graph.inputs):
        network.get_input(place).shape = each.shape  # Or every side that holds the batch would be unknown.
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    multiply_adds = {}
    for layer in layers:
        if layer.type == trt.LayerType.MATRIX_MULTIPLY:
            summed = tuple(layer.get_input(0).shape)[-1:]
        elif layer.type == trt.LayerType.CONVOLUTION:
            layer.__class__ = trt.IConvolutionLayer  # TensorRT's own way to cast a layer.
            summed = (layer.get_input(0).shape[1] // layer.num_groups, *layer.kernel_size_nd)
        else:
            continue
        multiply_adds[layer.name] = abs(math.prod((*layer.get_output(0).shape, *summed)))
    return Network(sum(layer.type == trt.LayerType.SOFTMAX for layer in layers), multiply_adds)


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


@contextmanager
def build_log(library: Library, path: Path) -> Iterator[Listener]:
    """Writes TensorRT's log as it comes, so a build that is killed leaves one. Yields a way to add to it."""
    path.parent.mkdir(exist_ok=True)
    lock = threading.Lock()
    with path.open("w", encoding="utf-8", errors="backslashreplace", buffering=1) as file:

        def write(level: int, message: str) -> None:
            # TensorRT calls this, and cannot take an exception. A full disk shows when the file is closed.
            with lock, suppress(OSError):
                file.write(f"{logging.getLevelName(level)}: {message}\n")

        with library.listening(write):
            yield write
