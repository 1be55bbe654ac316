"""What a transformers module's config and processor say about its preprocessing, labels and output."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Preprocessing, Size, Weights
from vitexport.errors import InputError, VitexportError, first_line, warn
from vitexport.media.labels import Labels
from vitexport.media.match_transform import match_transform
from vitexport.media.recipes import resized
from vitexport.models import layouts, transformers_video
from vitexport.models.outputs import Adapter
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel


def describe(name: str, module: Any, weights: Weights, request: Request) -> TorchModel:
    vision = getattr(module.config, "vision_config", None) or module.config
    recipe, bgr, assumed = _preprocessing(module, vision, request)
    recipe = transformers_video.fit(name, module, recipe, request)
    native = _pair(getattr(vision, "image_size", None))
    classifies = "Classification" in type(module).__name__
    method = "get_image_features" if hasattr(module, "get_image_features") and not classifies else "forward"
    takes = inspect.signature(getattr(module, method)).parameters
    if "pixel_values" not in takes:
        raise InputError(
            f"{name} is a {type(module).__name__}, which takes no pictures.", "Name an image or video model."
        )
    # CLIP and SigLIP take this among their keyword arguments.
    can_stretch = (
        "interpolate_pos_encoding" in takes or "clip" in vision.model_type or "siglip" in vision.model_type
    )
    stretch = {"interpolate_pos_encoding": True} if can_stretch and recipe.size != native else {}

    def call(wrapped: Any, images: Tensor) -> Tensor:
        output = getattr(wrapped, method)(pixel_values=images.flip(-3) if bgr else images, **stretch)
        return output[0] if classifies else _embedding(output)

    labels = _labels(module.config) if classifies else None
    multi_label = getattr(module.config, "problem_type", None) == "multi_label_classification"
    return TorchModel(
        name, Adapter(module, call), weights, recipe, labels, not classifies, assumed, multi_label
    )


def _embedding(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    for name in ("image_embeds", "pooler_output"):
        if getattr(output, name, None) is not None:
            return getattr(output, name).flatten(1)
    tokens = output[0]
    return tokens[:, 0] if tokens.ndim == 3 else tokens.flatten(2).mean(2)


def _preprocessing(module: Any, vision: Any, request: Request) -> tuple[Preprocessing, bool, str | None]:
    """The recipe, whether the model takes BGR, and why the recipe is only assumed, if it is."""
    processor = _processor(
        request.source.name if request.source.kind == "hf" else module.name_or_path, request
    )
    if processor is None:
        size = request.size or _pair(getattr(vision, "image_size", None)) or (224, 224)
        return (
            (layouts.SCENIC if vision.model_type == "vivit" else layouts.TRANSFORMERS).preprocessing(size),
            False,
            "a model without a saved image processor",
        )

    settings = processor.to_dict()
    lengths = [side for side in dict(settings.get("size") or {}).values() if isinstance(side, int)]
    shares = (1, settings.get("crop_pct") or 1, 224 / 256)
    match = match_transform(
        lambda image: _one_picture(np.asarray(processor(image, return_tensors="np")["pixel_values"])),
        (int(side / share) for side in lengths for share in shares),
    )
    if match.error > 1:
        warn(f"{type(processor).__name__} does something that we lack. The nearest is used: {match.recipe}.")
    return resized(match.recipe, request.size or match.recipe.size), match.bgr, None


def _one_picture(values: Floats) -> Floats:
    """Out of its batch and, from a video processor, out of its clip."""
    return values.reshape(-1, *values.shape[-3:])[0]


def _processor(place: str, request: Request) -> Any:
    import transformers

    if not place:
        return None
    local = request.offline or request.source.kind != "hf"
    with loading_quietly(request):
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
def loading_quietly(request: Request) -> Iterator[None]:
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
