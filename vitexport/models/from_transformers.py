"""`hf:REPO_OR_FOLDER`, with published, trained or random weights."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitexport.bundle.reading import sha256
from vitexport.bundle.records import Weights
from vitexport.errors import InputError, first_line, require
from vitexport.models import download, from_timm, state, transformers_video
from vitexport.models.checkpoint import Tensors
from vitexport.models.registry import HubRepository
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel, seeded
from vitexport.models.transformers_modules import describe, loading_quietly

_KEPT_WHOLE = re.compile("For(Image|Video)Classification|WithProjection|VisionModel$")
_OTHER_TASKS = re.compile(
    "For(?!ImageClassification|VideoClassification|PreTraining|MaskedImageModeling)[A-Z]"
)
_CLASSIFIER = re.compile(r"classifier(\.\w+)?\.weight$")


def load(request: Request) -> TorchModel:
    place, is_folder = request.source.name, Path(request.source.name).is_absolute()
    if _is_timm_model(place, is_folder, request):
        return from_timm.load(request, f"local-dir:{place}" if is_folder else f"hf-hub:{place}")
    transformers = require("transformers", extra="hf")
    options = {"trust_remote_code": request.trust_remote_code, "local_files_only": request.offline}
    with loading_quietly(request), seeded():
        config = transformers.AutoConfig.from_pretrained(place, **options)
        kind = _model_class(transformers, config)
        transformers_video.read_old_config(config)
        if request.random_weights:
            is_auto = hasattr(kind, "from_config")
            module = (
                kind.from_config(config, trust_remote_code=request.trust_remote_code)
                if is_auto
                else kind(config)
            )
            return describe(str(request.source), module.float(), Weights(origin="random"), request)
        if request.checkpoint:
            checkpoint, weights = state.open_checkpoint(request)
            kind = _fitted_to(checkpoint.tensors, transformers, config, kind)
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
        raise InputError(
            f"{architecture} does not classify or embed pictures or clips.", "Name a model that does."
        )
    if _KEPT_WHOLE.search(architecture):
        task = re.search("For(Image|Video)Classification", architecture)
        remote = f"AutoModel{task[0] if task else ''}"
        return getattr(transformers, architecture if hasattr(transformers, architecture) else remote)
    return transformers.AutoModel


def _fitted_to(tensors: Tensors, transformers: Any, config: Any, kind: Any) -> Any:
    """The class that has the checkpoint's head. The config gets its number of classes."""
    heads = [len(tensor) for key, tensor in tensors.items() if _CLASSIFIER.search(key)]
    if heads and heads[-1] != config.num_labels:
        config.num_labels = heads[-1]  # This also drops the repository's labels.
    if heads and "Classification" not in kind.__name__:
        for_video = transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING
        return (
            for_video.get(type(config), None)
            or transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
        )
    return transformers.MODEL_MAPPING[type(config)] if kind is transformers.AutoModel else kind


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
