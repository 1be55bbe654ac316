"""`hf:REPO_OR_FOLDER`, and transformers' modules. Preprocessing and labels are the repository's own."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import CRITICAL
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from vitexport.bundle.reading import sha256
from vitexport.bundle.records import Preprocessing, Size, Weights
from vitexport.errors import InputError, VitexportError, first_line, require, warn
from vitexport.media.labels import Labels
from vitexport.media.match_transform import match_transform
from vitexport.media.recipes import HALF, make_recipe, resized
from vitexport.models import download, from_timm, state
from vitexport.models.outputs import Adapter
from vitexport.models.registry import HubRepository
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel, seeded

_KEPT_WHOLE = re.compile("ForImageClassification|WithProjection|VisionModel$")
_OTHER_TASKS = re.compile("For(?!ImageClassification|PreTraining|MaskedImageModeling)[A-Z]")
_CLASSIFIER = re.compile(r"classifier(\.\w+)?\.weight$")


def load(request: Request) -> TorchModel:
    place, is_folder = request.source.name, Path(request.source.name).is_absolute()
    if _is_timm_model(place, is_folder, request):
        return from_timm.load(request, f"local-dir:{place}" if is_folder else f"hf-hub:{place}")
    transformers = require("transformers", extra="hf")
    options = {"trust_remote_code": request.trust_remote_code, "local_files_only": request.offline}
    with _loading(request), seeded():
        config = transformers.AutoConfig.from_pretrained(place, **options)
        kind = _model_class(transformers, config)
        if request.random_weights:
            module = getattr(kind, "from_config", kind)(config)
            return describe(str(request.source), module.float(), Weights(origin="random"), request)
        if request.checkpoint:
            checkpoint, weights = state.open_checkpoint(request)
            heads = [len(tensor) for key, tensor in checkpoint.tensors.items() if _CLASSIFIER.search(key)]
            if heads and heads[-1] != config.num_labels:
                config.num_labels = heads[-1]  # This also drops the repository's labels.
            if heads and "ForImageClassification" not in kind.__name__:
                kind = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            elif kind is transformers.AutoModel:
                kind = transformers.MODEL_MAPPING[type(config)]
            source: dict[str, Any] = {"pretrained_model_name_or_path": None, "state_dict": checkpoint.tensors}
        else:
            weights, source = _published(place, is_folder, request), {"pretrained_model_name_or_path": place}
        module, report = kind.from_pretrained(
            **source,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            dtype="float32",
            **options,
        )
    _require_whole(module, report, request)
    return describe(str(request.source), module, weights, request)


def describe(name: str, module: Any, weights: Weights, request: Request) -> TorchModel:
    vision = getattr(module.config, "vision_config", None) or module.config
    recipe, bgr, assumed = _preprocessing(module, vision, request)
    native = _pair(getattr(vision, "image_size", None))
    classifies = "Classification" in type(module).__name__
    method = "get_image_features" if hasattr(module, "get_image_features") and not classifies else "forward"
    takes = inspect.signature(getattr(module, method)).parameters
    if "pixel_values" not in takes:
        raise InputError(
            f"{name} is a {type(module).__name__}, which takes no pictures.", "Name an image model."
        )
    # CLIP and SigLIP take this among their keyword arguments.
    can_stretch = (
        "interpolate_pos_encoding" in takes or "clip" in vision.model_type or "siglip" in vision.model_type
    )
    stretch = {"interpolate_pos_encoding": True} if can_stretch and recipe.size != native else {}

    def call(wrapped: Any, images: Tensor) -> Tensor:
        output = getattr(wrapped, method)(pixel_values=images.flip(1) if bgr else images, **stretch)
        return output[0] if classifies else _embedding(output)

    labels = _labels(module.config) if classifies else None
    return TorchModel(name, Adapter(module, call), weights, recipe, labels, not classifies, assumed)


def _embedding(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    for name in ("image_embeds", "pooler_output"):
        if getattr(output, name, None) is not None:
            return getattr(output, name).flatten(1)
    tokens = output[0]
    return tokens[:, 0] if tokens.ndim == 3 else tokens.flatten(2).mean(2)


def _is_timm_model(place: str, is_folder: bool, request: Request) -> bool:
    """It also finds a wrong name, or no network, before the slow import of transformers."""
    path = Path(place, "config.json")
    if not is_folder:
        path = download.fetch_named(HubRepository(place, "config.json"), request.offline)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"{place} has no readable config.json ({first_line(error)}).",
            "Name a folder that save_pretrained() wrote.",
        ) from error
    return isinstance(config, dict) and "architecture" in config and "pretrained_cfg" in config


def _model_class(transformers: Any, config: Any) -> Any:
    architecture = (config.architectures or [""])[0]
    if _OTHER_TASKS.search(architecture):
        raise InputError(f"{architecture} does not classify or embed pictures.", "Name a model that does.")
    if _KEPT_WHOLE.search(architecture):
        remote = "AutoModelForImageClassification" if "Classification" in architecture else "AutoModel"
        return getattr(transformers, architecture if hasattr(transformers, architecture) else remote)
    return transformers.AutoModel


def _published(place: str, is_folder: bool, request: Request) -> Weights:
    file = Path(place, "model.safetensors")
    if not is_folder:
        # Ours shows a bar. Weights in shards or under another name are left to transformers.
        with suppress(InputError):
            file = download.fetch_named(HubRepository(place), request.offline)
    return Weights(
        origin="checkpoint" if is_folder else "published",
        source=place if is_folder else download.url_of(HubRepository(place, "")).partition("/resolve/")[0],
        sha256=sha256(file) if file.is_file() else None,
    )


def _require_whole(module: Any, report: dict[str, Any], request: Request) -> None:
    """transformers fills what a file lacks with random numbers."""
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("mask_token"))
    if missing and all(key.startswith("pooler.") for key in missing):
        module.pooler, missing = None, []  # The class token itself is then the embedding.
    found = [f"{key} is missing" for key in missing]
    found += [f"{key} is {list(got)}, not {list(wanted)}" for key, got, wanted in report["mismatched_keys"]]
    if request.checkpoint:
        found += [f"{key} has no place in it" for key in report["unexpected_keys"] if "pooler." not in key]
    if found:
        fix = "Check that config.json is the one that it was trained with."
        raise state.misfit(request.checkpoint or "The weights file", request.source, found, fix)


def _preprocessing(module: Any, vision: Any, request: Request) -> tuple[Preprocessing, bool, str | None]:
    """The recipe, whether the model takes BGR, and why the recipe is only assumed, if it is."""
    processor = _processor(
        request.source.name if request.source.kind == "hf" else module.name_or_path, request
    )
    if processor is None:
        size = request.size or _pair(getattr(vision, "image_size", None)) or (224, 224)
        return (
            make_recipe(size, None, "bilinear", HALF, HALF),
            False,
            "a model without a saved image processor",
        )

    settings = processor.to_dict()
    lengths = [side for side in dict(settings.get("size") or {}).values() if isinstance(side, int)]
    shares = (1, settings.get("crop_pct") or 1, 224 / 256)
    match = match_transform(
        lambda image: np.asarray(processor(image, return_tensors="np")["pixel_values"])[0],
        (int(side / share) for side in lengths for share in shares),
    )
    if match.error > 1:
        warn(f"{type(processor).__name__} does something that we lack. The nearest is used: {match.recipe}.")
    return resized(match.recipe, request.size or match.recipe.size), match.bgr, None


def _processor(place: str, request: Request) -> Any:
    import transformers

    if not place:
        return None
    local = request.offline or request.source.kind != "hf"
    with _loading(request):
        try:
            return transformers.AutoImageProcessor.from_pretrained(
                place, backend="pil", trust_remote_code=request.trust_remote_code, local_files_only=local
            )
        except OSError:
            if Path(place, "preprocessor_config.json").exists():
                raise
            return None


def _labels(config: Any) -> Labels | None:
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else Labels(names)


def _pair(size: Any) -> Size | None:
    return (size, size) if isinstance(size, int) else (size[0], size[1]) if size else None


@contextmanager
def _loading(request: Request) -> Iterator[None]:
    """Without transformers' own bars and reports, and with its errors as ours."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except (VitexportError, MemoryError):
        raise
    except Exception as error:  # Its errors share no base class.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{request.source} brings code of its own, which has not been run.",
                "Read it, and if you trust it, pass --trust-remote-code.",
            ) from error
        raise InputError(
            f"transformers cannot load {request.source}: {first_line(error)}.",
            "Check its files, or upgrade transformers.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
