"""The CUDA objects that an engine runs with: a stream, buffers, and a graph."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np

from vitexport.backends.gpu import call, call_in_cleanup, cuda_runtime
from vitexport.errors import MachineError


class Stream:
    def __init__(self, cleanup: ExitStack) -> None:
        # Non-blocking, or other code's use of the default stream would wait for ours, and break a capture.
        self.handle = call("cudaStreamCreateWithFlags", cuda_runtime().cudaStreamNonBlocking)
        cleanup.callback(call_in_cleanup, "cudaStreamDestroy", self.handle)

    def synchronize(self) -> None:
        call("cudaStreamSynchronize", self.handle)


class Buffer:
    """On the GPU, and in pinned host memory. `cleanup` frees `host`, so it must not be handed out."""

    def __init__(self, shape: tuple[int, ...], dtype: str, cleanup: ExitStack) -> None:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        self._directions = cuda_runtime().cudaMemcpyKind
        self.address = int(call("cudaMalloc", size))
        cleanup.callback(call_in_cleanup, "cudaFree", self.address)
        self._host_address = int(call("cudaMallocHost", size))
        cleanup.callback(call_in_cleanup, "cudaFreeHost", self._host_address)
        memory = (ctypes.c_byte * size).from_address(self._host_address)
        self.host = np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def upload(self, rows: int, stream: Stream) -> None:
        size, direction = self.host[:rows].nbytes, self._directions.cudaMemcpyHostToDevice
        call("cudaMemcpyAsync", self.address, self._host_address, size, direction, stream.handle)

    def copy_to(self, other: "Buffer", rows: int, stream: Stream) -> None:
        """Within the GPU."""
        size, direction = self.host[:rows].nbytes, self._directions.cudaMemcpyDeviceToDevice
        call("cudaMemcpyAsync", other.address, self.address, size, direction, stream.handle)

    def download(self, rows: int, stream: Stream) -> None:
        size, direction = self.host[:rows].nbytes, self._directions.cudaMemcpyDeviceToHost
        call("cudaMemcpyAsync", self._host_address, self.address, size, direction, stream.handle)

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
