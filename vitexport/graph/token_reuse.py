"""Token reuse: the graphs that compute only some patches of a frame, and keep the rest from earlier frames.

The patches are followed from their embedding through each operator that treats tokens apart. Wherever all
tokens are needed, as for attention's keys and values, the new rows are written into a tensor of state.
It works on a finished file of any precision, so the weights and the INT8 scales are that file's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from vitexport.bundle import Size, TensorSpec
from vitexport.graph import editing
from vitexport.graph.editing import Emitter, count, dims, operand
from vitexport.graph.layers import averaging_softmax, geometry
from vitexport.graph.passes import Refusal
from vitexport.graph.token_merging.analysis import Axes, follow
from vitexport.names import NEXT, PATCHES

Use = tuple[ir.Node, int]

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_POINTWISE = (*editing.ELEMENTWISE, *_QUANTIZERS, "Clip", "HardSigmoid", "HardSwish", "Where")
_MOVES = ("Reshape", "Transpose", *_QUANTIZERS)
_WITH_AXES = ("Gather", "ReduceMean", "Slice", "Split")
_LAYER = "reuse"


@dataclass(frozen=True)
class _Rows:
    """How a value holds tokens."""

    axis: int
    """Counted from the end."""
    leading: int = 0
    """A class token or registers, which come before the patches and are always computed."""


class Rewrite:
    """One graph of a model's token reuse. It changes a copy, which shares the weights."""

    def __init__(self, model: ir.Model) -> None:
        """It raises a `Refusal` for a model whose blocks it cannot follow the patches through."""
        self._model = model.clone()
        self._embedding = _patch_embedding(self._model)
        rows, columns = _kernel(self._embedding)
        self.patch: Size = rows, columns
        self.patches = count(dims(self._embedding.outputs[0])[2:])
        self._maps, tokens, axis = _flattening(self._embedding)
        self._held = {tokens: _Rows(axis)}
        self._tables: dict[Use, _Rows] = {}
        """Operands that have a row for each token, such as positions, of which only some are needed."""
        self._kept: dict[ir.Value, list[Use]] = {}
        """What becomes state, with the readers that need all of it."""
        self._follow()
        self.leading = max(each.leading for each in self._held.values())

    @property
    def state(self) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(name=name, dtype=value.dtype.numpy().name, shape=self._state_shape(value))  # type: ignore[arg-type, union-attr]
            for name, value in self._named_state()
        )

    def for_all_patches(self) -> ir.Model:
        """The model as it was, which also gives the state."""
        for name, value in self._named_state():
            emit = Emitter.after(value)
            self._give(name, value, emit.op("Identity", _as_rows(emit, value, self._held[value].axis)))
        editing.tidy(self._model)
        return self._model

    def for_some_patches(self, chosen: int) -> ir.Model:
        """It also takes the places of so many patches, and the state, and gives the next state."""
        graph, start = self._model.graph, Emitter(self._model.graph[0], _LAYER)
        graph.inputs.append(given := ir.val(PATCHES, ir.DataType.INT64, [1, chosen]))
        patches = start.reshape(given, [chosen])

        @cache
        def tokens(leading: int) -> ir.Value:
            if not leading:
                return patches
            later = start.op("Add", patches, start.integers(leading))
            return start.op("Concat", start.integers(*range(leading)), later, axis=0)

        @cache
        def places(leading: int) -> ir.Value:
            """For ScatterND: the sample, and the token."""
            table = [(0, token) for token in range(leading + self.patches)]
            return start.op("Gather", start.constant(table, "places", np.int64), tokens(leading))

        whole = {value: (dims(value), self._state_shape(value)) for value in self._kept}
        for (node, slot), rows in self._tables.items():
            some = Emitter(node).op("Gather", operand(node, slot), tokens(rows.leading), axis=rows.axis)
            node.replace_input_with(slot, some)
        self._embed(patches, chosen)
        for value, rows in self._held.items():
            _resize(value, {rows.axis: rows.leading + chosen})
            if (split := editing.producer(value, "Split")) and split.outputs[0] not in self._held:
                leading = self._held[operand(split)].leading
                split.replace_input_with(1, Emitter(split).integers(leading, chosen))
        for name, value in self._named_state():
            emit, rows, (shape, state_shape) = Emitter.after(value), self._held[value], whole[value]
            graph.inputs.append(state := ir.val(name, value.dtype, state_shape))
            new = emit.reshape(_as_rows(emit, value, rows.axis), [rows.leading + chosen, state_shape[2]])
            updated = emit.op("ScatterND", state, places(rows.leading), new)
            self._give(name, state, updated)
            restored = _from_rows(emit, updated, shape, rows.axis)
            for reader, slot in self._kept[value]:
                reader.replace_input_with(slot, restored)
        editing.tidy(self._model)
        return self._model

    def _follow(self) -> None:
        nodes = list(self._model.graph)
        attentions = [node for node in nodes if node.op_type == "MatMul" and averaging_softmax(node)]
        if not attentions:
            raise Refusal("it has no attention")
        in_blocks, whole = True, list[Use]()
        for node in nodes:
            in_blocks &= node is not attentions[-1]
            held = {slot: self._held[each] for slot, each in enumerate(node.inputs) if each in self._held}
            if node.op_type == "MatMul" and 1 in held:
                del held[1]
                whole.append((node, 1))
            if held and not self._pass_through(node, held, in_blocks):
                whole += [(node, slot) for slot in held]
        if attentions[0].outputs[0] not in self._held:
            place = next((node for node, _ in whole if node.op_type != "MatMul"), attentions[0])
            raise Refusal(f"{place.op_type} in {editing.layer_of(place)} needs all the tokens")
        for node, slot in whole:
            # Before they are cut into heads, a token's keys lie together and are quick to write.
            while (move := editing.private_producer(operand(node, slot), *_MOVES)) and (
                operand(move) in self._held
            ):
                del self._held[operand(node, slot)]
                node, slot = move, 0
            self._kept.setdefault(operand(node, slot), []).append((node, slot))
        if any(each in self._held for each in self._model.graph.outputs):
            self._keep_outputs()

    def _keep_outputs(self) -> None:
        """An output with a row for each token is state too."""
        outputs = self._model.graph.outputs
        for place, value in enumerate(outputs):
            if value in self._held:
                outputs[place] = copy = Emitter.after(value).op("Identity", value)
                copy.type, copy.shape, copy.name, value.name = value.type, value.shape, value.name, copy.name
                self._kept.setdefault(value, []).extend((node, 0) for node in [copy.producer()] if node)

    def _pass_through(self, node: ir.Node, held: dict[int, _Rows], in_blocks: bool) -> bool:
        """Whether it can do with only some of the tokens. If so, it notes how its outputs hold them."""
        slot, rows = next(iter(held.items()))
        if len(set(held.values())) > 1:
            return False
        rank, after = len(dims(operand(node, slot))), rows

        def places(*axes: int) -> list[int]:
            """Of the token axis among those."""
            return [place for place, axis in enumerate(axes) if axis % rank - rank == rows.axis]

        axis = node.attributes.get_int("axis", -(node.op_type == "Softmax"))
        match node.op_type, editing.arguments(node) if node.op_type in _WITH_AXES else []:
            case op, _ if op in _POINTWISE:
                self._note_tables(node, held, rows)
            case "MatMul" | "MatMulIntegerToFloat", _ if rows.axis == -2:
                pass
            case "Concat", _ if places(axis):
                if rows.leading or set(held) != {len(node.inputs) - 1}:
                    return False
                after = _Rows(rows.axis, count([dims(node.outputs[0])[rows.axis]]) - self.patches)
            case "Gather", [int(row)] | [[int(row)]] if places(axis):
                return 0 <= row < rows.leading
            case "Slice", [list(starts), list(stops), list(axes), *_] if found := places(*axes):
                start, stop, kept = starts[found[0]], stops[found[0]], dims(node.outputs[0])[rows.axis]
                # Rotary positions set the patches apart. A head should see all of them as they are now.
                if not (in_blocks and (start, kept) == (rows.leading, self.patches)):
                    return 0 <= start < stop <= rows.leading
                after = _Rows(rows.axis)
            case ("Slice", [_, _, list(axes), *_]) | ("ReduceMean", [list(axes)]):
                if places(*axes) or len(dims(node.outputs[0])) != rank:
                    return False
            case "Split", [list(sizes)] if (
                places(axis) and sizes == [rows.leading, self.patches] and in_blocks
            ):
                self._held[node.outputs[1]] = _Rows(rows.axis)
                return True
            case "Softmax" | "Split", _:
                if places(axis):
                    return False
            case "Concat" | "LayerNormalization" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze", _:
                if not (moved := follow(node, dict.fromkeys(held, Axes({rows.axis})))):
                    return False
                after = _Rows(min(moved), rows.leading)
            case _:
                return False
        self._held |= dict.fromkeys(node.outputs, after)
        return True

    def _note_tables(self, node: ir.Node, held: dict[int, _Rows], rows: _Rows) -> None:
        for slot, value in enumerate(node.inputs):
            shape = [] if value is None or slot in held else dims(value)
            if len(shape) >= -rows.axis and shape[rows.axis] != 1:
                self._tables[node, slot] = rows

    def _embed(self, patches: ir.Value, chosen: int) -> None:
        """The convolution is given the chosen patches one below another, as a narrow image."""
        (height, width), node, narrowed = self.patch, self._embedding, []
        while (before := editing.private_producer(operand(node), *_POINTWISE)) and _is_by_channel(before):
            narrowed.append(operand(node))
            node = before
        emit, image = Emitter(node), operand(node)
        _, channels, *sides = dims(image)
        down, across = (count([side]) for side in dims(self._embedding.outputs[0])[2:])
        if sides != [down * height, across * width]:
            bounds = (0, 0), (down * height, across * width), (2, 3)
            image = emit.op("Slice", image, *(emit.integers(*each) for each in bounds))
        # For each patch, the pieces of the image's rows that it is made of.
        pieces = np.arange(down * height * across).reshape(down, height, across).swapaxes(1, 2)
        table = emit.constant(pieces.reshape(-1, height), "pieces", np.int64)
        wanted = emit.reshape(emit.op("Gather", table, patches), [chosen * height])
        cut = emit.reshape(image, [1, channels, pieces.size, width])
        node.replace_input_with(0, emit.op("Gather", cut, wanted, axis=2))
        for value in narrowed:
            _resize(value, {-2: chosen * height, -1: width})
        for value, axis in self._maps.items():
            _resize(value, {axis: chosen, axis + 1: 1})

    def _named_state(self) -> Iterator[tuple[str, ir.Value]]:
        return ((f"state_{place}", value) for place, value in enumerate(self._kept))

    def _state_shape(self, value: ir.Value) -> tuple[int, int, int]:
        tokens = count([dims(value)[self._held[value].axis]])
        return 1, tokens, count(dims(value)) // tokens

    def _give(self, name: str, like: ir.Value, state: ir.Value) -> None:
        state.name, state.type = f"{NEXT}{name}", like.type
        self._model.graph.outputs.append(state)


