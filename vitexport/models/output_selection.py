"""Which of a module's outputs is its one vector. No other result is dropped unasked."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from vitexport.errors import InputError, opt, warn
from vitexport.models.dataflow import ForwardPass, equal, with_own_weights
from vitexport.models.named_outputs import keep_all
from vitexport.models.outputs import BareAdapter, Place, dotted, listed, spelled, tensors_in, vectors_among
from vitexport.models.request import Request
from vitexport.phrases import first_few

_LOGITS = ("logits",)
_EMBEDDINGS = ("image_embeds", "pooler_output")
_USUAL_BY_PRODUCT = re.compile(
    r"(\w+_)?(hidden_states|last_hidden_state|attentions)|pooler_output|(cls|distillation)_logits"
)
"""As transformers names them."""
_LOSS = re.compile(r"(\w+_)?loss(es)?")
_ACTIVATION = re.compile(r"(\w+_)?(hidden(_state)?|feat(ure)?s?|attentions?|attn)(_weights)?")


def select_output(adapter: BareAdapter, seen: ForwardPass, example: Tensor, request: Request) -> Tensor:
    """Sets the adapter to it, and returns its value for the example."""
    outputs = seen.outputs
    vectors = {at: each for at, each in vectors_among(outputs, example).items() if each.is_floating_point()}
    if not vectors:
        raise InputError(
            f"{request.source} gives no vector of floats, only {listed(outputs)}.",
            "It must return its logits or values, before any argmax or threshold. " + keep_all(),
        )
    asked = request.keep_output
    place = _likeliest(vectors, seen, request.features) if asked is None else _named(vectors, outputs, asked)
    adapter.chosen, others = place, [each for each in outputs if each != place]
    if asked is None and not request.may_drop_outputs:
        _refuse_second_result(adapter, seen, example, vectors, request)
    if others:
        left = first_few(list(map(spelled, others)))
        warn(f"The model has {len(outputs)} outputs, and {spelled(place)} is taken. Left out: {left}.")
    return vectors[place]


def _options(vectors: Mapping[Place, Tensor]) -> str:
    return " or ".join(f"{opt.keep_output(dotted(place))}" for place in vectors)


def _named(vectors: Mapping[Place, Tensor], outputs: Mapping[Place, Tensor], name: str) -> Place:
    for place in vectors:
        if name in (dotted(place), spelled(place)):
            return place
    raise InputError(
        f"The model has no output {name} that is one vector for each image. It gives {listed(outputs)}.",
        f"Leave out {opt.keep_output}." if () in vectors else f"Pass {_options(vectors)}.",
    )


def _likeliest(vectors: Mapping[Place, Tensor], seen: ForwardPass, features: bool) -> Place:
    """Logits are what a linear layer has just made, and no layer reads. Features are the opposite."""

    def rank(place: Place) -> tuple[bool, ...]:
        is_named = bool(place) and place[-1] in (_EMBEDDINGS if features else _LOGITS)
        is_result = not _is_named(place, _USUAL_BY_PRODUCT, _LOSS, _ACTIVATION)
        is_made, is_read = seen.made_by_linear(vectors[place]), place in seen.read
        if features:
            return is_named, is_read, vectors[place].shape[1] > 1, not is_made
        return is_named, is_made, not is_read, is_result

    return max(vectors, key=rank)


def _refuse_second_result(
    adapter: BareAdapter,
    seen: ForwardPass,
    example: Tensor,
    vectors: Mapping[Place, Tensor],
    request: Request,
) -> None:
    """The others may be what the chosen output is made from, or follows from it. A second result may not."""
    chosen = adapter.chosen
    # `features` asks for the classifiers to be left out.
    logits = [
        each
        for place, each in vectors.items()
        if place == chosen or (request.features and seen.made_by_linear(each))
    ]
    results = {
        place: tensor
        for place, tensor in seen.outputs.items()
        if not (
            place == chosen
            or place in seen.read
            or _is_named(place, _USUAL_BY_PRODUCT)
            or (place[-1:] == ("loss",) and tensor.ndim == 0)
            or _is_attention(tensor)
            or equal(tensor, example)
            or any(_follows_from(each, tensor) for each in logits)
        )
    }
    # These names prove nothing alone: a head may predict `hearing_loss`, or give `mask_features`.
    if likely := [
        place
        for place, tensor in results.items()
        if _is_named(place, _ACTIVATION) or (_is_named(place, _LOSS) and tensor.ndim == 0)
    ]:
        for place in set(likely) - with_own_weights(adapter, example):
            del results[place]
    if scalars := [place for place, tensor in results.items() if tensor.ndim == 0]:
        with torch.no_grad():
            again = tensors_in(adapter.all_outputs(1 - 2 * example))
        # Such as CLIP's temperature.
        for place in (each for each in scalars if each in again and equal(again[each], results[each])):
            del results[place]
    if results:
        named = {chosen: seen.outputs[chosen], **results}
        options = _options({place: vectors[place] for place in named if place in vectors})
        raise InputError(
            f"{request.source} gives {listed(named)}, and its task takes only one output.",
            f"{keep_all()} To export one and leave out the rest, pass {options}.",
        )


def _is_named(place: Place, *names: re.Pattern[str]) -> bool:
    return any(isinstance(key, str) and name.fullmatch(key) for key in place for name in names)


def _is_attention(tensor: Tensor) -> bool:
    """Square, and each row is a softmax."""
    if tensor.ndim < 3 or not tensor.is_floating_point() or not tensor.shape[-1] == tensor.shape[-2] > 1:
        return False
    return bool(tensor.min() >= 0) and torch.allclose(tensor.sum(-1), tensor.new_ones(()), atol=1e-4)


def _follows_from(logits: Tensor, tensor: Tensor) -> bool:
    """The logits again, their scores, or the best class and its score."""
    scores = logits.softmax(1)
    forms = [logits, logits.sigmoid()]
    if logits.shape[1] > 1:
        forms += [scores, logits.log_softmax(1), scores.amax(1)]
        forms += [logits.argmax(1)] * (not tensor.is_floating_point())
    return any(equal(form.flatten(), tensor.flatten()) for form in forms)
