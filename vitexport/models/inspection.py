"""Inspection of an image model in one forward pass: its blocks' outputs, and its class token's attention."""

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from vitexport.bundle.reading import Floats
from vitexport.models.architectures.t2t import TokenPerformer, TokenTransformer
from vitexport.models.dataflow import Intercept
from vitexport.models.grids import Follower
from vitexport.models.outputs import WRAPPED
from vitexport.models.torch_model import TorchModel

_POSITIONS = re.compile(r"(^|\.)pos(ition(s|al)?)?(_?emb(ed(dings?)?)?)?(\.weight)?$")
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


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
        weights = _first_row(*arguments, **keywords)
    elif function is functional.multi_head_attention_forward:
        weights = function(*arguments, **keywords | {"need_weights": True, "average_attn_weights": False})[1]
    elif function in _SOFTMAXES:
        weights = result
    if weights is not None and weights.ndim == 4 and len(weights) == 1:
        rows.append(weights[0, :, 0].float().mean(0).numpy())
    return result


def _first_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: Any,
    scale: float | None = None,
    **__: Any,
) -> Tensor | None:
    if query.shape[:-2] != key.shape[:-2]:
        return None
    scores = query[..., :1, :] @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        mask = attn_mask[..., :1, :]
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)
