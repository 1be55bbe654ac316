"""`prompts`: the text tower runs once, and what it gives becomes a head. The board needs no tokenizer."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitexport.errors import InputError, opt
from vitexport.models.request import NEEDS_A_TEXT_TOWER, Request
from vitexport.models.sources.transformers_processors import loading_quietly, saved_at

_PROMPTS_AT_ONCE = 64


def detects_by_text(module: Any) -> bool:
    return hasattr(module, "class_predictor") and hasattr(module, "image_embedder")


@dataclass(frozen=True)
class ZeroShot:
    forward: Callable[..., Any]
    """The module with its new head, on pixels."""
    original: Callable[..., Any] | None
    """The model as it was, on pixels and those prompts. None where they are too many to run at once."""


def with_prompts(module: Any, request: Request) -> ZeroShot:
    """In place, the module gains the head and loses its text tower."""
    towers = next((each for each in module.modules() if hasattr(each, "get_text_features")), None)
    is_known = detects_by_text(module) or (towers is module and hasattr(module, "logit_scale"))
    if towers is None or not is_known:
        raise InputError(
            f"{opt.prompts} {NEEDS_A_TEXT_TOWER}", f"Leave it out for this {type(module).__name__}."
        )
    batches, tower = (
        list(_token_batches(module, request)),
        (towers.text_model, getattr(towers, "text_projection", None)),
    )
    with torch.no_grad():
        texts = functional.normalize(torch.cat([_pooled(towers.get_text_features(**it)) for it in batches]))
        towers.text_model = towers.text_projection = None
        if detects_by_text(module):
            module.register_buffer("prompts", texts)
        else:
            module.head = nn.Linear(*texts.shape[::-1])
            module.head.weight.copy_(module.logit_scale.exp() * texts)
            module.head.bias.fill_(float(getattr(module, "logit_bias", 0)))
    tokens = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
    encode, encoded = tower[0].forward, list[Any]()

    def encoded_once(*arguments: Any, **keywords: Any) -> Any:
        encoded[:] = encoded or [encode(*arguments, **keywords)]
        return copy(encoded[0])

    def original(**inputs: Any) -> Any:
        towers.text_model, towers.text_projection = tower
        tower[0].forward = encoded_once
        try:
            return module(**inputs, **tokens)
        finally:
            towers.text_model = towers.text_projection = None

    return ZeroShot(_detect if detects_by_text(module) else _classify, None if batches[4:] else original)


def _classify(module: Any, pixels: Tensor, **options: Any) -> Tensor:
    features = _pooled(module.get_image_features(pixel_values=pixels, **options))
    return module.head(functional.normalize(features))


def _detect(module: Any, pixels: Tensor, **options: Any) -> dict[str, Tensor]:
    maps = module.image_embedder(pixel_values=pixels, **options)[0]
    tokens = maps.flatten(1, 2)
    logits = module.class_predictor(tokens, module.prompts[None])[0]
    return {"logits": logits, "pred_boxes": module.box_predictor(tokens, maps, **options)}


def _pooled(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output.pooler_output


def _token_batches(module: Any, request: Request) -> Iterator[dict[str, Tensor]]:
    import transformers

    place, options = saved_at(module, request)
    prompts, longest = list(request.prompts or ()), module.config.text_config.max_position_embeddings
    with loading_quietly(request):
        tokenizer: Any = place and transformers.AutoTokenizer.from_pretrained(place, **options)
        # Without its files, a tokenizer loads with nothing but its special tokens.
        if not place or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(
                f"{request.source} has no tokenizer, which {opt.prompts} needs.",
                "Save its processor beside it with save_pretrained(), and name that folder as hf:FOLDER.",
            )
        for prompt, length in zip(prompts, map(len, tokenizer(prompts)["input_ids"]), strict=True):
            if length > longest:
                cause = f"The prompt {prompt[:60]!r} has {length} tokens, and the model reads {longest}."
                raise InputError(cause, "Shorten it.")
        # SigLIP reads the last position, and was trained with its prompts padded so.
        tokens = tokenizer(prompts, padding="max_length", max_length=longest, return_tensors="pt")
    names = tokens.keys() & {"input_ids", "attention_mask"}
    for first in range(0, len(prompts), _PROMPTS_AT_ONCE):
        yield {name: tokens[name][first : first + _PROMPTS_AT_ONCE] for name in names}
