"""ONNX files on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from vitexport.bundle import FP32, Bundle, Graph, Variant, weights_name
from vitexport.errors import GateError, first_line
from vitexport.graph import opsets

EXTERNAL_ABOVE_BYTES = 1900 << 20
"""Protobuf stops at 2 GiB."""
_SMALL_BYTES = 1024
"""Up to this, a constant stays in its graph's file, where shape inference needs it."""
_ALIGNMENT = 64


def load(path: Path) -> ir.Model:
    """In the opset that the passes work in."""
    return opsets.raised(ir.load(path))


def load_fp32(bundle: Bundle, graph: Graph | None = None, variant: Variant = FP32) -> ir.Model:
    """What that variant of a graph is made from. By default it is the bundle's first graph."""
    return load(bundle.file((graph or bundle.manifest.graph).onnx(replace(variant, precision="fp32"))))


def needs_external_data(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > EXTERNAL_ABOVE_BYTES


def save(model: ir.Model, path: Path, *, external: bool = False) -> Path:
    """One file where that is possible. `external` puts the weights beside it anyway, in less memory.

    Returns where such weights are.
    """
    data = path.with_name(weights_name(path.name))
    data.unlink(missing_ok=True)
    if external or needs_external_data(model):
        ir.save(model, path, external_data=data.name, size_threshold_bytes=_SMALL_BYTES)
    else:
        # Weights that were read from beside another file must not keep pointing there.
        ir.save(ir.external_data.load_to_model(model), path)
    return data


def save_sharing(model: ir.Model, path: Path, data: Path, others: Sequence[Path]) -> None:
    """With its weights in `data`, to which only those are added that the `others` have not put there."""
    tensors = (tensor for each in others for _, tensor in _weights(ir.load(each)))
    stored = {each.offset: each for each in tensors if isinstance(each, ir.ExternalTensor)}
    offsets = {_digest(each): offset for offset, each in stored.items()}
    model, whole = model.clone(), hashlib.sha256()
    with data.open("ab" if others else "wb") as file:
        for value, tensor in _weights(model):
            whole.update(digest := _digest(tensor))
            if digest not in offsets:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[digest] = file.tell()
                file.write(tensor.tobytes())
            value.const_value = ir.ExternalTensor(
                data.name,
                offsets[digest],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=str(value.name),
            )
    # An engine knows its source by this file's hash, which must therefore change with the weights.
    model.metadata_props["weights_sha256"] = whole.hexdigest()
    ir.save(model, path)


def _weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for value in model.graph.initializers.values():
        if value.const_value is not None and value.const_value.nbytes > _SMALL_BYTES:
            yield value, value.const_value


def _digest(tensor: ir.TensorProtocol) -> bytes:
    return hashlib.sha256(tensor.tobytes()).digest()


def validate(path: Path) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise GateError(
            f"{path.name} is not valid ONNX: {first_line(error)}.",
            "This is a fault in vitexport: please report it.",
        ) from error
