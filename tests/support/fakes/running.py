"""The fake's runtime, engine and context."""

import json
import math
import threading
import time
import weakref

import numpy as np
import onnxruntime

from tests.support.fakes.building import fails, start
from tests.support.fakes.cuda import ALIGNMENT

_SPELLINGS = {"fp32": "Float", "fp16": "Half", "int8": "Int8", "fp8": "FP8"}
TYPES = {"FLOAT": np.float32, "HALF": np.float16, "UINT8": np.uint8, "INT64": np.int64, "BOOL": np.bool_}


class Runtime:
    __slots__ = ("__weakref__", "_logger")

    def __init__(self, logger):
        self._logger = logger
        start(self._gpu, logger)

    def __del__(self):
        self._gpu.released.append("runtime")

    def deserialize_cuda_engine(self, plan):
        header, _, source = bytes(plan).partition(b"\n")
        if fails(self._gpu, "deserialize", self._logger):
            return None
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        return ICudaEngine(self, json.loads(header), onnxruntime.InferenceSession(source, options))


class IRuntimeConfig:
    __slots__ = ("cuda_graph_strategy",)


class ICudaEngine:
    __slots__ = ("__weakref__", "_gpu", "_header", "_logger", "_major", "_runtime", "_session")

    def __init__(self, runtime, header, session):
        self._gpu, self._logger, self._major = runtime._gpu, runtime._logger, runtime._major
        self._runtime, self._header, self._session = weakref.ref(runtime), header, session

    def __del__(self):
        self._gpu.released.append("engine")
        if self._runtime() is None:
            self._gpu.misuses.append("an engine outlived its runtime")

    @property
    def num_optimization_profiles(self):
        return len(self._header["profiles"]) or 1

    @property
    def num_io_tensors(self):
        return len(self._ends())

    def get_tensor_name(self, index):
        return list(self._ends())[index]

    def get_tensor_dtype(self, name):
        return self._end(name).type.removeprefix("tensor(").rstrip(")").upper().replace("FLOAT16", "HALF")

    def get_tensor_shape(self, name):
        return tuple(side if isinstance(side, int) else -1 for side in self._end(name).shape)

    def create_runtime_config(self):
        self._gpu.require(self._major != 10, "TensorRT 10.3 has no runtime config")
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        self._gpu.calls[getattr(runtime_config, "cuda_graph_strategy", "plain context")] += 1
        return None if fails(self._gpu, "start", self._logger) else IExecutionContext(self)

    def create_engine_inspector(self):
        return None if "inspect" in self._gpu.failing else EngineInspector(self)

    def _ends(self):
        return {each.name: each for each in (*self._session.get_inputs(), *self._session.get_outputs())}

    def _end(self, name):
        return self._ends()[name]


class EngineInspector:
    __slots__ = ("_engine", "execution_context")

    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, form):
        """Made up: three products in the file's precision, and every attention fused but in FP32."""
        header, key = self._engine._header, "Format/Datatype" if self._engine._major == 10 else "Datatype"

        def layer(name, kind, precision):
            inputs = [{key: _SPELLINGS[precision]}]
            return {"Name": name, "LayerType": kind, "Inputs": inputs, "Metadata": f"[ONNX Layer: {name}]"}

        layers = [layer(f"linear_{index}", "gemm", header["precision"]) for index in range(3)]
        layers.append(layer("__myl_CastMeanSub", "kgen", "fp32"))
        if header["precision"] != "fp32":
            layers += [layer("_gemm_mha_v2_myl0", "kgen", header["attention"])] * header["attentions"]
        shown = self._engine._gpu.inspect(layers) if header["detailed"] else [each["Name"] for each in layers]
        return json.dumps({"Layers": shown})


class IExecutionContext:
    __slots__ = (
        "__weakref__",
        "_addresses",
        "_busy",
        "_engine",
        "_gpu",
        "_has_run",
        "_logger",
        "_rows",
        "_shape_changes",
        "_shaped",
        "active_optimization_profile",
    )

    def __init__(self, engine):
        self._gpu, self._logger, self._engine = engine._gpu, engine._logger, weakref.ref(engine)
        self._addresses, self._rows = {}, engine.get_tensor_shape(engine.get_tensor_name(0))[0]
        self._shape_changes, self._has_run, self._busy = 0, False, threading.Lock()
        self.active_optimization_profile, self._shaped = 0, {}

    def __del__(self):
        self._gpu.released.append("context")
        if self._engine() is None:
            self._gpu.misuses.append("a context outlived its engine")

    def set_optimization_profile_async(self, index, handle):
        self._gpu.require(self._gpu.stream(handle).recording is None, "a change of profile during a capture")
        if index >= self._engine().num_optimization_profiles or fails(self._gpu, "switch", self._logger):
            raise RuntimeError("Error in set optimization profile async.")
        self.active_optimization_profile, self._rows, self._addresses = index, -1, {}
        return True

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine()._header["profiles"][self.active_optimization_profile]
        fits = smallest <= shape[0] <= largest and tuple(shape[1:]) == self.get_tensor_shape(name)[1:]
        if not fits or fails(self._gpu, "resize", self._logger):
            return False
        self._shaped[name] = shape[0]
        self._rows, self._has_run, self._shape_changes = shape[0], False, self._shape_changes + 1
        return True

    def get_tensor_shape(self, name):
        return self._rows, *self._engine().get_tensor_shape(name)[1:]

    def set_tensor_address(self, name, address):
        self._gpu.require(address % ALIGNMENT == 0, "an address that is not aligned")
        self._addresses[name] = address
        return not fails(self._gpu, "bind", self._logger)

    def execute_async_v3(self, handle):
        gpu, stream = self._gpu, self._gpu.stream(handle)
        gpu.require(
            len(self._addresses) == self._engine().num_io_tensors and self._rows > 0,
            "run before its addresses and shape are set",
        )
        inputs = self._engine()._session.get_inputs() if self._engine()._header["profiles"] else ()
        gpu.require(
            all(self._shaped.get(each.name) == self._rows for each in inputs), "an input's shape is stale"
        )
        gpu.require(self._busy.acquire(blocking=False), "one context on two threads")
        time.sleep(0)  # The real call lets other threads run.
        self._busy.release()
        gpu.calls["execute_async_v3"] += 1
        gpu.profiles_run.append((self._rows, self.active_optimization_profile))
        if stream.recording is not None:
            gpu.require(self._has_run, "captured before a plain run at this shape")
            stream.invalidated = "capture" in gpu.failing or "end a capture" in gpu.failing
            if fails(gpu, "capture", self._logger):
                return False
            if "record" in gpu.failing:
                return True
        if fails(gpu, "execute", self._logger):
            return False
        self._has_run = True
        gpu.enqueue(handle, _kernel(gpu, weakref.ref(self), dict(self._addresses), self._shape_changes))
        return True


def _kernel(gpu, owner, addresses, shape_changes):
    def tensor(context, name):
        shape = context.get_tensor_shape(name)
        dtype = np.dtype(TYPES[context._engine().get_tensor_dtype(name)])
        size = math.prod(shape) * dtype.itemsize
        return gpu.view(addresses[name], "device", size)[:size].view(dtype).reshape(shape)

    def compute():
        context = owner()
        gpu.require(context is not None, "work outlived its context")
        gpu.require(context._shape_changes == shape_changes, "a graph from before the shape changed")
        session = context._engine()._session
        outputs = session.run(None, {each.name: tensor(context, each.name) for each in session.get_inputs()})
        for each, values in zip(session.get_outputs(), outputs, strict=True):
            tensor(context, each.name)[...] = gpu.spoil(values)

    return compute
