"""ONNX files on disk."""

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from vitexport.bundle.reading import Bundle
from vitexport.bundle.variants import FP32, Variant, weights_name
from vitexport.errors import GateError, first_line
from vitexport.graph import opsets

EXTERNAL_ABOVE_BYTES = 1900 << 20
"""Protobuf stops at 2 GiB."""


def load(path: Path) -> ir.Model:
    """In the opset that the passes work in."""
    return opsets.raised(ir.load(path))


def load_fp32(bundle: Bundle, part: Variant = FP32) -> ir.Model:
    """The graph that a part is made from."""
    return load(bundle.file(replace(part, precision="fp32").onnx))


def needs_external_data(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > EXTERNAL_ABOVE_BYTES


def save(model: ir.Model, path: Path, *, external: bool = False) -> None:
    """One file where that is possible. `external` puts the weights beside it anyway, in less memory."""
    data = path.with_name(weights_name(path.name))
    data.unlink(missing_ok=True)
    if external or needs_external_data(model):
        ir.save(model, path, external_data=data.name, size_threshold_bytes=1024)
    else:
        # Weights that were read from beside another file must not keep pointing there.
        ir.save(ir.external_data.load_to_model(model), path)


def validate(path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise GateError(
            f"{path.name} is not valid ONNX: {first_line(error)}.",
            "This is a fault in vitexport: please report it.",
        ) from error
