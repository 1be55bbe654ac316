"""The fake's GPU and CUDA runtime."""

import ctypes
import enum
import itertools
import threading
from collections import Counter
from types import ModuleType, SimpleNamespace

import numpy as np

ALIGNMENT = 256
_FREED = 0xDD


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorNoDevice = 100
    cudaErrorIllegalAddress = 700
    cudaErrorNotSupported = 801
    cudaErrorStreamCaptureInvalidated = 901


class Misuse(AssertionError):
    pass


class Stream:
    def __init__(self):
        self.queue, self.recording, self.capturer, self.invalidated = [], None, None, False


class Gpu:
    """The knobs, and what happened."""

    def __init__(self):
        self.capability, self.driver, self.status = (8, 7), 12060, Status.cudaSuccess
        self.integrated = True
        self.failing = set()
        self.spoil = lambda logits: logits
        self.during_build = lambda: None
        self.inspect = lambda layers: layers
        self.messages = []

        self.memory, self.freed, self.streams, self.graphs = {}, [], {}, {}
        self.calls, self.released, self.misuses = Counter(), [], []
        self.caches_offered, self.builds, self.profiles_run = [], [], []
        self.downloads = set()
        """The sizes of the copies to the host that have run."""
        self.handles = itertools.count(1)

    def require(self, condition, problem):
        if not condition:
            self.misuses.append(problem)
            raise Misuse(problem)

    def view(self, address, kind, size=0):
        """From that address to the end of its allocation."""
        for start, (found, buffer) in list(self.memory.items()):
            if start <= address < start + len(buffer):
                self.require(found == kind, f"{found} memory used as {kind} memory")
                self.require(address + size <= start + len(buffer), "past the end of a buffer")
                return buffer[address - start :]
        return self.require(False, "freed memory, or none of ours")

    def stream(self, handle):
        self.require(handle in self.streams, "the default stream, or a destroyed one")
        return self.streams[handle]

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        (stream.queue if stream.recording is None else stream.recording).append(work)

    def assert_clean(self):
        assert (self.misuses, self.memory, self.streams, self.graphs) == ([], {}, {}, {})
        assert all((buffer == _FREED).all() for buffer in self.freed), "written after it was freed"