def _patch_embedding(model: ir.Model) -> ir.Node:
    if not (convolutions := editing.nodes(model, "Conv", "QLinearConv")):
        raise Refusal("no convolution cuts its image into patches")
    node = convolutions[0]
    strides, dilations, pads = geometry(node, 2)
    if strides != _kernel(node) or any(pads) or max(dilations) > 1:
        raise Refusal(f"the windows of {editing.layer_of(node)} overlap, so no token is one patch's alone")
    if dims(operand(node))[:1] != [1]:
        raise Refusal("it embeds several frames or tiles at once")
    return node


def _kernel(convolution: ir.Node) -> list[int]:
    weight = operand(convolution, 1 if convolution.op_type == "Conv" else 3)
    return [count([side]) for side in dims(weight)[2:]]


def _is_by_channel(node: ir.Node, axis: int = -2) -> bool:
    """Whether a pointwise operator does the same at every place of a map, whose rows are on that axis."""
    others = [each for each in node.inputs[1:] if each is not None]
    is_of_first = dims(operand(node)) == dims(node.outputs[0])
    return is_of_first and all(
        editing.is_constant(it) and count(dims(it)[axis : axis + 2 or None]) == 1 for it in others
    )


def _flattening(embedding: ir.Node) -> tuple[dict[ir.Value, int], ir.Value, int]:
    """The maps of the patches, each with the axis of its rows, and then the tokens with their axis."""
    maps = {(value := embedding.outputs[0]): -2}
    while node := editing.sole_consumer(value):
        shape, axis, value = dims(value), maps[value], node.outputs[0]
        if node.op_type == "Transpose" and axis == -2 and editing.permutation(node) == [0, 2, 3, 1]:
            maps[value] = -3
        elif node.op_type in _POINTWISE and _is_by_channel(node, axis):
            maps[value] = axis
        elif node.op_type == "Reshape" and dims(value) == [
            *shape[:axis],
            count(shape[axis:][:2]),
            *shape[axis:][2:],
        ]:
            return maps, value, axis + 1
        else:
            break
    raise Refusal(f"its patches stay a map after {editing.layer_of(embedding)}")


