"""Which of a module's outputs is its one vector, by watching it run. No other result is dropped unasked."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from vitexport.errors import InputError, opt, warn
from vitexport.models.outputs import (
    WRAPPED,
    BareAdapter,
    Intercept,
    Place,
    dotted,
    is_vector_batch,
    listed,
    spelled,
    tensors_in,
    vectors_among,
)
from vitexport.models.request import Request
from vitexport.phrases import first_few

_HEAD = re.compile(r"(^|[._])(heads?|fc|classifier|last_linear)$")
_NO_HEAD = (nn.Identity, nn.Sequential, nn.Flatten, nn.Dropout, nn.LayerNorm, nn.BatchNorm1d)
_LOGITS = ("logits",)
_EMBEDDINGS = ("image_embeds", "pooler_output")
_USUAL_BY_PRODUCT = re.compile(
    r"(\w+_)?(hidden_states|last_hidden_state|attentions)|pooler_output|(cls|distillation)_logits"
)
"""As transformers names them."""
_LOSS = re.compile(r"(\w+_)?loss(es)?")
_ACTIVATION = re.compile(r"(\w+_)?(hidden(_state)?|feat(ure)?s?|attentions?|attn)(_weights)?")


@dataclass
class ForwardPass:
    outputs: dict[Place, Tensor] = field(default_factory=dict)
    linear: list[tuple[str, Tensor]] = field(default_factory=list)
    """The name and result of each linear layer that gave one vector for each image, in order."""
    emptied_heads: list[Tensor] = field(default_factory=list)
    """The results of layers that are named as a head, but hold no classifier."""
    read: set[Place] = field(default_factory=set)
    """The outputs that a layer with weights goes on to read."""
    idle: list[str] = field(default_factory=list)
    """The outermost layers that have weights, and of which none was used."""

    def made_by_linear(self, vector: Tensor) -> bool:
        return any(equal(vector, result) for _, result in self.linear)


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
    may_drop = asked is not None or request.may_drop_outputs
    if not may_drop and (results := _other_results(adapter, seen, example, vectors, request.features)):
        named = {place: outputs[place], **results}
        options = _options({at: vectors[at] for at in named if at in vectors})
        raise InputError(
            f"{request.source} gives {listed(named)}, and its task takes only one output.",
            f"{keep_all()} To export one and leave out the rest, pass {options}.",
        )
    if others:
        left = first_few(list(map(spelled, others)))
        warn(f"The model has {len(outputs)} outputs, and {spelled(place)} is taken. Left out: {left}.")
    return vectors[place]


def observe(adapter: BareAdapter, example: Tensor) -> ForwardPass:
    seen, module = ForwardPass(), adapter.get_submodule(WRAPPED)
    used: set[int] = set()

    def record(name: str, layer: nn.Module, _: Any, result: Any) -> None:
        if isinstance(result, Tensor) and result.ndim and result.numel() == len(example) * result.shape[-1]:
            vector = result.reshape(len(example), -1).clone()  # What follows may work in place.
            if isinstance(layer, nn.Linear):
                seen.linear.append((name, vector))
            else:
                seen.emptied_heads.append(vector)

    with ExitStack() as hooks, _on_each_call(lambda tensors: used.update(map(id, tensors))):
        for name, layer in module.named_modules():
            is_empty = _HEAD.search(name) and all(isinstance(each, _NO_HEAD) for each in layer.modules())
            if is_empty or isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        seen.outputs = adapter.all_outputs(example)
    seen.idle = _idle_layers(module, used)
    if len(seen.outputs) > 1:
        seen.read = _read_by_layers(adapter, example, seen.outputs)
    return seen


def equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float())


def parallel(first: Tensor, second: Tensor) -> bool:
    """Equal, or vectors of which one is the other normalised."""
    if first.ndim != 2 or first.shape != second.shape or first.shape[1] == 1:
        return equal(first, second)
    first, second = (functional.normalize(each.float()) for each in (first, second))
    return torch.allclose(first, second, atol=1e-6)


def _idle_layers(module: nn.Module, used: set[int], prefix: str = "") -> list[str]:
    idle = []
    for name, layer in module.named_children():
        weights = set(map(id, layer.parameters()))
        if weights & used:
            idle += _idle_layers(layer, used, f"{prefix}{name}.")
        elif weights and not isinstance(layer, torch.jit.ScriptModule):  # Whose calls are not seen.
            idle.append(prefix + name)
    return idle


def _read_by_layers(adapter: BareAdapter, example: Tensor, outputs: dict[Place, Tensor]) -> set[Place]:
    """In a second pass, so that no activation has to be kept. A head reads one token, or their mean."""
    forms = [(place, each.flatten(1)) for place, each in outputs.items() if is_vector_batch(each)]
    for place, tokens in outputs.items():
        if tokens.ndim == 3 and tokens.is_floating_point():
            forms += [(place, form) for form in (tokens, tokens[:, 0], tokens.mean(1))]
    weights, read = set(map(id, adapter.parameters())), set[Place]()

    def compare(tensors: list[Tensor]) -> None:
        if tensors and weights.intersection(map(id, tensors[1:])):
            read.update(place for place, form in forms if parallel(form, tensors[0]))

    with _on_each_call(compare):
        adapter.all_outputs(example)
    return read


def _on_each_call(listener: Callable[[list[Tensor]], None]) -> Intercept:
    """Shows `listener` the tensors that each PyTorch function is given."""

    def call(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        listener(list(tensors_in((arguments, keywords)).values()))
        return function(*arguments, **keywords)

    return Intercept(call)


def with_own_weights(adapter: BareAdapter, example: Tensor) -> set[Place]:
    """The outputs that need a matrix or a filter which the chosen output does not: they have a head.

    Autograd would know too, but not of frozen layers or of what runs under `no_grad`.
    """
    sources: Any = WeakIdKeyDictionary({each: {id(each)} for each in adapter.parameters() if each.ndim > 1})

    def propagate(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        given = list(tensors_in((arguments, keywords)).values())
        result = function(*arguments, **keywords)
        weights = set[int]().union(*(sources.get(each, ()) for each in given))
        for tensor in given[:1] if function is Tensor.__setitem__ else tensors_in(result).values():
            sources[tensor] = weights
        return result

    with Intercept(propagate):
        outputs = adapter.all_outputs(example)
    needs = {place: set(sources.get(tensor, ())) for place, tensor in outputs.items()}
    return {place for place, weights in needs.items() if weights - needs[adapter.chosen]}


def keep_all() -> str:
    return f"To keep every output as it is, pass {opt.task('raw')}."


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


def _other_results(
    adapter: BareAdapter, seen: ForwardPass, example: Tensor, vectors: Mapping[Place, Tensor], features: bool
) -> dict[Place, Tensor]:
    """The outputs that the chosen one is not made from, and that do not follow from it."""
    chosen = adapter.chosen
    # `features` asks for the classifiers to be left out.
    heads = [at for at, each in vectors.items() if features and seen.made_by_linear(each)]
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
            or any(_follows_from(vectors[each], tensor) for each in (chosen, *heads))
        )
    }
    # These names prove nothing alone: a head may predict `hearing_loss`, or give `mask_features`.
    scalars = {place for place, tensor in results.items() if tensor.ndim == 0}
    if likely := {
        at for at in results if _is_named(at, _ACTIVATION) or (at in scalars and _is_named(at, _LOSS))
    }:
        for place in likely - with_own_weights(adapter, example):
            del results[place]
    if scalars := scalars & results.keys():
        again = adapter.all_outputs(1 - 2 * example)
        # Such as CLIP's temperature.
        for place in (each for each in scalars if each in again and equal(again[each], results[each])):
            del results[place]
    return results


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