class Runtime:
    """Each method returns its results, or a failing status."""

    def __init__(self, gpu):
        self.gpu = gpu

    def cudaGetDeviceProperties(self, device):
        major, minor = self.gpu.capability
        return SimpleNamespace(
            name=b"Fake GPU",
            major=major,
            minor=minor,
            totalGlobalMem=7620 << 20,
            integrated=int(self.gpu.integrated),
        )

    def cudaDriverGetVersion(self):
        return self.gpu.driver

    def cudaMemGetInfo(self):
        return (7620 << 20) - sum(len(buffer) for _, buffer in self.gpu.memory.values()), 7620 << 20

    def cudaMalloc(self, size):
        return self._allocate("device", size)

    def cudaMallocHost(self, size):
        return self._allocate("host", size)

    def cudaFree(self, address):
        self._free("device", address)

    def cudaFreeHost(self, address):
        self._free("host", address)

    def cudaMemcpyAsync(self, target, source, size, direction, stream):
        def check():
            for address, kind in zip((source, target), direction, strict=True):
                self.gpu.view(address, kind, size)

        def copy():
            check()
            ctypes.memmove(target, source, size)
            self.gpu.downloads.update([size] * (direction[1] == "host"))

        check()
        self.gpu.enqueue(stream, copy)

    def cudaMemsetAsync(self, address, value, size, stream):
        self.gpu.enqueue(stream, lambda: self.gpu.view(address, "device", size)[:size].fill(value))

    def cudaStreamCreateWithFlags(self, flags):
        self.gpu.streams[handle := next(self.gpu.handles)] = Stream()
        return handle

    def cudaStreamSynchronize(self, handle):
        stream = self.gpu.stream(handle)
        self.gpu.require(stream.recording is None, "synchronized during a capture")
        queue, stream.queue = stream.queue, []
        if "kernel" in self.gpu.failing:
            return Status.cudaErrorIllegalAddress
        for work in queue:
            work()
        return None

    def cudaStreamDestroy(self, handle):
        stream = self.gpu.stream(handle)
        self.gpu.require(not stream.queue and stream.recording is None, "a busy stream destroyed")
        del self.gpu.streams[handle]

    def cudaStreamBeginCapture(self, handle, mode):
        stream = self.gpu.stream(handle)
        self.gpu.require(stream.recording is None, "a capture within a capture")
        stream.recording, stream.capturer, stream.invalidated = [], threading.get_ident(), False

    def cudaStreamEndCapture(self, handle):
        stream = self.gpu.stream(handle)
        self.gpu.require(stream.capturer == threading.get_ident(), "a capture that this thread did not begin")
        recording, stream.recording, stream.capturer = stream.recording, None, None
        return (
            Status.cudaErrorStreamCaptureInvalidated if stream.invalidated else self._keep("graph", recording)
        )

    def cudaGraphInstantiateWithFlags(self, graph, flags):
        return self._keep("executable", self._graph("graph", graph))

    def cudaGraphLaunch(self, graph, stream):
        for work in self._graph("executable", graph):
            self.gpu.enqueue(stream, work)

    def cudaGraphDestroy(self, graph):
        self._graph("graph", graph)
        del self.gpu.graphs[graph]

    def cudaGraphExecDestroy(self, graph):
        self._graph("executable", graph)
        del self.gpu.graphs[graph]
        self.gpu.released.append("graph")

    def _keep(self, kind, work):
        self.gpu.graphs[handle := next(self.gpu.handles)] = kind, work
        return handle

    def _graph(self, kind, handle):
        self.gpu.require(self.gpu.graphs.get(handle, [None])[0] == kind, f"not a live {kind}")
        return self.gpu.graphs[handle][1]

    def _allocate(self, kind, size):
        if "allocate" in self.gpu.failing and self.gpu.memory:
            return Status.cudaErrorMemoryAllocation
        room = np.full(size + ALIGNMENT, 0xFF, np.uint8)
        buffer = room[-room.ctypes.data % ALIGNMENT :][:size]
        self.gpu.memory[buffer.ctypes.data] = kind, buffer
        return buffer.ctypes.data

    def _free(self, kind, address):
        buffer = self.gpu.view(address, kind)
        self.gpu.require(address in self.gpu.memory, "freed from the middle")
        del self.gpu.memory[address]
        buffer.fill(_FREED)
        self.gpu.freed.append(buffer)
        self.gpu.released.append("memory")


_WITH_A_RESULT = ("Get", "Malloc", "Create", "EndCapture", "Instantiate")


def cuda_module(gpu):
    """Any function fails while its name is in `gpu.failing`."""

    def binding(name):
        def function(*arguments):
            gpu.calls[name] += 1
            result = (
                Status.cudaErrorNotSupported if name in gpu.failing else getattr(runtime, name)(*arguments)
            )
            status, result = (result, None) if isinstance(result, Status) else (Status.cudaSuccess, result)
            results = result if isinstance(result, tuple) else (result,)
            return (status, *results) if any(word in name for word in _WITH_A_RESULT) else (status,)

        return function

    runtime, module = Runtime(gpu), ModuleType("cuda.bindings.runtime")
    vars(module).update(
        {name: binding(name) for name in vars(Runtime) if name.startswith("cuda")},
        CUDART_VERSION=12060,
        cudaError_t=Status,
        cudaStreamNonBlocking=1,
        cudaStreamCaptureMode=SimpleNamespace(cudaStreamCaptureModeThreadLocal=1),
        cudaMemcpyKind=SimpleNamespace(
            cudaMemcpyHostToDevice=("host", "device"),
            cudaMemcpyDeviceToHost=("device", "host"),
            cudaMemcpyDeviceToDevice=("device", "device"),
        ),
        cudaGetDeviceCount=lambda: (gpu.status, None if gpu.status else 1),
        cudaGetLastError=lambda: (Status.cudaSuccess,),
    )
    return module
