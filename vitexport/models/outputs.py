"""Getting one vector for each picture out of a module, whatever it returns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vitexport.errors import warn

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


class BareAdapter(Adapter):
    """For a module of which nothing is known. Until `choose` is called, its first vector is taken."""

    def __init__(self, wrapped: nn.Module) -> None:
        super().__init__(wrapped, lambda module, images: module(images))
        self._chosen: object = None

    def forward(self, images: Tensor) -> Any:
        output = super().forward(images)
        vectors = _vectors(output, images)
        return vectors.get(self._chosen, next(iter(vectors.values()), output))

    def find_frame_axis(self, clips: Tensor) -> None:
        """A bundle's clips have frames before colours. Modules built on Conv3d often want them after."""
        if not self._takes(clips) and self._takes(clips.transpose(1, 2)):
            warn("The model takes the colours before the frames, so the graph swaps those axes.")
            self._call = lambda module, clips: module(clips.transpose(1, 2))

    def _takes(self, clips: Tensor) -> bool:
        with suppress(Exception), torch.no_grad():  # It is the user's code, which can raise anything.
            self(clips.clone())
            return True
        return False

    def choose(self, example: Tensor, features: bool) -> None:
        """Logits are what a linear layer has just made, and features are what none has."""
        output, calls = _watching_linear_layers(Adapter(self.get_submodule(WRAPPED), self._call), example)
        vectors = _vectors(output, example)
        if len(vectors) > 1:
            fitting = (
                key
                for key, vector in vectors.items()
                if any(_equal(vector, result) for _, result in calls) != features
            )
            named = (name for name in _VECTORS[features:] if name in vectors)
            self._chosen = next(named, next(fitting, next(iter(vectors))))
            warn(f"The model has {len(vectors)} outputs, and output[{self._chosen!r}] is taken.")
        width = vectors.get(self._chosen, next(iter(vectors.values()))).shape[1]
        if not features and not any(result.shape[-1] == width == result[0].numel() for _, result in calls):
            warn(
                "The model ends in no linear layer. If it gives embeddings and not classes, pass --features."
            )


def _vectors(output: Any, images: Tensor) -> dict[object, Tensor]:
    """By key or place, the outputs that have one vector for each picture, however they were squeezed."""
    parts = (
        output
        if isinstance(output, Mapping)
        else dict(enumerate(output if isinstance(output, tuple | list) else [output]))
    )
    vectors = {}
    for key, part in parts.items():
        if not isinstance(part, Tensor):
            continue
        if part.ndim < 2:
            if images.shape[0] == 1 or part.shape == images.shape[:1]:
                vectors[key] = part.reshape(images.shape[0], -1)
        elif all(side == 1 for side in part.shape[2:]):
            vectors[key] = part.flatten(1)
    return vectors


def drop_classifier(module: nn.Module, example: Tensor) -> list[str]:
    """Take out, and name, the linear layer whose output is the module's, or the two whose mean is."""
    output, calls = _watching_linear_layers(module, example)
    calls = [(name, result) for name, result in calls if result.shape == output.shape]
    for last in filter(None, (calls[-1:], calls[-2:])):
        names = [name.removeprefix(f"{WRAPPED}.") for name, _ in last]
        is_projection = any(word in names[-1].rpartition(".")[2] for word in _PROJECTIONS)
        if not is_projection and _equal(torch.stack([result for _, result in last]).mean(0), output):
            for name, _ in last:
                module.set_submodule(name, nn.Identity())
            return names
    return []


def _watching_linear_layers(module: nn.Module, example: Tensor) -> tuple[Any, list[tuple[str, Tensor]]]:
    """The module's output, and each linear layer's name and output in the order in which they ran."""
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
    return output, calls


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float())
