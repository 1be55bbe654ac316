"""`timm:NAME`, and what a timm module's settings say about its preprocessing, labels and output."""

import difflib
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from PIL import Image
from torch import Tensor, nn

from vitexport.bundle import Floats, Preprocessing, Size, Training, Weights, format_size, sha256
from vitexport.data.labels import Labels
from vitexport.errors import InputError, as_input_error, first_line, opt, warn
from vitexport.extras import has_timm, require
from vitexport.media.transforms import make_preprocessing, squashed, with_channels
from vitexport.models.checkpoints import download, peft_adapters, state
from vitexport.models.checkpoints.reading import Tensors
from vitexport.models.outputs import BareAdapter
from vitexport.models.registry import HubRepository
from vitexport.models.request import ADAPTER_CONFIG, Request
from vitexport.models.torch_model import TorchModel, channels_of, seeded
from vitexport.models.upstream import Upstream
from vitexport.names import MAX_CHANNELS, Interpolation
from vitexport.tasks import task_class

_INTERPOLATIONS = get_args(Interpolation)


def load(request: Request, name: str) -> TorchModel:
    name = _resolve(name, request)
    create = partial(_create, name, request.size, in_chans=request.channels)
    if request.checkpoint:
        checkpoint, weights = state.open_checkpoint(request)
        module = _from_tensors(name, checkpoint.tensors, request, checkpoint.training.size)
    elif request.random_weights:
        module, weights = create(), Weights(origin="random")
    else:
        weights, overlay = _published(name, request)
        module = create(pretrained=True, pretrained_cfg_overlay=overlay)
    return describe(str(request.source), module, weights, request)


def _resolve(name: str, request: Request) -> str:
    """A name that timm can make without the network."""
    timm = require("timm", extra="timm")
    scheme, _, place = name.partition(":")
    if scheme in ("hf-hub", "hf_hub") or ("/" in name and not place and not Path(name).is_dir()):
        has_weights = request.checkpoint or request.random_weights
        files = ["config.json"] if has_weights else ["config.json", "model.safetensors"]
        paths = [download.fetch_named(HubRepository(place or name, file), request.offline) for file in files]
        return f"local-dir:{paths[0].parent}"
    if scheme == "local-dir":
        if Path(place, ADAPTER_CONFIG).exists():
            raise InputError(f"{place} has a peft adapter, which timm would ignore.", peft_adapters.BUILD_IT)
        return name
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=1)
        hint = f"Did you mean timm:{nearest[0]}? " if nearest else ""
        raise InputError(f"timm has no model named {name!r}.", f"{hint}timm.list_models() lists them.")
    architecture, _, tag = name.partition(".")
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise InputError(
            f"timm has no weights named {name!r}.", f"It has {', '.join(tagged) or 'none for it'}."
        )
    return name


def _published(name: str, request: Request) -> tuple[Weights, dict[str, Any] | None]:
    """The weights' record, and the settings that point timm at our download of them."""
    import timm

    if name.startswith("local-dir:"):
        return Weights(origin="published", source=request.source.name), None
    settings = timm.get_pretrained_cfg(name)
    if settings is None or not settings.hf_hub_id:
        raise InputError(
            f"timm has no weights for {name} on the Hugging Face Hub.",
            f"Pass {opt.checkpoint('FILE')} or {opt.random_weights(True)}.",
        )
    source = HubRepository(settings.hf_hub_id, settings.hf_hub_filename or "model.safetensors")
    path = download.fetch(source, offline=request.offline)
    weights = Weights(origin="published", source=download.url_of(source), sha256=sha256(path))
    return weights, {"file": str(path), "custom_load": source.file.endswith(".npz")}


def _create(name: str, size: Size | None, **options: Any) -> Any:
    import timm

    if size is None:
        with seeded(), as_input_error(f"timm cannot make {name}", "Check its files."):
            return timm.create_model(name, **options)
    try:
        with seeded():
            return timm.create_model(name, img_size=size[0] if size[0] == size[1] else size, **options)
    except MemoryError:
        raise
    except Exception as error:  # Each of its families fails in its own way.
        if isinstance(error, TypeError) and "img_size" in str(error):  # A CNN takes any size unasked.
            return _create(name, None, **options)
        raise InputError(
            f"timm cannot make {name} at size {format_size(size)}: {first_line(error)}.",
            f"Use its own size, {format_size(_own_size(_create(name, None)))}.",
        ) from error


