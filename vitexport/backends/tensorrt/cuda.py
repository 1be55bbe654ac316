"""The CUDA objects that an engine runs with: a stream, buffers, arrays that stay on the GPU, and a graph."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from vitexport.backends.gpu import call, call_in_cleanup, cuda_runtime
from vitexport.backends.runner import Tensor, closed
from vitexport.bundle import Array
from vitexport.errors import MachineError


class Stream:
    def __init__(self, cleanup: ExitStack) -> None:
        # Non-blocking, or other code's use of the default stream would wait for ours, and break a capture.
        self.handle = call("cudaStreamCreateWithFlags", cuda_runtime().cudaStreamNonBlocking)
        cleanup.callback(call_in_cleanup, "cudaStreamDestroy", self.handle)

    def synchronize(self) -> None:
        call("cudaStreamSynchronize", self.handle)

    def copy(self, target: int, source: int, size: int, direction: str) -> None:
        kind = getattr(cuda_runtime().cudaMemcpyKind, f"cudaMemcpy{direction}")
        call("cudaMemcpyAsync", target, source, size, kind, self.handle)


@dataclass(eq=False)
class Block:
    """GPU memory that a buffer has lent out, until nothing refers to it or the buffer is freed."""

    owner: "Buffer"
    address: int
    size: int


@dataclass(frozen=True)
class DeviceArray:
    """An output that stays on the GPU, for any engine to read. Its blocks lie end to end."""

    blocks: Sequence[Block]
    shape: tuple[int, ...]
    dtype: str
    cells: Array | None = None
    """Of a preprocessed frame: the means by which token reuse sees what has changed, on the host."""

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        with ExitStack() as cleanup:
            stream, buffer = Stream(cleanup), Buffer(self.shape, self.dtype, cleanup)
            buffer.fill(self, stream)
            buffer.download(len(self), stream)
            stream.synchronize()
            return buffer.host.copy()


class Buffer:
    """On the GPU, and in pinned host memory. `cleanup` frees `host`, so it must not be handed out."""

    def __init__(self, shape: tuple[int, ...], dtype: str, cleanup: ExitStack) -> None:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        self.address = int(call("cudaMalloc", size))
        cleanup.callback(call_in_cleanup, "cudaFree", self.address)
        self._host_address = int(call("cudaMallocHost", size))
        cleanup.callback(call_in_cleanup, "cudaFreeHost", self._host_address)
        memory = (ctypes.c_byte * size).from_address(self._host_address)
        self.host = np.frombuffer(memoryview(memory), dtype).reshape(shape)
        self._cleanup, self._idle, self._is_freed = cleanup.enter_context(ExitStack()), list[int](), False
        cleanup.callback(setattr, self, "_is_freed", True)

    def fill(self, values: Tensor, stream: Stream) -> None:
        """Its side on the GPU, from the host or from the GPU itself."""
        if not isinstance(values, DeviceArray):
            self.host[: len(values)] = values
            stream.copy(self.address, self._host_address, self.host[: len(values)].nbytes, "HostToDevice")
            return
        address = self.address
        for block in values.blocks:
            if block.owner._is_freed:
                raise closed()
            stream.copy(address, block.address, block.size, "DeviceToDevice")
            address += block.size

    def copy_to(self, other: "Buffer", rows: int, stream: Stream) -> None:
        stream.copy(other.address, self.address, self.host[:rows].nbytes, "DeviceToDevice")

    def download(self, rows: int, stream: Stream) -> None:
        stream.copy(self._host_address, self.address, self.host[:rows].nbytes, "DeviceToHost")

    def keep(self, rows: int, stream: Stream) -> DeviceArray:
        """A copy that the next run does not overwrite. Allocating stalls the GPU, so memory is used again."""
        if not self._idle:
            self._idle.append(address := int(call("cudaMalloc", self.host.nbytes)))
            self._cleanup.callback(call_in_cleanup, "cudaFree", address)
        block = Block(self, self._idle.pop(), self.host[:rows].nbytes)
        weakref.finalize(block, self._idle.append, block.address)
        stream.copy(block.address, self.address, block.size, "DeviceToDevice")
        return DeviceArray([block], self.host[:rows].shape, self.host.dtype.name)

    def spoil(self, stream: Stream) -> None:
        """Fill both with NaN, so that what a run does not write cannot pass for its result."""
        self.host.view(np.uint8)[...] = 0xFF
        call("cudaMemsetAsync", self.address, 0xFF, self.host.nbytes, stream.handle)


class CudaGraph:
    """A stream's work, recorded once and replayed in one launch. At batch 1 a ViT has hundreds."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        """`enqueue` must have run once as it is. If it cannot be captured, the stream stays usable."""
        self._stream = stream
        # In the global mode, another thread's allocation would break this capture, and fail itself.
        mode = cuda_runtime().cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        call("cudaStreamBeginCapture", stream.handle, mode)
        try:
            enqueue()
        except BaseException:
            with suppress(MachineError):
                call("cudaGraphDestroy", call("cudaStreamEndCapture", stream.handle))
            raise
        recording = call("cudaStreamEndCapture", stream.handle)
        try:
            self._handle = call("cudaGraphInstantiateWithFlags", recording, 0)
        finally:
            call_in_cleanup("cudaGraphDestroy", recording)

    def launch(self) -> None:
        call("cudaGraphLaunch", self._handle, self._stream.handle)

    def close(self) -> None:
        call_in_cleanup("cudaGraphExecDestroy", self._handle)
