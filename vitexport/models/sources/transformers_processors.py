"""What a transformers model's saved image processor does, as a preprocessing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import CRITICAL
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Preprocessing, Size
from vitexport.errors import InputError, VitexportError, first_line, opt, warn
from vitexport.media.transforms import make_preprocessing, match_transform, resized, uncropped, with_channels
from vitexport.models.checkpoints import libraries
from vitexport.models.request import Request

_PLAIN = {"do_pad": False, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "do_center_crop": False}
_STRIDE, _TEST_SIDE = 32, 128


def preprocessing_of(
    processor: Any, vision: Any, request: Request, *, at_one_size: bool
) -> tuple[Preprocessing, bool, str | None]:
    """The preprocessing, whether the model takes BGR, and why the preprocessing is only assumed, if it is."""
    channels = request.channels or getattr(vision, "num_channels", None) or 3
    size = request.size or pair(getattr(vision, "image_size", None)) or (224, 224)
    if processor is None:
        library = libraries.SCENIC if vision.model_type == "vivit" else libraries.TRANSFORMERS
        preprocessing = with_channels(library.preprocessing(size), channels)
        return preprocessing, False, "a model without a saved image processor"
    settings = processor.to_dict()
    if at_one_size and channels == 3:
        with suppress(TypeError, ValueError):  # Some also want boxes, points or a trimap.
            return *_at_one_size(processor, settings, request), None
    if at_one_size or channels != 3:
        stated = (settings.get(name) or 0.5 for name in ("image_mean", "image_std"))
        mean, std = (tuple(np.resize(each, channels).tolist()) for each in stated)
        assumed = "a processor that takes no plain RGB image"
        return make_preprocessing(size, None, "bilinear", mean, std), False, assumed
    lengths = [side for side in dict(settings.get("size") or {}).values() if isinstance(side, int)]
    fractions = (1, settings.get("crop_pct") or 1, 224 / 256)
    short_sides = (int(side / fraction) for side in lengths for fraction in fractions)
    match = match_transform(partial(_processed, processor), short_sides)
    if match.error > 1:
        name = type(processor).__name__
        warn(f"{name} does something that we lack. The nearest is used: {match.preprocessing}.")
    return resized(match.preprocessing, request.size or match.preprocessing.size), match.bgr, None


def _at_one_size(processor: Any, settings: dict[str, Any], request: Request) -> tuple[Preprocessing, bool]:
    """An engine has one shape, so a processor that keeps each image's proportions is made to stretch it."""
    own = {name: side for name, side in dict(settings.get("size") or {}).items() if side}
    height, width = size = request.size or _usual_size(own, settings.get("ensure_multiple_of") or 1)
    options: dict[str, Any] = {name: plain for name, plain in _PLAIN.items() if settings.get(name)}
    options["size"] = {"height": _TEST_SIDE, "width": _TEST_SIDE}
    match = match_transform(partial(_processed, processor, **options), ())
    pads = settings.get("do_pad") and ("max_height" in own or type(processor).__name__.startswith("Owlv2"))
    if not (request.size or own.keys() & {"height", "max_height"}):
        warn(f"Every image is stretched to {height}x{width}. Pass {opt.size} in your camera's proportions.")
    preprocessing = match.preprocessing.model_copy(update={"size": size})
    return uncropped(preprocessing, "letterbox-corner" if pads else "squash"), match.bgr


def _usual_size(own: dict[str, int], multiple: int) -> Size:
    """Where only the short side is given, that of a 4:3 landscape."""
    if "shortest_edge" in own:
        sides, multiple = (own["shortest_edge"], own["shortest_edge"] * 4 / 3), _STRIDE
    else:
        sides = tuple(own.get(name) or own.get(f"max_{name}", 224) for name in ("height", "width"))  # type: ignore[assignment]
    height, width = (max(round(side / multiple), 1) * multiple for side in sides)
    return height, width


def _processed(processor: Any, image: Image.Image, **options: Any) -> Floats:
    """Out of its batch and, from a video processor, out of its clip."""
    values: Floats = np.asarray(processor(image, return_tensors="np", **options)["pixel_values"])
    return values.reshape(-1, *values.shape[-3:])[0]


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
            "Check its files, or upgrade transformers.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
