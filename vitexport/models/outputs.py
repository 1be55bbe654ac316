"""Getting one vector for each picture out of a module, whatever it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

WRAPPED = "wrapped"
"""An Adapter's name for its module, which is left out of layer names."""

_VECTORS = ("logits", "image_embeds", "pooler_output")
_PROJECTIONS = ("proj", "embed")


class Adapter(nn.Module):
    def __init__(self, wrapped: nn.Module, call: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.add_module(WRAPPED, wrapped)
        self._call = call
        self.train(False)

    def forward(self, images: Tensor) -> Any:
        return self._call(self.get_submodule(WRAPPED), images)


def main_output(output: Any) -> Any:
    """Of several results, the one that is named for the job, or else the first."""
    if isinstance(output, Mapping) and output:
        named = (output[name] for name in _VECTORS if output.get(name) is not None)
        output = next(named, next(iter(output.values())))
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    is_pooled_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:] == (1, 1)
    return output.flatten(1) if is_pooled_map else output


def drop_classifier(module: nn.Module, example: Tensor) -> list[str]:
    """Take out, and name, the linear layer whose output is the module's, or the two whose mean is."""
    calls: list[tuple[str, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda _, __, result, name=name: calls.append((name, result)))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    with torch.no_grad():
        output = module(example)
    for hook in hooks:
        hook.remove()

    calls = [(name, result) for name, result in calls if result.shape == output.shape]
    for last in filter(None, (calls[-1:], calls[-2:])):
        names = [name.removeprefix(f"{WRAPPED}.") for name, _ in last]
        is_projection = any(word in names[-1].rpartition(".")[2] for word in _PROJECTIONS)
        if not is_projection and torch.allclose(torch.stack([result for _, result in last]).mean(0), output):
            for name, _ in last:
                module.set_submodule(name, nn.Identity())
            return names
    return []
