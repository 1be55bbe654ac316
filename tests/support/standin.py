"""A stand-in for a GPU, the CUDA runtime and TensorRT 10 and 11. It is no evidence about real hardware.

It moves real bytes, queues work until the stream is synchronized, computes through ONNX Runtime, and
refuses freed memory and copies in the wrong direction.
"""

import ctypes
import enum
import struct
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnxruntime


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35


class Gpu:
    """The knobs, and what happened."""

    def __init__(self):
        self.capability, self.driver, self.status = (8, 7), 12060, Status.cudaSuccess
        self.memory, self.streams = {}, {}
        self.failing = set()
        self.spoil = lambda logits: logits
        self.caches_offered, self.cleared_flags = [], []
        self.during_build = lambda: None

    def view(self, address, kind):
        found, buffer = self.memory[address]
        assert found == kind
        return buffer


def install(monkeypatch, version="10.3.0"):
    gpu = Gpu()
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", cuda_module(gpu))
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_module(gpu, version))
    return gpu


def cuda_module(gpu):
    ok = Status.cudaSuccess

    def allocate(kind, size):
        if "allocate" in gpu.failing and gpu.memory:
            return Status.cudaErrorMemoryAllocation, None
        buffer = np.full(size, 0xFF, np.uint8)
        gpu.memory[buffer.ctypes.data] = kind, buffer
        return ok, buffer.ctypes.data

    def free(kind, address):
        gpu.view(address, kind)
        del gpu.memory[address]
        return (ok,)

    def copy(target, source, size, direction, stream):
        assert len(gpu.view(source, direction[0])) == len(gpu.view(target, direction[1])) >= size
        gpu.streams[stream].append(lambda: ctypes.memmove(target, source, size))
        return (ok,)

    def create_stream():
        handle = max(gpu.streams, default=0) + 1
        gpu.streams[handle] = []
        return ok, handle

    def synchronize(stream):
        while gpu.streams[stream]:
            gpu.streams[stream].pop(0)()
        return (ok,)

    def destroy_stream(stream):
        assert gpu.streams.pop(stream) == []
        return (ok,)

    def properties(_):
        return ok, SimpleNamespace(name=b"Stand-in GPU", major=gpu.capability[0], minor=gpu.capability[1])

    module = ModuleType("cuda.bindings.runtime")
    vars(module).update(
        cudaError_t=Status,
        cudaMemcpyKind=SimpleNamespace(
            cudaMemcpyHostToDevice=("host", "device"), cudaMemcpyDeviceToHost=("device", "host")
        ),
        cudaGetDeviceCount=lambda: (gpu.status, 1),
        cudaDriverGetVersion=lambda: (ok, gpu.driver),
        cudaGetDeviceProperties=properties,
        cudaMalloc=lambda size: allocate("device", size),
        cudaMallocHost=lambda size: allocate("host", size),
        cudaFree=lambda address: free("device", address),
        cudaFreeHost=lambda address: free("host", address),
        cudaMemcpyAsync=copy,
        cudaStreamCreate=create_stream,
        cudaStreamSynchronize=synchronize,
        cudaStreamDestroy=destroy_stream,
    )
    return module


def tensorrt_module(gpu, version):
    strongly_typed = 1 if version.startswith("10.") else 0

    def fails(step, logger):
        if step in gpu.failing:
            logger.log(1, f"stand-in refuses to {step}")
        return step in gpu.failing

    class ILogger:
        Severity = SimpleNamespace(ERROR=1)

    class Config:
        cache = progress_monitor = None
        profile = ()

        def add_optimization_profile(self, profile):
            self.profile = profile.shapes
            return 0

        def clear_flag(self, flag):
            gpu.cleared_flags.append(flag)

        def create_timing_cache(self, blob):
            gpu.caches_offered.append(blob)
            return SimpleNamespace(blob=blob, serialize=lambda: b"timed")

        def set_timing_cache(self, cache, ignore_mismatch):
            self.cache = cache if cache.blob in (b"", b"timed") or ignore_mismatch else None
            return self.cache is not None

        def get_timing_cache(self):
            return self.cache

    class Profile:
        def set_shape(self, name, smallest, usual, largest):
            assert name == "input" and smallest <= usual <= largest and smallest[1:] == largest[1:]
            self.shapes = smallest[0], largest[0]

    class Builder:
        def __init__(self, logger):
            self.logger = logger

        def create_network(self, flags):
            assert flags == 1 << strongly_typed
            return SimpleNamespace()

        def create_optimization_profile(self):
            return Profile()

        def create_builder_config(self):
            return Config()

        def build_serialized_network(self, network, config):
            config.progress_monitor.phase_start("build", None, 2)
            gpu.during_build()
            if not config.progress_monitor.step_complete("build", 0) or fails("build", self.logger):
                return None
            config.progress_monitor.phase_finish("build")
            return struct.pack("ii", *(config.profile or (0, 0))) + network.source

    class OnnxParser:
        num_errors = 1

        def __init__(self, network, logger):
            self.network = network

        def parse_from_file(self, path):
            self.network.source = Path(path).read_bytes()
            return "parse" not in gpu.failing

        def get_error(self, index):
            return "stand-in refuses to parse"

    class Context:
        def __init__(self, session, profile, logger):
            self.session, self.profile, self.logger, self.addresses = session, profile, logger, {}
            self.shape = session.get_inputs()[0].shape

        def set_input_shape(self, name, shape):
            self.shape = list(shape)
            return self.profile[0] <= shape[0] <= self.profile[1]

        def set_tensor_address(self, name, address):
            self.addresses[name] = address
            return not fails("bind", self.logger)

        def execute_async_v3(self, stream):
            def compute():
                source, target = (gpu.view(self.addresses[name], "device") for name in ("input", "logits"))
                dtype = np.uint8 if "uint8" in self.session.get_inputs()[0].type else np.float32
                batch = source.view(dtype)[: np.prod(shape)].reshape(shape)
                outputs = gpu.spoil(self.session.run(None, {"input": batch})[0]).ravel()
                target.view(np.float32)[: len(outputs)] = outputs

            shape = self.shape
            if fails("execute", self.logger) or not isinstance(shape[0], int):
                return False
            gpu.streams[stream].append(compute)
            return True

    class Runtime:
        def __init__(self, logger):
            self.logger = logger

        def deserialize_cuda_engine(self, plan):
            if fails("deserialize", self.logger):
                return None
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 3
            session = onnxruntime.InferenceSession(plan[8:], options)
            profile = struct.unpack("ii", plan[:8])
            return SimpleNamespace(
                create_execution_context=lambda: (
                    None if fails("start", self.logger) else Context(session, profile, self.logger)
                )
            )

    module = ModuleType("tensorrt")
    vars(module).update(
        __version__=version,
        ILogger=ILogger,
        IProgressMonitor=type("IProgressMonitor", (), {}),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=strongly_typed),
        BuilderFlag=SimpleNamespace(TF32="TF32"),
        Builder=Builder,
        OnnxParser=OnnxParser,
        Runtime=Runtime,
    )
    return module
