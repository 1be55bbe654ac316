"""A detector that does less: on a smaller image, with fewer decoder layers, or with fewer queries."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from vitexport.bundle import Floats, Manifest, Pruning, Size
from vitexport.models.outputs import WRAPPED, Adapter
from vitexport.models.torch_model import TorchModel

_STRIDE = 32
"""Of the coarsest map of most backbones. A side that is a multiple of it stays one."""
_SURE = 20.0
"""A logit that leaves no doubt."""
_OF_QUERIES = re.compile("quer|refpoint")


def decoder_layers(model: TorchModel) -> int:
    """0 where it has no module `decoder` with a list `layers`."""
    return len(decoder.layers) if (decoder := _decoder(model)) else 0


def has_learned_queries(model: TorchModel) -> bool:
    """DETR's are each their own. RT-DETR's are the best of its encoder's tokens, in that order."""
    return bool(_query_tables(model))


class _Counter(TorchDispatchMode):
    """PyTorch's own follows gradients too, and fails on a layer that is given a view of a weight."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if formula := flop_registry.get(function.overloadpacket):
            self.total += formula(*arguments, **keywords or {}, out_val=result)
        return result


def operations(model: TorchModel, images: Floats) -> int:
    with sdpa_kernel(SDPBackend.MATH), (counter := _Counter()):  # It has no formula for the fused kernel.
        model.call(images)
    return counter.total


@contextmanager
def pruned(model: TorchModel, manifest: Manifest, pruning: Pruning) -> Iterator[TorchModel]:
    """It takes and gives what the whole model does. The module, which may be the user's, is restored."""
    size, settings = model.preprocessing.size, manifest.postprocessing
    smaller, rows = _scaled(size, pruning.scale), model.outputs[0].shape[0]
    assert settings is not None

    def call(_: nn.Module, images: Tensor) -> tuple[Tensor, ...]:
        if smaller != size:  # TensorRT has no antialiasing, and down to a half little is lost without it.
            images = functional.interpolate(images, smaller, mode="bilinear")
        found = dict(zip((each.name for each in model.outputs), model.module.forward(images), strict=True))
        if settings.boxes_in_pixels and smaller != size:
            found["boxes"] = found["boxes"] * torch.tensor([size[1] / smaller[1], size[0] / smaller[0]] * 2)
        return tuple(_padded(each, rows, _nothing(manifest, name, each)) for name, each in found.items())

    with ExitStack() as restoring:
        for owner, name, value in _changes(model, pruning):
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield replace(model, module=Adapter(model.module.get_submodule(WRAPPED), call))


def _scaled(size: Size, scale: float) -> Size:
    steps = (math.gcd(side, _STRIDE) for side in size)
    height, width = (
        max(round(scale * side / step), 1) * step for side, step in zip(size, steps, strict=True)
    )
    return height, width


def _changes(model: TorchModel, pruning: Pruning) -> Iterator[tuple[Any, str, Any]]:
    if pruning.decoder_layers and (decoder := _decoder(model)):
        yield decoder, "layers", decoder.layers[: pruning.decoder_layers]
    if pruning.queries:
        for table in _query_tables(model):
            yield table, "weight", nn.Parameter(table.weight.detach()[list(pruning.queries)])
        configs = (getattr(each, "config", None) for each in model.module.modules())
        for owner in {id(each): each for each in (*model.module.modules(), *configs)}.values():
            if getattr(owner, "num_queries", None) == model.outputs[0].shape[0]:
                yield owner, "num_queries", len(pruning.queries)


def _decoder(model: TorchModel) -> Any:
    named = (each for name, each in model.module.named_modules() if name.rpartition(".")[2] == "decoder")
    return next((each for each in named if isinstance(getattr(each, "layers", None), nn.ModuleList)), None)


def _query_tables(model: TorchModel) -> list[nn.Embedding]:
    named = (each for name, each in model.module.named_modules() if _OF_QUERIES.search(name))
    return [
        it for it in named if isinstance(it, nn.Embedding) and len(it.weight) == model.outputs[0].shape[0]
    ]


def _nothing(manifest: Manifest, name: str, output: Tensor) -> Tensor:
    """An output's row for a query that finds nothing."""
    assert manifest.postprocessing is not None
    width = output.shape[2]
    if name != "logits":
        return torch.zeros(width)
    low, high = (0.0, 1.0) if manifest.scores == "given" else (-_SURE, _SURE)
    return torch.tensor([low] * (width - 1) + [high if manifest.postprocessing.has_no_object_class else low])


def _padded(output: Tensor, rows: int, row: Tensor) -> Tensor:
    missing = rows - output.shape[1]
    return torch.cat([output, row.expand(output.shape[0], missing, -1)], 1) if missing else output
