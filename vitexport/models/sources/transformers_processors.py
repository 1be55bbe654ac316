"""What a transformers model's saved image processor does, as a preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from logging import CRITICAL
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Preprocessing, Size
from vitexport.errors import InputError, VitexportError, first_line, opt
from vitexport.media.matching import Match, Transform, match_transform
from vitexport.media.transforms import make_preprocessing, resized, with_channels
from vitexport.models.checkpoints import libraries
from vitexport.models.request import Request

_matches: dict[tuple[type, str], Match] = {}


def match_of(processor: Any, channels: int) -> Match | None:
    """None for one that takes no plain RGB image: some also want boxes, points or a trimap."""
    if processor is None or channels != 3:
        return None
    # A model is loaded once for each of its sizes, and matching a large processor takes seconds.
    if (key := (type(processor), processor.to_json_string())) not in _matches:
        try:
            _matches[key] = match_transform(transform_of(processor))
        except (TypeError, ValueError, KeyError):
            return None
    return _matches[key]


def transform_of(processor: Any, *, bgr: bool = False) -> Transform:
    return partial(_processed, processor, -1 if bgr else 1)


def _processed(processor: Any, order: int, image: Image.Image) -> Floats:
    """Out of its batch and, from a video processor, out of its clip."""
    values: Floats = processor(image, return_tensors="pt")["pixel_values"].float().numpy()
    if values.ndim < 4 or values.size != 3 * values.shape[-2] * values.shape[-1]:
        raise InputError(
            f"{type(processor).__name__} cuts an image into patches or tiles, and a bundle takes it whole.",
            "Name a model of one fixed resolution. For SigLIP 2, that is one without NaFlex.",
        )
    return values.reshape(values.shape[-3:])[::order]


def preprocessing_of(
    processor: Any, match: Match | None, vision: Any, channels: int, size: Size | None
) -> Preprocessing:
    backbone = getattr(vision, "backbone_config", None)
    configured = pair(getattr(vision, "image_size", None) or getattr(backbone, "image_size", None))
    if match:
        return resized(match.preprocessing, size or next(iter(match.sizes), configured or (480, 640)))
    if processor is None:
        library = libraries.SCENIC if vision.model_type == "vivit" else libraries.TRANSFORMERS
        return with_channels(library.preprocessing(size or configured or (224, 224)), channels)
    settings = processor.to_dict()
    sides = [dict(settings.get("size") or {}).get(name) for name in ("height", "width")]
    size = size or (pair(sides) if all(sides) else configured) or (224, 224)
    stated = (settings.get(name) or 0.5 for name in ("image_mean", "image_std"))
    mean, std = (tuple(np.resize(each, channels).tolist()) for each in stated)
    return make_preprocessing(size, None, "bilinear", mean, std)


def saved_at(module: Any, request: Request) -> tuple[str, dict[str, Any]]:
    """Where its processor and tokenizer are, if anywhere, and `from_pretrained`'s options for them."""
    is_named = request.source.kind == "hf"
    local = request.offline or not is_named
    options = {"trust_remote_code": request.trust_remote_code, "local_files_only": local}
    return request.source.name if is_named else module.name_or_path, options


def saved_processor(module: Any, request: Request) -> Any:
    import transformers

    place, options = saved_at(module, request)
    if not place:
        return None
    with loading_quietly(request):
        try:
            return transformers.AutoImageProcessor.from_pretrained(place, backend="pil", **options)
        except OSError:
            if Path(place, "preprocessor_config.json").exists():
                raise
            return None


def pair(size: Any) -> Size | None:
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
                f"Read it, and if you trust it, pass {opt.trust_remote_code(True)}.",
            ) from error
        raise InputError(
            f"transformers cannot load {request.source}: {first_line(error)}.",
            "Check its files, and that the hf extra is installed. Or upgrade transformers.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
