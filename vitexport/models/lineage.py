"""Which weights each of a module's outputs is made with."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from vitexport.models.outputs import BareAdapter, Place, tensors_in


def with_own_weights(adapter: BareAdapter, example: Tensor) -> set[Place]:
    """The outputs that need a matrix or a filter which the chosen output does not: they have a head."""
    with torch.no_grad(), _Lineage(each for each in adapter.parameters() if each.ndim > 1) as lineage:
        outputs = tensors_in(adapter.all_outputs(example.clone()))
    shared = lineage.weights_of(outputs[adapter.chosen])
    return {place for place, tensor in outputs.items() if lineage.weights_of(tensor) - shared}


class _Lineage(TorchFunctionMode):
    """Autograd would know too, but not of frozen layers or of what runs under `no_grad`."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._known: Any = WeakIdKeyDictionary({each: frozenset([id(each)]) for each in weights})

    def weights_of(self, tensor: Tensor) -> frozenset[int]:
        return frozenset(self._known.get(tensor, ()))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Iterable[Any] = (), keywords: Any = None
    ) -> Any:
        given = list(tensors_in((arguments, keywords)).values())
        result = function(*arguments, **keywords or {})
        weights = frozenset[int]().union(*map(self.weights_of, given))
        for tensor in given[:1] if function is Tensor.__setitem__ else tensors_in(result).values():
            self._known[tensor] = weights
        return result
