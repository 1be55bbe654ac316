"""What a timm module's settings say about its preprocessing, labels and output."""

from dataclasses import replace
from typing import Any, get_args

from vitexport.bundle.names import Interpolation
from vitexport.bundle.records import Preprocessing, Size, Weights
from vitexport.errors import InputError, warn
from vitexport.media.labels import Labels
from vitexport.media.recipes import before_crop, make_recipe
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel


def describe(name: str, module: Any, weights: Weights, request: Request) -> TorchModel:
    embeds = module.num_classes == 0 or _is_image_tower(module)
    if request.features and not embeds:
        module.reset_classifier(0)
    embeds = embeds or request.features
    if request.size and hasattr(module, "set_input_size") and request.size != own_size(module):
        module.set_input_size(img_size=request.size)
    recipe = _preprocessing(module, request.size)
    is_published = weights.origin == "published"
    labels = None if embeds else _labels(module, is_published)
    assumed = None if is_published else f"timm's {module.pretrained_cfg.get('architecture', 'model')}"
    return TorchModel(name, module.eval(), weights, recipe, labels, embeds, assumed)


def own_size(module: Any) -> Size:
    """A module made with img_size keeps the published size in its settings."""
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    height, width = (
        size if isinstance(size, tuple) else module.pretrained_cfg.get("input_size", (224, 224))[-2:]
    )
    return height, width


def _preprocessing(module: Any, size: Size | None) -> Preprocessing:
    from timm.data import resolve_model_data_config  # type: ignore[attr-defined]

    settings = resolve_model_data_config(module)
    size, crop, mode = size or own_size(module), settings["crop_pct"], settings["crop_mode"]
    if len(settings["mean"]) != 3:
        raise InputError(
            f"This model takes {len(settings['mean'])} channels.", "Only RGB models are supported."
        )
    known = settings["interpolation"] in get_args(Interpolation)
    if mode == "border" or not known:
        warn(f"timm resizes for this model in a way that we lack ({mode}, {settings['interpolation']}).")
    interpolation: Interpolation = settings["interpolation"] if known else "bicubic"
    recipe = make_recipe(
        size, None if mode == "squash" else crop, interpolation, settings["mean"], settings["std"]
    )
    return (
        recipe.model_copy(update={"squash": before_crop(size, crop)})
        if mode == "squash" and crop < 1
        else recipe
    )


def _is_image_tower(module: Any) -> bool:
    """timm keeps CLIP's projection where a classifier would be."""
    from timm.data import infer_imagenet_subset  # type: ignore[attr-defined]

    settings = module.pretrained_cfg
    is_clip = "clip" in f"{settings.get('architecture')} {settings.get('tag')}"
    unchanged = module.num_classes == settings.get("num_classes") and not settings.get("label_names")
    return is_clip and unchanged and infer_imagenet_subset(module) is None


def _labels(module: Any, is_published: bool) -> Labels | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

    settings = module.pretrained_cfg
    names, descriptions = settings.get("label_names"), settings.get("label_descriptions")
    if names and len(names) == module.num_classes:
        labels = Labels(tuple(map(str, names)))
        if isinstance(descriptions, dict):
            return replace(
                labels, names=tuple(descriptions.get(name, name) for name in names), ids=labels.names
            )
        return labels
    if not (is_published and (subset := infer_imagenet_subset(module))):
        return None
    info = ImageNetInfo(subset)
    return Labels(tuple(info.label_descriptions()), tuple(info.label_names()))
