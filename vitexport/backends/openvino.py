"""OpenVINO on the CPU, from the same files as ONNX Runtime."""

import threading
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitexport.backends.runner import Feeds, Runner, RunSpec
from vitexport.bundle import INT8, Bundle, Graph
from vitexport.errors import MachineError, opt, warn
from vitexport.extras import require

_LONGEST_REASON = 160


class OpenVinoRunner(Runner):
    where = "OpenVINO on the CPU"

    def __init__(
        self, graph: Graph, spec: RunSpec, path: Path, int8_layers: int = 1, *, bfloat16: bool = False
    ) -> None:
        """With `bfloat16`, that is the type of all that is not INT8. The CPU must have it."""
        super().__init__(graph, spec, path)
        if bfloat16:
            self.bfloat16, self.note = True, " with bfloat16 between the INT8 layers"
        openvino = require("openvino", extra="openvino")
        try:
            compiled = compile_model(openvino, path, spec.threads, bfloat16)
        except RuntimeError as error:
            raise MachineError(
                f"OpenVINO cannot load {path.name}: {_reason(error)}.",
                f"Use {opt.backend('cpu')}, or another {opt.precision}. A newer OpenVINO may help.",
            ) from error
        ends = zip((*graph.inputs, *graph.outputs), (*compiled.inputs, *compiled.outputs), strict=False)
        self._require_shapes({each.name: _sides(end) for each, end in ends if each.name in end.names})
        if spec.precision == "int8":
            _require_integer_kernels(compiled, int8_layers)
        self._request = compiled.create_infer_request()
        self._lock = threading.Lock()

    @classmethod
    def open(cls, bundle: Bundle, graph: Graph, spec: RunSpec) -> Runner:
        made = bundle.manifest.quantization
        layers = made.int8_layers_by_graph.get(graph.name, made.int8_layers) if made else ()
        is_gated = bool(made and made.bfloat16) and spec.variant == INT8 and not graph.stays_fp32
        path = bundle.file(spec.onnx(graph))
        return cls(graph, spec, path, len(layers), bfloat16=is_gated and has_bfloat16())

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        if self.graph.outputs[-1].updates:
            return self._infer_in_place(feeds)
        with self._lock:
            found = self._request.infer([feeds[each.name] for each in self.graph.inputs]).to_tuple()
        return {each.name: values for each, values in zip(self.graph.outputs, found, strict=True)}

    def close(self) -> None:
        self._request = None

    def _infer_in_place(self, feeds: Feeds) -> dict[str, Any]:
        """It works on our own arrays, so the state is not copied in and out."""
        shared = partial(require("openvino", extra="openvino").Tensor, shared_memory=True)
        inputs = {name: np.require(np.asarray(each), None, ["C", "W"]) for name, each in feeds.items()}
        outputs = {
            it.name: inputs[it.updates]
            if it.updates and it.updates in inputs
            else np.empty(it.shape, it.dtype)
            for it in self.graph.outputs
        }
        with self._lock:
            for name, values in (inputs | outputs).items():
                self._request.set_tensor(name, shared(values))
            self._request.start_async()
            self._request.wait()
        return outputs


RUNNER = OpenVinoRunner


def _sides(end: Any) -> list[int | None]:
    return [side.get_length() if side.is_static else None for side in end.partial_shape]


def has_openvino() -> bool:
    return find_spec("openvino") is not None


def has_bfloat16() -> bool:
    """Whether this CPU has instructions for it. OpenVINO would emulate them, slowly."""
    return "BF16" in core(require("openvino", extra="openvino")).get_property(
        "CPU", "OPTIMIZATION_CAPABILITIES"
    )


def compile_model(openvino: ModuleType, path: Path, threads: int | None, bfloat16: bool = False) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it computes FP32 in bfloat16 or FP16 wherever the CPU can, and rounds inputs to 8 bits.
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        # Pinning would keep the caller's own thread on one core, and decoding with it.
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": threads or 0,
    }
    model = core(openvino).read_model(str(path))
    restore_heads(model)
    return core(openvino).compile_model(model, "CPU", settings)


