"""Names in a traced graph that mean something to the model's author."""

import ast
import re

import onnx_ir as ir

from vitexport.models.outputs import WRAPPED


def name_after_modules(model: ir.Model) -> None:
    """`blocks.9.mlp.fc2/MatMul_431` in place of `node_MatMul_431`, in profiles and in our reports."""
    for index, node in enumerate(model.graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = _owner_of_weight(node) or (scopes[-2] if len(scopes) > 1 else "")
        module = re.sub(rf"^({WRAPPED}(\.|$)|_empty_nn_module.*)", "", module).replace("/", "_")
        node.name = f"{module or 'model'}/{node.op_type}_{index}"
        # The rest holds stack traces, with the paths of the exporting machine.
        node.metadata_props.clear()
    model.graph.metadata_props.clear()


def name_the_batch(model: ir.Model) -> None:
    """`batch` and `64*batch` in place of `s77` and `64*s77`."""
    symbol = re.compile(rf"\b{re.escape(str((model.graph.inputs[0].shape or [])[0]))}\b")
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None and value.shape.is_dynamic():
            sides = (
                side if isinstance(side, int) else side.value and symbol.sub("batch", side.value)
                for side in value.shape
            )
            value.shape = ir.Shape(sides)


def _owner_of_weight(node: ir.Node) -> str | None:
    """For a layer that its parent calls as a function, as nn.MultiheadAttention does both of its own."""
    weight = node.inputs[1] if node.op_type in ("MatMul", "Gemm") else None
    if weight is not None and (source := weight.producer()) and source.op_type == "Transpose":
        weight = source.inputs[0]
    found = re.fullmatch("(.+)[._]weight", weight.name or "") if weight and weight.is_initializer() else None
    return found[1] if found else None
