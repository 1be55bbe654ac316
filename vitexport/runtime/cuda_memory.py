"""A CUDA stream, and buffers that exist once on the GPU and once in pinned host memory."""

import ctypes
import math
from contextlib import ExitStack

import numpy as np

from vitexport.engine.device import call, cuda_runtime


class Stream:
    def __init__(self, cleanup: ExitStack) -> None:
        self.handle = call("cudaStreamCreate")
        cleanup.callback(call, "cudaStreamDestroy", self.handle)

    def synchronize(self) -> None:
        call("cudaStreamSynchronize", self.handle)


class Buffer:
    """float32 values. `host` is a view of memory that `cleanup` frees, so it must not be handed out."""

    def __init__(self, shape: tuple[int, ...], cleanup: ExitStack) -> None:
        self._bytes = 4 * math.prod(shape)
        self._directions = cuda_runtime().cudaMemcpyKind
        self.address = int(call("cudaMalloc", self._bytes))
        cleanup.callback(call, "cudaFree", self.address)
        self._host_address = int(call("cudaMallocHost", self._bytes))
        cleanup.callback(call, "cudaFreeHost", self._host_address)
        memory = (ctypes.c_byte * self._bytes).from_address(self._host_address)
        self.host = np.frombuffer(memoryview(memory), np.float32).reshape(shape)

    def upload(self, stream: Stream) -> None:
        direction = self._directions.cudaMemcpyHostToDevice
        call("cudaMemcpyAsync", self.address, self._host_address, self._bytes, direction, stream.handle)

    def download(self, stream: Stream) -> None:
        direction = self._directions.cudaMemcpyDeviceToHost
        call("cudaMemcpyAsync", self._host_address, self.address, self._bytes, direction, stream.handle)
