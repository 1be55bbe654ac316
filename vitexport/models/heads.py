"""What a model's output means. Its source may say so, but the real output and the user have the last word."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from vitexport.errors import InputError, opt, warn
from vitexport.models.dataflow import ForwardPass, equal, observe, parallel
from vitexport.models.named_outputs import recognised, with_named_outputs, without_task
from vitexport.models.output_selection import select_output
from vitexport.models.outputs import WRAPPED, BareAdapter, tensors_in, vectors_among
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel
from vitexport.phrases import first_few
from vitexport.tasks import task_class

_PROJECTION = re.compile(r"(proj|embed)[^.]*$")


def resolve_task(model: TorchModel, example: Tensor, request: Request) -> TorchModel:
    """The model with the task that was asked for or else its own, and with that task's outputs.

    Only "embed" changes the module. Any other task leaves its outputs untouched.
    """
    is_bare, task = isinstance(model.module, BareAdapter), request.task or model.task
    if is_bare or task_class(task).needs:
        with torch.no_grad():
            call = model.module.all_outputs if isinstance(model.module, BareAdapter) else model.module
            tensors = tensors_in(call(example.clone()))
        if not (request.task or request.keep_output or task_class(task).needs):
            task = recognised(tensors, example) or task
        if task_class(task).needs:
            return with_named_outputs(model, task, tensors, example, request)
        has_other_head = model.has_unknown_head or task_class(model.task).needs
        if (has_other_head and not request.keep_output) or not vectors_among(tensors, example):
            raise without_task(request.source, tensors, example)
        model = replace(model, task="classify", stated={}) if has_other_head else model
    if model.embeds and request.task not in (None, "embed"):
        raise InputError(
            f"{model.name} has no head, so it cannot {request.task}: it gives embeddings.",
            f"Leave out {opt.task}, or export the model together with its head.",
        )
    if not isinstance(model.module, BareAdapter):
        if request.keep_output is not None:
            raise InputError(f"{model.name} gives one output.", f"Leave out {opt.keep_output}.")
        return model
    seen = observe(model.module, example)
    output = select_output(model.module, seen, example, request)
    if model.embeds:
        return replace(model, labels=None)
    model = _task_from_config(model, seen, output)
    if request.features:
        if request.keep_output is None and model.module.chosen not in seen.read:
            _remove_head(model, seen, output)
        model = replace(model, task="embed")
    elif request.task:
        model = replace(model, task=request.task)
    else:
        model = _task_from_output(model, seen, output)
    if seen.idle:
        warn(f"These layers take no part in the model's output, and are left out: {first_few(seen.idle)}.")
    return replace(model, labels=None) if model.embeds else model


def _task_from_config(model: TorchModel, seen: ForwardPass, output: Tensor) -> TorchModel:
    """A transformers config says what its head was trained for, also from inside a training wrapper."""
    head = next((f"{name}." for name, result in seen.linear if equal(result, output)), "")
    path = f"{WRAPPED}.{head}"
    owners = (each for name, each in model.module.named_modules() if path.startswith(f"{name}."))
    problems = {getattr(getattr(each, "config", None), "problem_type", None) for each in owners}
    if "regression" in problems:
        return replace(model, task="regress")
    return replace(model, multi_label="multi_label_classification" in problems)


def _task_from_output(model: TorchModel, seen: ForwardPass, output: Tensor) -> TorchModel:
    width = output.shape[1]
    if model.task != "classify" and not _is_headless(seen, output):
        return model
    if reason := _why_an_embedding(model, seen, output):
        warn(
            f"{reason}, so its output is taken for an embedding. "
            f"To settle that, pass {opt.features(True)}, "
            f"or else {opt.task('classify')} or {opt.task('regress')}."
        )
        return replace(model, task="embed")
    if width == 1 and not model.multi_label:
        warn(
            f"The model's one output is taken for a class's. If it is a quantity, pass {opt.task('regress')}."
        )
    elif model.weights.origin == "onnx":
        warn(f"The file's output is taken for classes. If it is an embedding, pass {opt.features(True)}.")
    elif model.remove_head is None and not any(result.shape[1] == width for _, result in seen.linear):
        warn(
            "The model ends in no linear layer. "
            f"If it gives embeddings and not classes, pass {opt.features(True)}."
        )
    return model


def _why_an_embedding(model: TorchModel, seen: ForwardPass, output: Tensor) -> str | None:
    if _is_headless(seen, output):
        return "The model's head is empty"
    lengths, is_one_hot = output.float().norm(dim=1), bool((output.amax(1) > 0.999).all())
    if output.shape[1] > 1 and not is_one_hot and torch.allclose(lengths, torch.ones(())):
        return "The model normalises to length 1"
    last = [name for name, result in seen.linear if result.shape == output.shape][-1:]
    if model.may_embed and all(_PROJECTION.search(name) or "pooler" in name for name in last):
        return "The model ends in no classifier"
    return None


def _is_headless(seen: ForwardPass, output: Tensor) -> bool:
    """An Identity may also stand after the real head."""
    return any(parallel(each, output) and not seen.made_by_linear(each) for each in seen.emptied_heads)


def _remove_head(model: TorchModel, seen: ForwardPass, output: Tensor) -> None:
    """Its library's way, or else the linear layer whose result is the output, or the two whose mean is."""
    is_embedding = _why_an_embedding(model, seen, output)
    if model.remove_head and not is_embedding:
        model.remove_head()
        return
    calls = [(name, result) for name, result in seen.linear if result.shape == output.shape]
    # Of several heads, the chosen one need not run last.
    alone = [call for call in calls if equal(call[1], output)][-1:]
    for last in filter(None, () if is_embedding else (alone, calls[-2:])):
        names = [name for name, _ in last]
        mean = torch.stack([each for _, each in last]).mean(0)
        if not _PROJECTION.search(names[-1]) and equal(mean, output):
            for name in names:
                model.module.set_submodule(f"{WRAPPED}.{name}", nn.Identity())
            warn(f"The embedding is the input of {' and '.join(names)}.")
            return
    warn("The model ends in no classifier, so its own output is the embedding.")
