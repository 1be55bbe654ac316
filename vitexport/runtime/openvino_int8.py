"""ONNX Runtime's integer operators, in the terms from which OpenVINO makes its own integer kernels.

Its own reading of QLinearConv puts the weight's scales on the wrong axis, and fails or runs in float.
"""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray


def conversions() -> list[Any]:
    """Extensions for the Core that reads int8-cpu.onnx."""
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
