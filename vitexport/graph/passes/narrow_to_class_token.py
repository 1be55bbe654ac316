"""Only the class token leaves the last block, so most of that block needs one row, not hundreds.

The final pick of leading rows is moved up through every operator that treats tokens separately. It
stops where all tokens are needed: at the last attention's keys and values.
"""

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, dims, operand

Use = tuple[ir.Node, int]
Axes = dict[int, int]
"""For each input slot that holds tokens, the axis on which it does."""


def narrow_to_class_token(model: ir.Model) -> int:
    """Returns the number of operators that now compute fewer rows. A model may have several picks."""
    narrowed = 0
    for node in list(reversed(model.graph)):
        for value in node.outputs:
            picks = [_leading_rows(use.node) if use.idx == 0 else None for use in value.uses()]
            axes = {pick and pick[0] for pick in picks}
            if len(axes) == 1 and None not in axes and not value.is_graph_output():
                axis, rows = max(pick for pick in picks if pick)
                if rows < _product([dims(value)[axis]]):
                    narrowed += _narrow(model, value, axis, rows)
    return narrowed


def _leading_rows(node: ir.Node) -> tuple[int, int] | None:
    """The axis, and how many of its first rows suffice, for a node that picks rows by constant indices."""
    if node.op_type not in ("Gather", "Slice") or not (rank := len(dims(operand(node)))):
        return None
    match node.op_type, editing.arguments(node):
        case "Gather", [rows] if rows is not None and np.size(rows) and np.min(rows) >= 0:
            axis = node.attributes.get_int("axis", 0) % rank
            return (axis, int(np.max(rows)) + 1) if axis > 0 else None
        case "Slice", [[start], [end], [axis]] | [[start], [end], [axis], [1]] if 0 <= start < end:
            return (axis % rank, end) if 0 < axis % rank < rank - 1 else None
    return None


def _narrow(model: ir.Model, picked: ir.Value, axis: int, rows: int) -> int:
    wanted: dict[Use, int] = {(use.node, use.idx): axis for use in picked.uses()}
    narrowed: dict[ir.Node, int] = {}
    for node in reversed(model.graph):
        output = node.outputs[0]
        asked = {wanted.get((use.node, use.idx)) for use in output.uses()}
        if len(node.outputs) > 1 or len(asked) != 1 or output.is_graph_output():
            continue
        if (axis_out := asked.pop()) is not None and (inputs := _token_axes(node, axis_out)) is not None:
            narrowed[node] = axis_out
            wanted.update({(node, slot): axis_in for slot, axis_in in inputs.items()})

    for node, axis_out in narrowed.items():
        emit = Emitter(node)
        for slot, value in enumerate(node.inputs):
            if value is not None and (node, slot) in wanted and value.producer() not in narrowed:
                bounds = (emit.integers(bound) for bound in (0, rows, wanted[node, slot]))
                node.replace_input_with(slot, emit.op("Slice", value, *bounds))
        shape = dims(node.outputs[0])
        shape[axis_out] = rows
        node.outputs[0].shape = ir.Shape(shape)
        if node.op_type == "Reshape":
            node.replace_input_with(1, emit.shape(shape))
    return len(narrowed)


def _token_axes(node: ir.Node, axis: int) -> Axes | None:
    """Where the output's token axis lies in the inputs. None if the operator mixes tokens."""
    if any(value is not None and value.shape is None for value in (*node.inputs, node.outputs[0])):
        return None
    output = dims(node.outputs[0])
    rank = len(output)

    def broadcast(slots: range) -> Axes:
        axes = {slot: axis - rank + len(dims(operand(node, slot))) for slot in slots}
        return {slot: at for slot, at in axes.items() if at >= 0 and dims(operand(node, slot))[at] != 1}

    match node.op_type:
        case op if op in editing.ELEMENTWISE:
            return broadcast(range(len(node.inputs)))
        case "LayerNormalization" if axis < node.attributes.get_int("axis", -1) % rank:
            return {0: axis}
        case "Softmax" if axis != node.attributes.get_int("axis", -1) % rank:
            return {0: axis}
        case "Transpose":
            return {0: editing.permutation(node)[axis]}
        case "MatMul" if axis == rank - 2 and all(len(dims(operand(node, slot))) >= 2 for slot in (0, 1)):
            return {0: len(dims(operand(node))) - 2}
        case "Reshape" if editing.unknown(output) <= 1:
            before = dims(operand(node))
            kept = [
                at
                for at, side in enumerate(before)
                if side == output[axis] and _product(before[at + 1 :]) == _product(output[axis + 1 :]) > 0
            ]
            return {0: kept[0]} if kept else None
    return None


def _product(sides: list[Dim]) -> int:
    """0 if any is unknown."""
    return 0 if editing.unknown(sides) else editing.count(sides)
