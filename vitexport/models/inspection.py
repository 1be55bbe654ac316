"""Inspection of an image model in one forward pass: its blocks' outputs, and its class token's attention."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from vitexport.bundle import Floats
from vitexport.models.architectures.t2t import TokenPerformer, TokenTransformer
from vitexport.models.outputs import WRAPPED, Intercept, tensors_in
from vitexport.models.torch_model import TorchModel

_POSITIONS = re.compile(r"(^|\.)pos(ition(s|al)?)?(_?emb(ed(dings?)?)?)?(\.weight)?$")
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "t", "roll", "flip", "pixel_shuffle", "pixel_unshuffle"),
    *("__getitem__", "narrow", "select", "index_select", "embedding", "split", "chunk", "unbind", "unfold"),
    *("cat", "concat", "concatenate", "stack", "pad", "expand", "expand_as", "repeat", "repeat_interleave"),
}
"""They only move values, so the same call moves their twins."""
_ROW_BY_ROW = {"linear", "matmul", "__matmul__", "bmm", "scaled_dot_product_attention"}
"""Each row of the result belongs to a row of the first argument. Attention keeps its queries' places."""
_CONVOLUTIONS = {"conv2d", "conv_transpose2d"}
_SAME_PLACE = 1e-5
"""Of the image's side."""


@dataclass(frozen=True)
class Activations:
    output: Floats
    maps: dict[str, Floats]
    """By layer, in the order in which they ran: channels by rows by columns."""
    class_attention: dict[str, Floats]
    positions: Floats | None
    """The table of position embeddings: rows by columns by width, without the class token's."""
    grids: dict[int, NDArray[np.int64]]
    """By a layer's number of tokens, the token at each row and column."""


