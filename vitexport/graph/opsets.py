"""`opset`: every pass works in the newest opset, and a file is written in an older one and read back from it.

ONNX's own converter lacks Gelu, Split and GridSample on the way down, and stops at 2 GB.
"""

import math

import onnx_ir as ir
from onnx import defs
from onnx_ir.passes import common

from vitexport.errors import InputError, opt
from vitexport.graph import editing, gelu
from vitexport.graph.editing import Emitter, constant, dims, operand, optional
from vitexport.targets import OLDEST

_AXES_AS_INPUT = 18
_SAMPLING_BEFORE_20 = {"linear": "bilinear", "cubic": "bicubic"}


def lowered(model: ir.Model, opset: int) -> ir.Model:
    """A copy that shares the weights, unless there is nothing to change."""
    if opset == model.opset_imports[""]:
        return model
    model = model.clone()
    for node in list(model.graph):
        if node.op_type == "Gelu" and not node.domain:
            _spell_out(node)
            continue
        if node.op_type == "GridSample":
            _rename_mode(node, _SAMPLING_BEFORE_20)
        is_early = opset < _AXES_AS_INPUT
        if is_early and _is_reduction(node) and (axes := constant(optional(node, 1))) is not None:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
            node.resize_inputs(1)
        if node.op_type == "Split" and is_early and "num_outputs" in node.attributes:
            del node.attributes["num_outputs"]
            axis = node.attributes.get_int("axis", 0)
            sizes = [editing.count([dims(each)[axis]]) for each in node.outputs if dims(each)]
            if len(set(sizes)) > 1:  # Without sizes, the parts are equal.
                editing.set_operand(node, 1, Emitter(node).integers(*sizes))
        if not node.domain:
            _fit_to_schema(node, opset)
    model.opset_imports[""] = opset
    common.RemoveUnusedNodesPass()(model)
    return model


def raised(model: ir.Model) -> ir.Model:
    """In place, it undoes `lowered`."""
    if model.opset_imports.get("", OLDEST.opset) >= OLDEST.opset:
        return model
    for node in list(model.graph):
        if node.op_type == "GridSample":
            _rename_mode(node, {old: new for new, old in _SAMPLING_BEFORE_20.items()})
        elif _is_reduction(node) and (axes := node.attributes.pop("axes", None)):
            editing.set_operand(node, 1, Emitter(node).integers(*axes.as_ints()))
        elif node.op_type == "Split" and optional(node, 1) is None:
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
        elif node.op_type in ("Erf", "Tanh"):
            gelu.fuse_gelu(node)
    model.opset_imports[""] = OLDEST.opset
    editing.tidy(model)
    return model


def _is_reduction(node: ir.Node) -> bool:
    """ReduceSum has taken its axes as an input since opset 13."""
    return node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"


def _rename_mode(node: ir.Node, names: dict[str, str]) -> None:
    if (mode := node.attributes.get_string("mode")) in names:
        node.attributes["mode"] = ir.AttrString("mode", names[str(mode)])


def _spell_out(node: ir.Node) -> None:
    x, emit = operand(node), Emitter(node)
    dtype = (x.dtype or editing.FP32).numpy()

    def op(kind: str, *inputs: ir.Value | float) -> ir.Value:
        values = (it if isinstance(it, ir.Value) else emit.constant(it, "gelu", dtype) for it in inputs)
        result = emit.op(kind, *values)
        result.type, result.shape = x.type, x.shape
        return result

    if node.attributes.get_string("approximate") == "tanh":
        curve = op("Tanh", op("Mul", op("Add", x, op("Mul", op("Pow", x, 3), gelu.CUBIC)), gelu.SLOPE))
    else:
        curve = op("Erf", op("Div", x, math.sqrt(2)))
    editing.take_over(node.outputs[0], op("Mul", op("Mul", x, op("Add", curve, 1)), 0.5))


def _fit_to_schema(node: ir.Node, opset: int) -> None:
    """Attributes that came later are dropped, if they only state their defaults."""
    lacking = InputError(
        f"Opset {opset} lacks this model's {node.op_type}, at {node.name}.", f"Use a later {opt.opset}."
    )
    if not defs.has(node.op_type, opset):
        raise lacking
    old, new = (defs.get_schema(node.op_type, each) for each in (opset, OLDEST.opset))
    for name in node.attributes.keys() - old.attributes.keys():
        default, value = new.attributes[name].default_value, node.attributes.pop(name).value
        if not default.type or ir.serde.deserialize_attribute(default).value != value:
            raise lacking
    if any(each is not None for each in node.inputs[old.max_input :]):
        raise lacking