def _from_tensors(name: str, tensors: Tensors, request: Request, stated: Size | None) -> nn.Module:
    """The classes are read from the head, and the size it was trained at from the position table."""
    module = _create(name, None)
    tensors = state.under_names(module.state_dict(), tensors)

    def weight_of(role: str, usual: str = "") -> Tensor | None:
        layers = module.pretrained_cfg.get(role) or usual
        return tensors.get(f"{layers if isinstance(layers, str) else layers[0]}.weight")

    head, stem, channels = weight_of("classifier", "head"), weight_of("first_conv"), request.channels
    classes = len(head) if head is not None else 0 if request.features else module.num_classes
    if not channels and stem is not None and stem.ndim == 4 and stem.shape[1] <= MAX_CHANNELS:
        channels = stem.shape[1]
    trained = _trained_size(module, tensors, stated or request.size)
    module = _create(name, trained, num_classes=classes, in_chans=channels)
    state.load_strictly(module, tensors, request)
    if request.size and trained != request.size and hasattr(module, "patch_embed"):
        own = format_size(_own_size(module))
        if not hasattr(module, "set_input_size"):
            raise InputError(
                f"timm cannot resize a trained {name}.", f"Use the checkpoint's own size, {own}."
            )
        warn(f"The checkpoint is taken to be trained at {own}, and is resized.")
    return module