def capture_activations(model: TorchModel, sample: Floats) -> Activations:
    maps: dict[str, Floats] = {}
    attention: dict[str, Floats] = {}
    grids: dict[int, NDArray[np.int64]] = {}
    first_rows: list[Floats] = []
    stored = chain(model.module.named_parameters(), model.module.named_buffers())
    follower = Follower([each for name, each in stored if _POSITIONS.search(name) and each.ndim > 1])

    def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple | list) else output
        rows = first_rows.copy()
        first_rows.clear()
        if not isinstance(tensor, Tensor) or (grid := follower.grid_of(tensor)) is None:
            return
        tokens, cells = grid.tokens(tensor).float().numpy(), grid.cells.numpy()
        maps[name], grids[len(tokens)] = np.moveaxis(tokens[cells], -1, 0), cells
        fitting = [row for row in rows if len(row) == len(tokens)]
        if fitting and 0 not in cells:
            attention[name] = fitting[-1][cells]

    def handle(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        result = _record_attention(first_rows, function, arguments, keywords)
        follower.follow(function, arguments, keywords, result)
        return result

    with ExitStack() as hooks, Intercept(handle):
        hooks.enter_context(model.module.register_forward_pre_hook(lambda _, given: follower.begin(given[0])))
        for name, layer in _layers(model.module).items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        output = model.run(sample[None])[0]
    table = follower.position_table
    return Activations(output, maps, attention, None if table is None else table.float().numpy(), grids)


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    """The innermost numbered modules that hold several layers, after T2T's token layers or a CNN's first."""
    modules = dict(module.named_modules())
    weighted = {name: each for name, each in modules.items() if isinstance(each, nn.Linear | nn.Conv2d)}
    numbered = [
        name
        for name in modules
        if name.rpartition(".")[2].isdigit() and sum(each.startswith(f"{name}.") for each in weighted) > 1
    ]
    chosen = [name for name in numbered if not any(each.startswith(f"{name}.") for each in numbered)]
    if chosen:
        chosen += [name for name in modules if isinstance(modules[name], TokenPerformer | TokenTransformer)]
        if 2 * sum(isinstance(each, nn.Conv2d) for each in weighted.values()) > len(weighted):
            chosen.append(next(iter(weighted)))
    return {name.removeprefix(f"{WRAPPED}."): modules[name] for name in chosen or weighted}


def _record_attention(rows: list[Floats], function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """Adds the first token's weights from every attention to `rows`, however the attention is written."""
    result, weights = function(*arguments, **keywords), None
    if function is functional.scaled_dot_product_attention:
        named = zip(("query", "key", "value", "attn_mask"), arguments, strict=False)
        weights = _first_row(dict(named) | keywords)
    elif function is functional.multi_head_attention_forward:
        weights = function(*arguments, **keywords | {"need_weights": True, "average_attn_weights": False})[1]
    elif function in _SOFTMAXES:
        weights = result
    if weights is not None and weights.ndim == 4 and len(weights) == 1:
        rows.append(weights[0, :, 0].float().mean(0).numpy())
    return result


def _first_row(given: dict[str, Any]) -> Tensor | None:
    """Of the weights that scaled_dot_product_attention keeps to itself."""
    query, key, scale, attn_mask = given["query"], given["key"], given.get("scale"), given.get("attn_mask")
    if query.shape[:-2] != key.shape[:-2]:
        return None
    scores = query[..., :1, :] @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        mask = attn_mask[..., :1, :]
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)


@dataclass(frozen=True)
class Grid:
    channel_axis: int
    cells: Tensor
    """The token at each row and column. Others, such as a class token, are in none."""

    def tokens(self, tensor: Tensor) -> Tensor:
        return _as_tokens(tensor, self.channel_axis)


class Follower:
    """Finds where each token lies in the image, by following places through a forward pass.

    A count cannot tell: 100 tokens may be a grid of 10 x 10, a class token and 9 x 11, or a detector's
    queries. So each tensor has a twin that holds its values' places, as complex numbers, with 0 for no place.
    """

    def __init__(self, tables: Sequence[Tensor]) -> None:
        """`tables` may be position embeddings. Their rows are followed too, until one meets a grid."""
        self.position_table: Tensor | None = None
        """Rows by columns by width."""
        self._places: Any = WeakIdKeyDictionary()
        self._rows: Any = WeakIdKeyDictionary()
        self._tables = [_as_tokens(each.detach(), -1) for each in tables]
        for index, table in enumerate(tables):
            rows = torch.arange(1.0, len(self._tables[index]) + 1) + 1j * index
            self._rows[table] = rows.reshape(*table.shape[:-1], 1).expand(table.shape)

    def begin(self, images: Tensor) -> None:
        self._places[images] = _lattice(images)

    def follow(self, function: Callable[..., Any], arguments: Any, keywords: Any, result: Any) -> None:
        name, given = getattr(function, "__name__", ""), list(tensors_in((arguments, keywords)).values())
        results = [each for each in tensors_in(result).values() if each.is_floating_point()]
        if not (given and results):
            return
        first, is_placed = results[0], given[0] in self._places
        is_resampling = name == "interpolate" or "pool2d" in name
        if name in _MOVES:
            for twins in (self._places, self._rows):
                if any(each in twins for each in given):
                    # A form that complex numbers cannot take leaves its result without a place.
                    with suppress(RuntimeError, TypeError, ValueError):
                        _move(twins, name, function, arguments, keywords, results)
        elif name in _CONVOLUTIONS or (is_placed and first.ndim == 4 and is_resampling):
            self._places[first] = _lattice(first)
        elif name in _ROW_BY_ROW:
            if is_placed and given[0].shape[:-1] == first.shape[:-1]:
                places = self._places[given[0]]
                count = (places != 0).sum(-1, keepdim=True).clamp(min=1)
                mean = places.cdouble().sum(-1, keepdim=True) / count
                self._places[first] = mean.cfloat().expand(first.shape)
        else:
            for twins in (self._places, self._rows):
                # One side of a residual sum may have mixed its tokens, which puts them all at the centre.
                if alike := [twins[each] for each in given if each in twins and each.shape == first.shape]:
                    twins[first] = max(alike, key=lambda each: float(each.var())) if alike[1:] else alike[0]
        if self.position_table is None:
            self._find_table(name, given, first)

    def grid_of(self, tensor: Tensor) -> Grid | None:
        """Unless its tokens that have a place fill one grid, each in a cell of its own."""
        if tensor not in self._places or tensor.ndim < 3:
            return None
        for axis in (-1, 1):
            tokens = _as_tokens(self._places[tensor], axis)
            if (tokens == tokens[:, :1]).all() and len(placed := tokens[:, 0].nonzero()[:, 0]) > 1:
                rows, columns = _ranks(tokens[placed, 0].imag), _ranks(tokens[placed, 0].real)
                cells = torch.full((int(rows.max()) + 1, int(columns.max()) + 1), -1)
                cells[rows, columns] = placed
                if cells.numel() == len(placed) and (cells >= 0).all():
                    return Grid(axis, cells)
        return None

    def _find_table(self, name: str, given: list[Tensor], result: Tensor) -> None:
        """It is added to a grid's tokens, or else laid out as a grid of its own to be resized."""
        for rows in (self._rows[each] for each in given if each in self._rows):
            if name == "interpolate" and rows.ndim == 4:
                cells = rows[0, 0]
            elif "add" in name and (grid := self.grid_of(result)):
                cells = grid.tokens(rows.expand(result.shape))[grid.cells, 0]
            else:
                continue
            if (cells.real > 0).all() and len(cells.real.unique()) == cells.numel():
                self.position_table = self._tables[int(cells[0, 0].imag)][cells.real.long() - 1]


def _move(
    twins: Any, name: str, function: Callable[..., Any], arguments: Any, keywords: Any, results: list[Tensor]
) -> None:
    def twin(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return type(value)(map(twin, value))
        if isinstance(value, Tensor) and value.is_floating_point():
            return twins[value] if value in twins else torch.zeros((), dtype=torch.cfloat).expand(value.shape)
        return value

    if name == "pad":
        moved = function(twin(arguments[0]), keywords["pad"] if "pad" in keywords else arguments[1])
    else:
        # A twin does not lie in memory as its tensor does.
        call = Tensor.reshape if name == "view" else Tensor.reshape_as if name == "view_as" else function
        moved = call(*map(twin, arguments), **{key: twin(each) for key, each in keywords.items()})
    for result, own in zip(results, tensors_in(moved).values(), strict=True):
        twins[result] = own


def _lattice(maps: Tensor) -> Tensor:
    down, across = ((torch.arange(side) + 0.5) / side for side in maps.shape[-2:])
    return (across + 1j * down[:, None]).expand(maps.shape)


def _as_tokens(tensor: Tensor, channel_axis: int) -> Tensor:
    return tensor.movedim(channel_axis, -1).flatten(0, -2)


def _ranks(values: Tensor) -> Tensor:
    """Each one's among those that differ."""
    ordered, order = values.sort()
    ranks = torch.empty_like(order)
    ranks[order] = (ordered.diff(prepend=ordered[:1]) > _SAME_PLACE).cumsum(0)
    return ranks
