"""What a transformers module's config and processor say about its preprocessing, labels and output."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Size, Weights
from vitexport.data.labels import Labels
from vitexport.errors import InputError, VitexportError, first_line, warn
from vitexport.media.recipes import HALF, match_transform, resized
from vitexport.models.architectures.vivit import resize_positions
from vitexport.models.checkpoints import layouts
from vitexport.models.outputs import BareAdapter
from vitexport.models.request import Request
from vitexport.models.sources.built_in_video import require_whole_tubelets
from vitexport.models.torch_model import TorchModel

PRETRAINING = "PreTraining|MaskedImageModeling"
_CLASSIFIES = re.compile("For(Image|Video)Classification")
_OTHER_TASKS = re.compile(f"For(?!ImageClassification|VideoClassification|{PRETRAINING})[A-Z]")
_OF_AN_ENCODER = {"last_hidden_state", "pooler_output", "image_embeds", "hidden_states", "attentions"}
_VIVIT_STRIDE = 2
_NORMALISED_TWICE = ((0.75,) * 3, (0.25,) * 3)
"""The mean and deviation that ViViT's processor amounts to by default: pixels from -3 to 1."""


def describe(name: str, module: Any, weights: Weights, request: Request) -> TorchModel:
    from transformers.utils.generic import ModelOutput

    vision = getattr(module.config, "vision_config", None) or module.config
    recipe, bgr, assumed = _preprocessing(module, vision, request)
    recipe = _for_clips(name, module, recipe, request)
    native = _pair(getattr(vision, "image_size", None))
    classifies = any(_CLASSIFIES.search(kind.__name__) for kind in type(module).__mro__)
    is_stock = str(getattr(module.forward, "__module__", "")).startswith("transformers.")
    if is_stock:
        module = _without_pretraining_head(module)
        module.config.return_dict = vision.return_dict = True  # In a tuple the outputs have no names.
    method, takes = "forward", inspect.signature(module.forward).parameters
    if hasattr(module, "get_image_features") and not classifies and (is_stock or "input_ids" in takes):
        warn(
            f"{name} also has a text tower, which is left out: the bundle gives the image tower's embeddings."
        )
        method, takes = "get_image_features", inspect.signature(module.get_image_features).parameters
    if "pixel_values" not in takes and (is_stock or "input_ids" in takes):
        raise InputError(
            f"{name} is a {type(module).__name__}, which takes no images.", "Name an image or video model."
        )
    # CLIP and SigLIP take this among their keyword arguments.
    can_stretch = "interpolate_pos_encoding" in takes or re.search("clip|siglip", vision.model_type)
    options = {"interpolate_pos_encoding": True} if can_stretch and recipe.size != native else {}
    embeds = method != "forward" or (is_stock and not classifies)

    def call(wrapped: Any, images: Tensor) -> Any:
        pixels, function = images.flip(-3) if bgr else images, getattr(wrapped, method)
        output = function(pixel_values=pixels, **options) if "pixel_values" in takes else function(pixels)
        is_encoded = isinstance(output, ModelOutput) and set(output) <= _OF_AN_ENCODER
        return _embedding(output) if embeds or is_encoded else output

    return TorchModel(
        name,
        BareAdapter(module, call),
        weights,
        recipe,
        _labels(module.config),
        "embed" if embeds else "classify",
        assumed,
        may_embed=not classifies,
    )


def require_known_task(architecture: str) -> None:
    if _OTHER_TASKS.search(architecture):
        raise InputError(
            f"{architecture} does not classify or embed images or clips.", "Name a model that does."
        )