def _resize(value: ir.Value, sides: dict[int, int]) -> None:
    """By the axes, counted from the end."""
    shape = [sides.get(axis, side) for axis, side in enumerate(dims(value), -len(dims(value)))]
    value.shape = ir.Shape(shape)
    if reshape := editing.producer(value, "Reshape"):
        reshape.replace_input_with(1, Emitter(reshape).shape(shape))


def _tokens_first(shape: list[editing.Dim], axis: int) -> list[int]:
    """The order of the axes. It is their own where that needs no copy."""
    order = list(range(len(shape)))
    return order if count(shape[:axis]) == 1 else [order.pop(axis), *order]


def _as_rows(emit: Emitter, value: ir.Value, axis: int) -> ir.Value:
    shape, tokens = dims(value), count([dims(value)[axis]])
    if len(shape) == 3 and axis == -2:
        return value
    return emit.reshape(
        emit.transpose(value, _tokens_first(shape, axis)), [1, tokens, count(shape) // tokens]
    )


def _from_rows(emit: Emitter, rows: ir.Value, shape: list[editing.Dim], axis: int) -> ir.Value:
    if len(shape) == 3 and axis == -2:
        return rows
    order = _tokens_first(shape, axis)
    return emit.transpose(emit.reshape(rows, [shape[each] for each in order]), np.argsort(order).tolist())
