"""The built-in models, with published, trained or random weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from vitexport.bundle import Size, Weights, format_size
from vitexport.errors import InputError, opt, warn
from vitexport.models import class_names
from vitexport.models.architectures.t2t import T2TViT
from vitexport.models.architectures.vit import Encoder, ViT, set_gelu
from vitexport.models.checkpoints import download, libraries, state
from vitexport.models.checkpoints.reading import Tensors
from vitexport.models.registry import MODELS, ModelSpec, image_model_of, sibling_releases
from vitexport.models.request import Request
from vitexport.models.sources import from_timm
from vitexport.models.torch_model import TorchModel, seeded

PUBLISHED = "the model's published recipe"


def build(spec: ModelSpec, classes: int, epsilon: float) -> Encoder:
    return (ViT if spec.tokens == "patches" else T2TViT)(spec, classes, epsilon).eval()


def load(request: Request) -> TorchModel:
    spec = MODELS[request.source.name]
    require_whole_tokens(spec, request.size)
    if request.random_weights:
        library = libraries.native_to(spec)
        with seeded():
            module = build(spec, spec.classes, library.epsilon)
        return _finish(request, spec, module, library, Weights(origin="random"))
    if request.checkpoint:
        return _from_checkpoint(request, _release_named(spec, request.checkpoint))
    return with_published_weights(request, _release_sized(spec, request.size), _from_checkpoint)


def with_published_weights(
    request: Request, spec: ModelSpec, from_checkpoint: Callable[[Request, ModelSpec], TorchModel]
) -> TorchModel:
    if spec.weights is None:
        start = f", {opt.init_from(image_model_of(spec).name)}" if spec.video else ""
        raise InputError(
            f"{spec.name} has no published weights.",
            f"Pass {opt.checkpoint('FILE')}{start} or {opt.random_weights(True)}.",
        )
    path = download.fetch(spec.weights, offline=request.offline)
    model = from_checkpoint(replace(request, checkpoint=path), spec)
    origin = {"origin": "published", "source": download.url_of(spec.weights)}
    return replace(model, weights=model.weights.model_copy(update=origin), doubts=(), origin=PUBLISHED)


def require_whole_tokens(spec: ModelSpec, size: Size | None) -> None:
    if size and any(side % spec.stride for side in size):
        below = [max(side // spec.stride, 1) * spec.stride for side in size]
        above = [math.ceil(side / spec.stride) * spec.stride for side in size]
        nearest = dict.fromkeys(format_size((height, width)) for height, width in (below, above))
        raise InputError(
            f"{spec.name} takes sizes that are multiples of {spec.stride}, and {format_size(size)} is not.",
            f"Use {opt.size} {' or '.join(nearest)}.",
        )


def _release_sized(spec: ModelSpec, size: Size | None) -> ModelSpec:
    for sibling in sibling_releases(spec):
        if size == (sibling.size, sibling.size) and sibling.size != spec.size:
            warn(f"Using {sibling.name}, the release that was trained at that size.")
            return sibling
    return spec


def _release_named(spec: ModelSpec, path: Path) -> ModelSpec:
    """Nothing inside a CIFAR release says that it is one, but its name does."""
    named = (each for each in sibling_releases(spec) if each.weights and each.weights.file == path.name)
    return next(named, spec)


def _from_checkpoint(request: Request, spec: ModelSpec) -> TorchModel:
    checkpoint, weights = state.open_checkpoint(request)
    library, tensors = libraries.recognise(state.without_losses(checkpoint.tensors))
    library = libraries.for_model(library, _at_trained_size(spec, tensors))
    own = replace(library, epsilon=request.epsilon or library.epsilon)
    trained, module = skeleton(request.with_heads(spec), tensors, own, request.features)
    if found := state.mismatches(module.state_dict(), tensors):
        raise state.mismatch_error(request.checkpoint, spec.name, found, _what_would_fit(tensors))
    module.load_state_dict(tensors, assign=True)

    # Shapes do not show the number of heads, so ResNeXt's weights would load into the plain model.
    saved_as = MODELS.get((checkpoint.training.model or "").lower(), spec)
    if (
        (saved_as.width, saved_as.depth) == (spec.width, spec.depth)
        and not request.heads
        and saved_as.heads != spec.heads
    ):
        raise InputError(
            f"{request.checkpoint} was trained as {saved_as.name}, with {saved_as.heads} heads.",
            "Use that name.",
        )
    model = _finish(request, trained, module, library, weights)
    cifar = MODELS.get(f"{spec.name}_cifar{len(tensors.get('head.bias', ()))}")
    if cifar and checkpoint.entry == "net":
        whose = f"this checkpoint, which may be from the authors' CIFAR script (if so, name {cifar.name})"
        return model.doubting_preprocessing(whose)
    if not library.has_several_recipes:
        return model
    whose = f"this checkpoint: ViTs with {library.name}'s key names are trained in several ways"
    model = replace(model, origin=f"{library.name}'s default").doubting_preprocessing(whose)
    return from_timm.as_its_script_trained(model)


def skeleton(
    spec: ModelSpec, tensors: Tensors, library: libraries.Library, headless: bool = False
) -> tuple[ModelSpec, Encoder]:
    """The model without storage, with the class count and image size that the tensors imply."""
    spec = _at_trained_size(spec, tensors)
    with torch.device("meta"):
        module = build(spec, classes_in(tensors, spec), library.epsilon)
    set_gelu(module, library.gelu)
    if headless and not any(key.startswith("head.") for key in tensors):
        module.head = nn.Identity()
    return spec, module


def _at_trained_size(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    positions = tensors.get("pos_embed")
    if positions is not None and positions.ndim == 3 and positions.shape[1] > 1:
        side = math.isqrt(positions.shape[1] - 1)
        if side * side + 1 == positions.shape[1]:
            return replace(spec, size=side * spec.stride)
    return spec


def classes_in(tensors: Tensors, spec: ModelSpec) -> int:
    head = tensors.get("head.weight")
    return len(head) if head is not None and head.ndim == 2 and len(head) else spec.classes


def fitting_model(tensors: Tensors) -> str | None:
    """The name of the image model that the tensors fill, with or without its classifier."""
    for name, spec in MODELS.items():
        if spec.video is None:
            module = skeleton(spec, tensors, libraries.TIMM, headless=True)[1]
            if not state.mismatches(module.state_dict(), tensors):
                return name
    return None


def fits(name: str, *, headless: bool) -> str:
    how = f" without a classifier: add {opt.features(True)}" if headless else ": use that name"
    return f"It fits {name}{how}."


def _what_would_fit(tensors: Tensors) -> str:
    if name := fitting_model(tensors):
        return fits(name, headless="head.weight" not in tensors)
    if tensors.get("patch_embed.proj.weight", torch.empty(0)).ndim == 5:
        return "It holds a video model: name a ViViT, such as vivit_b_16x2."
    return "No built-in model fits it: check the file, or name its model as timm:NAME or file.py:callable."


def _finish(
    request: Request, spec: ModelSpec, module: Encoder, library: libraries.Library, weights: Weights
) -> TorchModel:
    height, width = request.size or (spec.size, spec.size)
    table = library.resize_positions(module.pos_embed.data, (height // spec.stride, width // spec.stride))
    module.pos_embed = nn.Parameter(table)
    if request.features:
        module.head = nn.Identity()
    is_cifar = spec.dataset != "imagenet" and getattr(module.head, "out_features", 0) == spec.classes
    labels = class_names.of(spec.dataset) if is_cifar else None
    preprocessing = library.preprocessing((height, width))
    origins = {"size": "the position table"} if weights.origin == "checkpoint" else {}
    task = request.task or "classify"
    return TorchModel(spec.name, module, weights, preprocessing, labels, task, PUBLISHED, origins)