def _without_pretraining_head(module: Any) -> Any:
    """Of one of transformers' own classes. Any other head that gives no classes is refused."""
    architecture = module.forward.__qualname__.partition(".")[0]
    require_known_task(architecture)
    if not re.search(f"For({PRETRAINING})", architecture):
        return module
    warn(f"The head of {architecture} served its pretraining, and is left out.")
    return module.base_model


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
    processor = _processor(module, request)
    if processor is None:
        size = request.size or _pair(getattr(vision, "image_size", None)) or (224, 224)
        layout = layouts.SCENIC if vision.model_type == "vivit" else layouts.TRANSFORMERS
        return layout.preprocessing(size), False, "a model without a saved image processor"

    settings = processor.to_dict()
    lengths = [side for side in dict(settings.get("size") or {}).values() if isinstance(side, int)]
    fractions = (1, settings.get("crop_pct") or 1, 224 / 256)
    match = match_transform(
        lambda image: _one_image(np.asarray(processor(image, return_tensors="np")["pixel_values"])),
        (int(side / fraction) for side in lengths for fraction in fractions),
    )
    if match.error > 1:
        warn(f"{type(processor).__name__} does something that we lack. The nearest is used: {match.recipe}.")
    return resized(match.recipe, request.size or match.recipe.size), match.bgr, None


def _one_image(values: Floats) -> Floats:
    """Out of its batch and, from a video processor, out of its clip."""
    return values.reshape(-1, *values.shape[-3:])[0]


def _processor(module: Any, request: Request) -> Any:
    import transformers

    place = request.source.name if request.source.kind == "hf" else module.name_or_path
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
                "Read it, and if you trust it, pass `trust_remote_code=True`.",
            ) from error
        raise InputError(
            f"transformers cannot load {request.source}: {first_line(error)}.",
            "Check its files, or upgrade transformers.",
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _for_clips(name: str, module: Any, recipe: Preprocessing, request: Request) -> Preprocessing:
    """The recipe for its clips. A ViViT is changed in place to take the frames and the size asked for."""
    config = module.config
    if not getattr(config, "num_frames", None):
        if request.frames or request.frame_stride:
            raise InputError(f"{name} is not a video model.", "Leave out `frames` and `frame_stride`.")
        return recipe
    frames, stride = request.frames or config.num_frames, request.frame_stride
    if config.model_type == "vivit":
        _resize_vivit(module.base_model.embeddings, config, frames, recipe)
        recipe, stride = _as_vivit_was_trained(recipe), stride or _VIVIT_STRIDE
    elif frames != config.num_frames:
        raise InputError(
            f"{name} takes clips of {config.num_frames} frames, and only a ViViT can be given others.",
            "Leave out `frames`. To cover more time, raise `frame_stride`.",
        )
    elif stride is None:
        warn(f"{name} does not say how far apart its frames are. Without `frame_stride` it gets all.")
    return recipe.model_copy(update={"frames": frames, "frame_stride": stride or 1})


def _as_vivit_was_trained(recipe: Preprocessing) -> Preprocessing:
    if not np.allclose((recipe.mean, recipe.std), _NORMALISED_TWICE, atol=1e-3):
        return recipe
    warn(
        "Its processor normalises twice, to pixels from -3 to 1. ViViT's own -1 to 1 is used. "
        "If you fine-tuned through that processor, pass `mean=0.75, std=0.25`."
    )
    return recipe.model_copy(update={"mean": HALF, "std": HALF})


def _resize_vivit(embeddings: Any, config: Any, frames: int, recipe: Preprocessing) -> None:
    """transformers' own resizing takes the whole table for one image."""
    tubelet, rows, columns = config.tubelet_size
    require_whole_tubelets(frames, tubelet)
    height, width = embeddings.patch_embeddings.image_size
    before = config.num_frames // tubelet, height // rows, width // columns
    after = frames // tubelet, recipe.size[0] // rows, recipe.size[1] // columns
    if before[0] != after[0]:
        warn(f"The model was trained on {before[0]} time steps. Positions are resized to {after[0]}.")
    table = resize_positions(embeddings.position_embeddings.data, before, after)
    embeddings.position_embeddings = nn.Parameter(table)
    config.num_frames = frames
    config.image_size = embeddings.image_size = embeddings.patch_embeddings.image_size = recipe.size
