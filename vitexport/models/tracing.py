"""PyTorch to ONNX, through torch.export."""

import ast
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from onnx import defs
from onnxscript import values
from torch import nn

from vitexport.errors import InputError, first_line

OPSET = 20
"""The newest that TensorRT 10.3 parses."""
IR_VERSION = 9

_OUR_OPSET = values.Opset("vitexport", 1)
_UNFOLD = values.Op(
    _OUR_OPSET,
    "Unfold",
    defs.OpSchema(
        "Unfold",
        _OUR_OPSET.domain,
        _OUR_OPSET.version,
        inputs=[defs.OpSchema.FormalParameter("images", "T")],
        outputs=[defs.OpSchema.FormalParameter("columns", "T")],
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=[
            defs.OpSchema.Attribute(name, defs.OpSchema.AttrType.INTS)
            for name in ("kernel", "dilations", "pads", "strides")
        ],
    ),
)


def trace(module: nn.Module, input_shape: Sequence[int]) -> ir.Model:
    """The module as it is written, but for Unfold, which stays one node for the rewrites to find."""
    try:
        with _quiet():
            program = torch.onnx.export(
                torch.export.export(module, (torch.zeros(*input_shape),), strict=False),
                input_names=["input"],
                output_names=["logits"],
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.im2col.default: _unfold},
                # Its optimizer takes the performer's `+ 1e-8` for `+ 0` and removes it.
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # Tracing runs the user's code, which can raise anything.
        raise InputError(
            f"{type(module).__name__} cannot be traced: {first_line(error.__cause__ or error)}.",
            "Its forward pass must work under torch.export: no branching on tensor values.",
        ) from error
    assert program is not None
    model = program.model
    model.ir_version = IR_VERSION
    model.opset_imports[_OUR_OPSET.domain] = _OUR_OPSET.version
    _name_after_modules(model)
    return model


def _unfold(
    self: ir.Value,
    kernel_size: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> ir.Value:
    def pair(sides: Sequence[int]) -> list[int]:
        return [sides[0], sides[-1]]

    return _UNFOLD(
        self, kernel=pair(kernel_size), dilations=pair(dilation), pads=pair(padding), strides=pair(stride)
    )


def _name_after_modules(model: ir.Model) -> None:
    """`blocks.9.mlp.fc2/MatMul_431` in place of `node_MatMul_431`, in profiles and in our reports."""
    for index, node in enumerate(model.graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2] if len(scopes) > 1 else ""
        node.name = f"{module or 'model'}/{node.op_type}_{index}"
        # The rest holds stack traces, with the paths of the exporting machine.
        node.metadata_props.clear()
    model.graph.metadata_props.clear()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, and prints a whole graph when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