def _trained_size(module: Any, tensors: Tensors, asked: Size | None) -> Size | None:
    ours, theirs = getattr(module, "pos_embed", None), tensors.get("pos_embed")
    grid = getattr(getattr(module, "patch_embed", None), "grid_size", None)
    if ours is None or theirs is None or grid is None or theirs.ndim != 3:
        return asked
    patches, patch = theirs.shape[1] - ours.shape[1] + math.prod(grid), _own_size(module)[0] // grid[0]
    # A table does not give its sides. A size that fits it is believed, unless the model's usual one does too.
    if asked and (asked[0] // patch) * (asked[1] // patch) == patches != math.prod(grid):
        return asked
    side = math.isqrt(max(patches, 1)) * patch
    return side, side


def describe(name: str, module: Any, weights: Weights, request: Request) -> TorchModel:
    """`num_classes` is not believed: it stays as it was when a head is replaced by hand."""
    classifier = _classifier(module)
    head = classifier or [getattr(module, "head", module)]
    is_stock = _is_timms(module)
    is_headless = not any(weight.ndim > 1 for part in head for weight in part.parameters())
    is_tower = request.task in (None, "embed") and _is_image_tower(module, head[0])
    embeds = is_stock and (is_headless or is_tower)
    if request.size and hasattr(module, "set_input_size") and request.size != _own_size(module):
        module.set_input_size(img_size=request.size)
    training = weights.training or Training()
    size = request.size or _own_size(module, training.size)
    settings = _settings(module.pretrained_cfg, training, size)
    preprocessing = _preprocessing(settings)
    channels = request.channels or channels_of(module.eval(), preprocessing.size)
    is_published = weights.origin == "published"
    labels = None if embeds else _labels(module, is_published)

    def remove_head() -> None:
        module.reset_classifier(0)
        module.eval()

    architecture = module.pretrained_cfg.get("architecture", "model")
    model = TorchModel(
        name,
        BareAdapter(module),
        weights,
        with_channels(preprocessing, channels),
        labels,
        "embed" if embeds else "classify",
        f"timm's settings for {_saved_by_timm(training) or architecture}",
        {"size": "the checkpoint"} if training.size else {},
        may_embed=is_headless,
        remove_head=remove_head if classifier and is_stock else None,
    )
    if _is_of_another(training, architecture):
        return model.doubting_preprocessing(f"this checkpoint, which was trained as {training.model}")
    if channels != 3 or (request.task and task_class(request.task).is_spatial):
        return model
    return model.with_upstream(_upstream(settings), (size,))


def as_its_script_trained(model: TorchModel) -> TorchModel:
    """For a built-in ViT. timm's script leaves out each setting that is its model's default."""
    training = model.weights.training or Training()
    if training.is_timms and has_timm() and (trained_as := _saved_by_timm(training)):
        settings = _settings({}, training, model.preprocessing.size)
        model = replace(
            model, preprocessing=_preprocessing(settings), origin=f"timm's settings for {trained_as}"
        )
        return model.without_doubt("preprocessing").with_upstream(
            _upstream(settings), (model.preprocessing.size,)
        )
    return model


def _saved_by_timm(training: Training) -> str | None:
    import timm

    return training.model if training.is_timms and training.model and timm.is_model(training.model) else None


def _is_of_another(training: Training, architecture: str) -> bool:
    """DeiT's script, say, names a timm model but has a preprocessing of its own."""
    import timm

    name = (training.model or "").partition(".")[0]
    return not training.is_timms and name != architecture and timm.is_model(name)


def _is_timms(module: nn.Module) -> bool:
    return str(getattr(module.forward, "__module__", "")).startswith("timm.")


def _classifier(module: Any) -> list[nn.Module]:
    """Empty if the part that held it, pooling and all, has been replaced."""
    try:
        found = module.get_classifier()
    except (AttributeError, TypeError, IndexError):
        return []
    return list(found) if isinstance(found, tuple | list) else [found]


def _own_size(module: Any, trained: Size | None = None) -> Size:
    """A module made with img_size keeps the published size in its settings."""
    size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    published = module.pretrained_cfg.get("input_size", (224, 224))
    return size if isinstance(size, tuple) else trained or (published[-2], published[-1])


def _settings(published: dict[str, Any], training: Training, size: Size) -> dict[str, Any]:
    """As timm's own scripts resolve them."""
    import timm
    from timm.data import resolve_data_config  # type: ignore[attr-defined]

    if trained_as := _saved_by_timm(training):
        own = timm.get_pretrained_cfg(trained_as) or timm.get_pretrained_cfg(trained_as.partition(".")[0])
        published = own.to_dict() if own else published
    stated: dict[str, Any] = {"input_size": (3, *size), "crop_pct": training.crop}
    stated |= {"crop_mode": training.crop_mode, "interpolation": training.interpolation}
    settings = resolve_data_config(stated, {"crop_pct": 0.875, **published})
    if normalisation := training.normalisation(3):
        settings["mean"], settings["std"] = normalisation
    return settings


def _preprocessing(settings: dict[str, Any]) -> Preprocessing:
    size, crop, mode = settings["input_size"][1:], settings["crop_pct"], settings["crop_mode"]
    interpolation: Any = (
        settings["interpolation"] if settings["interpolation"] in _INTERPOLATIONS else "bicubic"
    )
    made = make_preprocessing(size, crop, interpolation, settings["mean"], settings["std"])
    return squashed(made, crop) if mode == "squash" else made


def _upstream(settings: dict[str, Any]) -> Upstream:
    from timm.data import create_transform  # type: ignore[attr-defined]

    own: Any = create_transform(**settings)

    def transform(image: Image.Image) -> Floats:
        return own(image).numpy()

    is_matched = settings["crop_mode"] != "border" and settings["interpolation"] in _INTERPOLATIONS
    return Upstream("timm's transform", transform, is_matched=is_matched)


def _is_image_tower(module: Any, head: nn.Module) -> bool:
    """timm keeps CLIP's projection where a classifier would be."""
    from timm.data import infer_imagenet_subset  # type: ignore[attr-defined]

    settings = module.pretrained_cfg
    is_clip = re.search("clip|vit_pe_core", f"{settings.get('architecture')} {settings.get('tag')}")
    width = getattr(head, "out_features", module.num_classes if _is_timms(head) else None)
    unchanged = width == settings.get("num_classes") and not settings.get("label_names")
    return bool(is_clip) and unchanged and infer_imagenet_subset(module) is None


def _labels(module: Any, is_published: bool) -> Labels | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

    settings = module.pretrained_cfg
    names, descriptions = settings.get("label_names"), settings.get("label_descriptions")
    if names and len(names) == module.num_classes:
        ids = tuple(map(str, names))
        if isinstance(descriptions, dict):
            return Labels(tuple(descriptions.get(name, name) for name in names), ids)
        return Labels(ids)
    if not (is_published and (subset := infer_imagenet_subset(module))):
        return None
    info = ImageNetInfo(subset)
    return Labels(tuple(info.label_descriptions()), tuple(info.label_names()))
