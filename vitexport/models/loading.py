"""A PyTorch model, ready to trace, with all that its bundle has to say about it."""

import copy
import math
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vitexport.bundle.reading import Floats, sha256
from vitexport.bundle.records import Manifest, Preprocessing, Weights
from vitexport.errors import InputError, first_line, warn
from vitexport.models import download, layouts
from vitexport.models.checkpoint import Tensors, read_checkpoint
from vitexport.models.registry import MODELS, ModelSpec
from vitexport.models.t2t import T2TViT
from vitexport.models.vit import ViT

IMAGENET_CLASSES = 1000
_MAX_NAMED = 3


@dataclass(frozen=True)
class TorchModel:
    name: str
    module: nn.Module
    weights: Weights
    preprocessing: Preprocessing

    def run(self, batch: Floats) -> Floats:
        try:
            with torch.no_grad():
                logits = self.module(torch.from_numpy(batch))
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.name} fails on an input of shape {batch.shape}: {first_line(error)}.",
                "It must take one float32 batch of RGB pictures of that size.",
            ) from error
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] != (len(batch),):
            raise InputError(
                f"{self.name} does not return logits.", "It must return one tensor: batch by classes."
            )
        return np.asarray(logits.numpy(), np.float32)


def build(spec: ModelSpec, classes: int, epsilon: float) -> nn.Module:
    return (ViT if spec.tokens == "patches" else T2TViT)(spec, classes, epsilon).eval()


def with_random_weights(spec: ModelSpec) -> TorchModel:
    layout = layouts.native_layout(spec)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = build(spec, IMAGENET_CLASSES, layout.epsilon)
    return TorchModel(spec.name, module, Weights(origin="random"), layout.preprocessing(spec.size))


def with_published_weights(spec: ModelSpec) -> TorchModel:
    if spec.weights is None:
        raise InputError(
            f"{spec.name} has no published classifier.", "Pass --checkpoint FILE or --random-weights."
        )
    model = from_checkpoint(spec, download.fetch(spec.weights))
    origin = {"origin": "published", "source": download.url_of(spec.weights)}
    return replace(model, weights=model.weights.model_copy(update=origin))


def from_checkpoint(spec: ModelSpec, path: Path) -> TorchModel:
    """Strict: a tensor left at its random start would pass every later drift check."""
    checkpoint = read_checkpoint(path)
    layout, tensors = layouts.recognise(checkpoint.tensors)
    spec, module = _skeleton(spec, tensors, layout)
    if faults := _faults(module, tensors):
        fitting = [
            name
            for name, other in MODELS.items()
            if not _faults(_skeleton(other, tensors, layout)[1], tensors)
        ]
        more = f", and {len(faults) - _MAX_NAMED} more" if len(faults) > _MAX_NAMED else ""
        raise InputError(
            f"{path} does not fit {spec.name}: {'; '.join(faults[:_MAX_NAMED])}{more}.",
            f"It fits {fitting[0]}: use that name."
            if fitting
            else "No built-in model fits it: check the file.",
        )
    for key, tensor in tensors.items():
        if not np.isfinite(tensor.numpy()).all():
            raise InputError(f"{key} in {path} holds NaN or infinity.", "Use a checkpoint from before that.")
    module.load_state_dict(tensors, assign=True)
    weights = Weights(
        origin="checkpoint", source=str(path.absolute()), sha256=sha256(path), entry=checkpoint.entry
    )
    return TorchModel(spec.name, module, weights, layout.preprocessing(spec.size))


def from_module(module: object) -> TorchModel:
    """A copy on the CPU, in FP32 and evaluation mode: the caller's module stays as it is."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A {type(module).__name__} is not a model.", "Pass a model's name or an nn.Module.")
    warn("Assumed for this module: 224 px, bicubic resize to 248 and centre crop, ImageNet's mean and std.")
    copied = copy.deepcopy(module).cpu().float().eval()
    return TorchModel(type(module).__name__, copied, Weights(origin="module"), layouts.T2T.preprocessing(224))


def reload(manifest: Manifest) -> TorchModel | None:
    """The very model that a bundle was exported from, if its weights are on this machine."""
    spec, weights = MODELS.get(manifest.model), manifest.weights
    if spec is None or weights.source is None:
        return None
    path = (
        download.cached(spec.weights)
        if weights.origin == "published" and spec.weights
        else Path(weights.source)
    )
    if path is None or not path.is_file() or sha256(path) != weights.sha256:
        return None
    return from_checkpoint(spec, path)


def imagenet_classes() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """WordNet ids, and labels."""
    table = resources.files(__package__).joinpath("imagenet.tsv").read_text(encoding="utf-8")
    ids, labels = zip(*(line.split("\t") for line in table.splitlines() if line[0] != "#"), strict=True)
    return ids, labels


def _skeleton(spec: ModelSpec, tensors: Tensors, layout: layouts.Layout) -> tuple[ModelSpec, nn.Module]:
    """The model without storage, with the class count and picture size that the tensors imply."""
    head, positions = tensors.get("head.weight"), tensors.get("pos_embed")
    classes = len(head) if head is not None and head.ndim == 2 and len(head) else IMAGENET_CLASSES
    if positions is not None and positions.ndim == 3 and positions.shape[1] > 1:
        side = math.isqrt(positions.shape[1] - 1)
        if side * side + 1 == positions.shape[1]:
            spec = replace(spec, size=side * spec.stride)
    with torch.device("meta"):
        return spec, build(spec, classes, layout.epsilon)


def _faults(module: nn.Module, tensors: Tensors) -> list[str]:
    wanted = module.state_dict()
    return [
        *(f"{key} is missing" for key in wanted if key not in tensors),
        *(
            f"{key} is {list(tensors[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ),
        *(f"{key} has no place in it" for key in tensors if key not in wanted),
    ]
