"""Making a graph say to TensorRT's parser what it says in ONNX, and naming what cannot be said to it.

Either is done on the workstation, so that it is not found out on the board.
"""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import constant, dims, operand, optional
from vitexport.importers import Importer, respell
from vitexport.targets import OLDEST

_RESIZED_AXES = {"linear": 3, "cubic": 2}
"""How many of the last axes may change their size."""


def respell_attributes(model: ir.Model) -> int:
    """In place, and last, since other tools fill in and drop defaults. Returns how many it changed."""
    changed = 0
    for node in model.graph.all_nodes():
        if node.domain or (importer := OLDEST.importers.get(node.op_type)) is None:
            continue
        changes: dict[str, object] = {**respell(importer.spellings, _stated(node))}
        if node.op_type == "Conv" and "kernel_shape" not in node.attributes and dims(operand(node, 1)):
            # It does not take the shape from a kernel that is computed, as a quantized one is.
            changes["kernel_shape"] = dims(operand(node, 1))[2:]
        for name, value in changes.items():
            node.attributes.pop(name, None)
            if value is not None:
                node.attributes.add(ir.convenience.convert_attribute(name, value))  # type: ignore[arg-type]
        changed += len(changes)
    return changed


def misread_in_newest_opset(model: ir.Model) -> str | None:
    """What the parser knows only by the name that it had in earlier opsets."""
    for node in model.graph.all_nodes():
        if importer := OLDEST.importers.get(node.op_type):
            for name in respell(importer.old_names, _stated(node)):
                return f"{node.op_type} with {name}={node.attributes[name].value}"
    return None


def not_in_tensorrt(model: ir.Model) -> list[str]:
    """What it would refuse, or build as something else: each once, with the first layer that uses it."""
    found: dict[str, str] = {}
    for node in model.graph.all_nodes():
        if (importer := OLDEST.importers.get(node.op_type)) is None:
            found.setdefault(node.op_type, editing.layer_of(node))
        elif how := _past_importer(node, importer) or _past_limits(node):
            found.setdefault(f"{node.op_type} {how}", editing.layer_of(node))
    return [f"{what} (in {layer})" for what, layer in found.items()]


def _stated(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _past_importer(node: ir.Node, importer: Importer) -> str | None:
    for slot in importer.operands:
        if (value := optional(node, slot)) and value.dtype and value.dtype.name not in importer.types:
            return f"of {value.dtype.name.lower()}"
    for value in node.outputs:
        if value.dtype and value.dtype.name not in importer.gives:
            return f"to {value.dtype.name.lower()}"
    for name, stated in _stated(node).items():
        values = stated if isinstance(stated, list | tuple) else [stated]
        if name in importer.attributes and not set(values) <= set(importer.attributes[name]):
            return f"with {name}={','.join(map(str, values))}"
    if any((value := optional(node, slot)) and not editing.is_constant(value) for slot in importer.constants):
        return "with a computed argument"
    if len(node.outputs) > 1 and not importer.has_further_outputs:
        return "with a second output"
    return None


def _past_limits(node: ir.Node) -> str | None:
    if any(len(dims(value)) > OLDEST.most_axes for value in node.outputs):
        return f"of more than {OLDEST.most_axes} axes"
    match node.op_type:
        case "GridSample" if len(dims(operand(node))) != 4:
            return "in other than two dimensions"
        case "TopK" if (k := constant(operand(node, 1))) is not None and k.max() > OLDEST.largest_top_k:
            return f"of more than {OLDEST.largest_top_k}"
        case "Pad" if (pads := constant(operand(node, 1))) is not None and pads.min() < 0:
            return "that crops"
        case "Einsum" if (equation := node.attributes["equation"].as_string()) != equation.lower():
            return "with capital letters"
        case "If" if _shapes(node, "then_branch") != _shapes(node, "else_branch"):
            return "whose branches differ in shape"
        case "QuantizeLinear" | "DequantizeLinear":
            return _quantizer_fault(node)
        case "Resize":
            return _resize_fault(node)
    return None


def _shapes(node: ir.Node, branch: str) -> list[list[editing.Dim]]:
    return [dims(value) for value in node.attributes[branch].as_graph().outputs]


def _quantizer_fault(node: ir.Node) -> str | None:
    if (zero := constant(optional(node, 2))) is not None and zero.any():
        return "with a zero point"
    if "axis" not in node.attributes and editing.count(dims(operand(node, 1))) > 1:
        return "by channel with no axis"  # It takes axis 0, and ONNX axis 1.
    return None


def _resize_fault(node: ir.Node) -> str | None:
    before, after = dims(operand(node)), dims(node.outputs[0])
    mode, scales = str(node.attributes.get_string("mode", "nearest")), constant(optional(node, 2))
    fixed = max(len(before) - _RESIZED_AXES.get(mode, len(before)), 0)
    sides = zip(before[:fixed], after, strict=False)
    if any(old != new for old, new in sides if not editing.unknown([old, new])):
        return f"with mode={mode} on a leading axis"
    if scales is None or node.attributes.get_string("coordinate_transformation_mode") == "align_corners":
        return None
    # It places its samples by the ratio of the two sizes, and ONNX by the scale itself.
    axes = node.attributes.get_ints("axes") or range(len(before))
    sizes = [editing.count([before[axis]]) * scale for axis, scale in zip(axes, scales, strict=False)]
    return None if np.allclose(sizes, np.round(sizes)) else "by a scale that gives no whole size"
