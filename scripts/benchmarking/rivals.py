"""The other tools' files, each made from the same PyTorch module and calibration images."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxsim
import torch
from onnxruntime import quantization

from tests.support.paper import PaperPerformer
from vitexport.models.architectures.t2t import TokenPerformer
from vitexport.models.request import Request, Source
from vitexport.models.sources import built_in

_PRODUCTS = ["MatMul", "Gemm"]
_TUNED_ALPHA = 0.15


def pytorch_module(name: str, random_weights: bool, *, as_published: bool = True) -> torch.nn.Module:
    """As published, the performer is the paper's. vitexport's own is already rearranged for speed."""
    module = built_in.load(Request(Source.parse(name), random_weights=random_weights)).module
    for layer in module.modules():
        if as_published and isinstance(layer, TokenPerformer):
            layer.__class__ = PaperPerformer
    return module


def plain_export(module: torch.nn.Module, target: Path, size: tuple[int, int] = (224, 224)) -> None:
    program = torch.onnx.export(module, (torch.zeros(1, 3, *size),), input_names=["input"], verbose=False)
    onnx.save(onnxsim.simplify(program.model_proto)[0], target)


def quantize_dynamic(plain: Path, target: Path) -> None:
    model = _load(plain)
    stacks = {each.name for each in model.graph.initializer if len(each.dims) > 2}  # It fails on these.
    quantization.quantize_dynamic(
        model,
        target,
        op_types_to_quantize=_PRODUCTS,
        nodes_to_exclude=[node.name for node in model.graph.node if stacks.intersection(node.input)],
        per_channel=True,
        reduce_range=saturates(),
    )


def quantize_static(plain: Path, target: Path, images: Iterable[np.ndarray]) -> None:
    """Its defaults give 0% on ViT-B. These are the best settings found."""
    feeds = ({"input": image} for image in images)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    model = _load(plain)
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = [
        node.name for node in model.graph.node if node.op_type in _PRODUCTS and node.input[1] in weights
    ]
    quantization.quantize_static(
        model,
        target,
        Reader(),
        op_types_to_quantize=_PRODUCTS,
        nodes_to_quantize=layers,
        per_channel=True,
        reduce_range=saturates(),
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS},
    )


def quantize_nncf(plain: Path, target: Path, images: list[np.ndarray], *, tuned: bool) -> None:
    import nncf
    import openvino

    advanced = nncf.AdvancedQuantizationParameters()
    if tuned:
        advanced.smooth_quant_alphas.matmul = _TUNED_ALPHA
        advanced.overflow_fix = nncf.OverflowFix.ENABLE if saturates() else nncf.OverflowFix.DISABLE
    model = nncf.quantize(
        openvino.Core().read_model(plain),
        nncf.Dataset(images),
        subset_size=len(images),
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=advanced,
    )
    openvino.save_model(model, target, compress_to_fp16=False)


def product_session(dtype: type, side: int, threads: int) -> onnxruntime.InferenceSession:
    """One square matrix product by a constant. Its input is `input`."""
    is_float = dtype is np.float32
    node = onnx.helper.make_node("MatMul" if is_float else "MatMulInteger", ["input", "weight"], ["output"])
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = onnx.helper.make_graph(
        [node],
        "product",
        [onnx.helper.make_tensor_value_info("input", element, [side, side])],
        [onnx.helper.make_empty_tensor_value_info("output")],
        [
            onnx.numpy_helper.from_array(
                np.full((side, side), 127, np.float32 if is_float else np.int8), "weight"
            )
        ],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    return session(model.SerializeToString(), threads)


def session(model: Path | bytes, threads: int, *, q_dq: bool = False) -> onnxruntime.InferenceSession:
    """With the settings that vitexport's own sessions have."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # This fusion would turn each Q/DQ layer into a float Gemm.
    return onnxruntime.InferenceSession(
        model, options, disabled_optimizers=["MatMulAddFusion"] if q_dq else []
    )


@cache
def saturates() -> bool:
    """Whether this CPU's integer kernels need 7-bit weights to be right, as x86 without VNNI does."""
    (sums,) = product_session(np.uint8, 64, 1).run(None, {"input": np.full((64, 64), 255, np.uint8)})
    return bool(sums.min() != 64 * 255 * 127)


def _load(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantizer transposes Gemm's weights and trips over their old shapes.
    return model