def restore_heads(model: Any) -> int:
    """Undoes `stride_heads`, whose Transposes OpenVINO's fused attention cannot take in. It counts them."""
    ops, count = import_module("openvino.opset13"), 0
    for node in model.get_ops():
        if node.get_type_name() != "Transpose" or not node.input_value(0).partial_shape.is_static:
            continue
        (tokens, *rest), order = node.input_value(0).shape, node.input_value(1).get_node()
        perm = order.get_data().tolist() if order.get_type_name() == "Constant" else None
        if perm in ([1, 2, 0, 3], [1, 2, 3, 0]) and rest[0] == 1:
            heads = ops.transpose(
                ops.reshape(node.input_value(0), [1, tokens, *rest[1:]], False), [0, 2, 1, 3]
            )
            node.output(0).replace((heads if perm[-1] == 3 else ops.transpose(heads, [0, 1, 3, 2])).output(0))
            count += 1
    return count


@cache
def core(openvino: ModuleType) -> Any:
    """Only one. Each installs a signal stack, and if two are freed out of order, the next signal crashes."""
    only = openvino.Core()
    only.add_extension(conversions())
    return only


def count_integer_kernels(compiled: Any) -> int:
    kernels = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    return sum(
        kernel["layerType"].value in ("FullyConnected", "MatMul", "Convolution")
        and kernel["runtimePrecision"].value in ("i8", "u8")
        for kernel in kernels
    )


def _require_integer_kernels(compiled: Any, layers: int) -> None:
    """OpenVINO falls back to float kernels without a word."""
    running = count_integer_kernels(compiled)
    if layers and not running:
        raise MachineError(
            "OpenVINO would run this model's INT8 in float here.",
            f"Use {opt.backend('cpu')}, or {opt.precision('fp32')}.",
        )
    if running < layers:
        warn(f"OpenVINO runs only {running} of the {layers} INT8 layers in integers here.")


def _reason(error: RuntimeError) -> str:
    """Its messages begin with a line for each source file that they passed through."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    told = (line for line in lines if not line.startswith(("Exception from", "Check '")))
    return shorten(next(told, "no reason is given"), _LONGEST_REASON).rstrip(".:")


def conversions() -> list[Any]:
    """ONNX Runtime's integer operators, in the terms from which OpenVINO makes its own integer kernels.

    Its own reading of QLinearConv puts the weight's scales on the wrong axis, and fails or runs in float.
    """
    extension = import_module("openvino.frontend.onnx").ConversionExtension
    return [extension("QLinearConv", partial(_convolve, import_module("openvino.opset13")))]


def _convolve(ops: ModuleType, node: Any) -> list[Any]:
    scale, zero, levels, weight_scale, _, out_scale, out_zero, bias = (
        _constant(node, slot) for slot in range(1, 9)
    )
    maps = ops.multiply(
        ops.subtract(ops.convert(node.get_input(0), "f32"), ops.convert(ops.constant(zero), "f32")), scale
    )
    weight = ops.multiply(ops.convert(ops.constant(levels), "f32"), weight_scale.reshape(-1, 1, 1, 1))
    strides, dilations = (node.get_attribute(name, [1, 1]) for name in ("strides", "dilations"))
    pads = node.get_attribute("pads", [0, 0, 0, 0])
    sums = ops.convolution(maps, weight, strides, pads[:2], pads[2:], dilations)
    biased = ops.add(sums, (bias * scale * weight_scale).astype(np.float32).reshape(1, -1, 1, 1))
    low, high = (np.float32((level - int(out_zero)) * out_scale) for level in (0, 255))
    rounded = ops.fake_quantize(biased, low, high, np.float32(0), np.float32(255), 256)
    return [ops.convert(rounded, "u8").output(0)]


def _constant(node: Any, slot: int) -> NDArray[Any]:
    return np.array(node.get_input(slot).get_node().get_data())
