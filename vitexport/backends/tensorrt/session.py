"""All that one loaded engine holds on the GPU. It is for one thread at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitexport.backends.gpu import call_in_cleanup
from vitexport.backends.runner import Feeds
from vitexport.backends.tensorrt.cuda import Buffer, CudaGraph, DeviceArray, Stream
from vitexport.backends.tensorrt.library import Library
from vitexport.bundle import Array, Graph, TensorSpec
from vitexport.errors import MachineError, warn

_REPLAY_TOLERANCE = 1e-2
"""Of the largest output. Kernels that add atomically differ a little from run to run."""
_TYPES = {"float32": "FLOAT", "float16": "HALF", "uint8": "UINT8", "int64": "INT64", "bool": "BOOL"}


@dataclass
class StartedBatch:
    outputs: dict[str, Any] | None = None


class EngineSession:
    def __init__(
        self, library: Library, plan: bytes, graph: Graph, refusal: Callable[[str], Exception]
    ) -> None:
        """`refusal` makes the error for a plan that is unfit, from what is wrong with it."""
        self._library, self._takes, self._gives = library, graph.inputs, graph.outputs
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._graph: CudaGraph | None = None
        self._rows, self._keeps_all = 0, False
        self._running: StartedBatch | None = None
        self._spares: list[dict[str, Buffer]] = []
        # TensorRT-RTX captures graphs itself, since it compiles kernels as it goes.
        self._may_capture = not hasattr(library.api, "CudaGraphStrategy")
        library.take_errors()
        with ExitStack() as cleanup:
            self._stream, self._uploads = Stream(cleanup), Stream(cleanup)
            self._spares_cleanup = cleanup.enter_context(ExitStack())
            self._buffers = _buffers((*self._takes, *self._gives), cleanup)
            cleanup.callback(self._release)
            self._load(plan, refusal)
            for _ in range(2):  # The second is captured, so that no real frame pays for either.
                self.run(graph.feeds(np.zeros(self._takes[0].shape)))
            self._cleanup = cleanup.pop_all()

    @property
    def replays(self) -> bool:
        """Whether the last batch size runs as our CUDA graph."""
        return self._graph is not None

    def run(self, feeds: Feeds, *, keeps_all: bool = False) -> dict[str, Any]:
        """With `keeps_all`, every output stays on the GPU."""
        self._collect()
        rows = len(feeds[self._takes[0].name])
        if is_new_size := (rows, keeps_all) != (self._rows, self._keeps_all):
            self._keeps_all = keeps_all
            self._resize(rows)
        outputs = self._run(feeds)
        # Only a size that repeats is captured: a context holds one graph, and each new size discards it.
        if self._may_capture and not (self._graph or is_new_size):
            self._capture(feeds, outputs)
        return outputs

    def start(self, feeds: Feeds) -> StartedBatch:
        """It is uploaded while the last batch still runs, and then queued behind that."""
        rows = len(feeds[self._takes[0].name])
        on_gpu = any(isinstance(each, DeviceArray) for each in feeds.values())
        if on_gpu or self._keeps_all or rows != self._rows or (self._may_capture and not self._graph):
            return StartedBatch(self.run(feeds))
        # The engine's own inputs are in use, and the last batch may not yet have left its spares.
        while len(self._spares) < 2:
            self._spares.append(_buffers(self._takes, self._spares_cleanup))
        with self._drained_on_error():
            for name, spare in self._spares[0].items():
                spare.fill(feeds[name], self._uploads)
            self._uploads.synchronize()
            self._collect()
            for name, spare in self._spares[0].items():
                spare.copy_to(self._buffers[name], rows, self._stream)
            self._launch()
        self._spares.reverse()
        self._running = StartedBatch()
        return self._running

    def wait(self, started: StartedBatch) -> dict[str, Any]:
        if started is self._running:
            self._collect()
        self._expect(started.outputs is not None, "finish a batch")
        assert started.outputs is not None
        return started.outputs

    def close(self) -> None:
        self._cleanup.close()

    def information(self) -> str | None:
        """The inspector's JSON."""
        inspector = self._engine.create_engine_inspector()
        if inspector is None:
            return None
        inspector.execution_context = self._context
        return inspector.get_engine_information(self._library.api.LayerInformationFormat.JSON)

    def _load(self, plan: bytes, refusal: Callable[[str], Exception]) -> None:
        library = self._library
        self._runtime = library.new_runtime()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise refusal(f"does not load in {library} ({library.take_errors()})")
        if self._tensors() != self._expected_tensors():
            raise refusal("does not have the bundle's inputs and outputs")
        if self._may_capture:
            self._context = self._engine.create_execution_context()
        else:
            self._runtime_config = self._engine.create_runtime_config()
            self._expect(self._runtime_config is not None, "configure the runtime")
            self._runtime_config.cuda_graph_strategy = library.api.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self._context = self._engine.create_execution_context(self._runtime_config)
        self._expect(self._context is not None, "create a context")
        self._bind()

    def _bind(self) -> None:
        for name, buffer in self._buffers.items():
            self._expect(self._context.set_tensor_address(name, buffer.address), f"bind {name}")

    def _tensors(self) -> dict[str, tuple[object, ...]]:
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        return {
            name: (self._engine.get_tensor_dtype(name), *tuple(self._engine.get_tensor_shape(name))[1:])
            for name in names
        }

    def _expected_tensors(self) -> dict[str, tuple[object, ...]]:
        """TensorRT takes only addresses, so any other would read or write past our buffers."""
        types, ends = self._library.api.DataType, (*self._takes, *self._gives)
        return {each.name: (getattr(types, _TYPES[each.dtype]), *each.shape[1:]) for each in ends}

    def _resize(self, rows: int) -> None:
        self._drop_graph()
        self._rows = 0
        if self._takes[0].max_batch:
            self._choose_profile(rows)
            for each in self._takes:
                self._expect(
                    self._context.set_input_shape(each.name, each.batched(rows)), f"take a batch of {rows}"
                )
        for each in self._gives:
            gives, wanted = tuple(self._context.get_tensor_shape(each.name)), each.batched(rows)
            self._expect(gives == wanted, f"give {' x '.join(map(str, wanted))} outputs, but {gives}")
        self._rows = rows

    def _choose_profile(self, rows: int) -> None:
        """The first covers the range. A second, where there is one, is tuned for the smallest batch alone."""
        profile = int(rows == self._takes[0].shape[0] and self._engine.num_optimization_profiles > 1)
        if profile != self._context.active_optimization_profile:
            try:
                switched = self._context.set_optimization_profile_async(profile, int(self._stream.handle))
            except RuntimeError:  # Alone among these calls, it raises.
                switched = False
            self._expect(switched, f"switch to the kernels for a batch of {rows}")
            self._bind()

    def _run(self, feeds: Feeds) -> dict[str, Any]:
        with self._drained_on_error():
            for each in self._takes:
                self._buffers[each.name].fill(feeds[each.name], self._stream)
            self._launch()
        return self._outputs()

    def _launch(self) -> None:
        (self._graph.launch if self._graph else self._enqueue)()

    def _enqueue(self) -> None:
        self._expect(self._context.execute_async_v3(int(self._stream.handle)), "run the engine")
        for each in self._gives:
            if not self._stays(each):
                self._buffers[each.name].download(self._rows, self._stream)

    def _stays(self, output: TensorSpec) -> bool:
        return output.on_device or self._keeps_all

    def _collect(self) -> None:
        """Whoever needs the engine next collects the outputs, so a caller that is away blocks nobody."""
        started, self._running = self._running, None
        if started:
            started.outputs = self._outputs()

    @contextmanager
    def _drained_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            call_in_cleanup("cudaStreamSynchronize", self._stream.handle)  # A copy may be under way.
            raise

    def _outputs(self) -> dict[str, Any]:
        rows, buffers = self._rows, self._buffers
        kept = {it.name: buffers[it.name].keep(rows, self._stream) for it in self._gives if self._stays(it)}
        self._stream.synchronize()
        return {
            each.name: kept.get(each.name) or buffers[each.name].host[:rows].copy() for each in self._gives
        }

    def _capture(self, feeds: Feeds, outputs: Feeds) -> None:
        """The graph is kept only if it gives what the plain run has just given."""
        if not np.isfinite(wanted := _values(outputs)).all():
            return
        try:
            self._graph = CudaGraph(self._stream, self._enqueue)
            for each in self._gives:
                self._buffers[each.name].spoil(self._stream)
            error = np.abs(_values(self._run(feeds)) - wanted).max()
            if error <= _REPLAY_TOLERANCE * np.abs(wanted).max():
                return
            reason = "Its replay gave other numbers."
        except MachineError as failure:
            reason = failure.cause
        self._drop_graph()
        self._may_capture = False
        warn(f"The engine runs without a CUDA graph, which is a little slower. {reason}")

    def _drop_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph:
            graph.close()

    def _release(self) -> None:
        """Each needs the next to outlive it, and all of them the buffers."""
        call_in_cleanup("cudaStreamSynchronize", self._stream.handle)
        self._drop_graph()
        self._context = None
        self._runtime_config = None
        self._engine = None
        self._runtime = None

    def _expect(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise MachineError(
                f"{self._library} could not {action}: {self._library.take_errors()}.",
                "Check the GPU's free memory, or rebuild the engine.",
            )


def _buffers(tensors: tuple[TensorSpec, ...], cleanup: ExitStack) -> dict[str, Buffer]:
    return {each.name: Buffer(each.batched(each.batches[-1]), each.dtype, cleanup) for each in tensors}


def _values(outputs: Feeds) -> Array:
    return np.concatenate([np.asarray(each).ravel() for each in outputs.values()], dtype=np.float64)
