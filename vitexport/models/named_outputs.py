"""The outputs of a model that gives more than one vector, and which task they are."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from vitexport.bundle.graphs import DataType, TensorSpec
from vitexport.bundle.names import INPUT, TASKS, TaskName
from vitexport.errors import InputError, opt, warn
from vitexport.models.outputs import BareAdapter, Place, dotted, listed, spelled, with_batch
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel
from vitexport.phrases import first_few
from vitexport.tasks import task_class
from vitexport.tasks.task import Shapes

Tensors = Mapping[Place, Tensor]

_MOST_OUTPUTS = 64


def recognised(tensors: Tensors, example: Tensor) -> TaskName | None:
    return next((name for name in _fitting(tensors, example) if task_class(name).is_unmistakable), None)


def without_task(name: object, tensors: Tensors, example: Tensor) -> InputError:
    if not tensors:
        return InputError(
            f"{name} gives no tensor.", "It must return tensors, alone or in a tuple or a dict."
        )
    others = [f"{opt.task(each)}" for each in _fitting(tensors, example) if each != "raw"]
    return InputError(
        f"{name} gives {listed(tensors)}, which fits no task by itself.",
        keep_all() + f" Its shapes also allow {' or '.join(others)}." * bool(others),
    )


def with_named_outputs(
    model: TorchModel, task: TaskName, tensors: Tensors, example: Tensor, request: Request
) -> TorchModel:
    """`tensors` are what the module gives for the example."""
    places, kept = _named(tensors), request.keep_output
    asked = {name: at for name, at in places.items() if kept in (None, name, spelled(at), dotted(at))}
    if tensors and not asked:
        raise InputError(f"The model has no output {kept}.", f"It has {', '.join(places)}.")
    chosen = task_class(task).choose(_shapes(asked, tensors, example))
    if not chosen:
        raise InputError(
            f"{opt.task(task)} needs {task_class(task).needs}, "
            f"and {model.name} gives {listed(tensors) or 'none'}.",
            f"Return only those, or name one of several with {opt.keep_output}. {keep_all()}",
        )
    if len(chosen) > _MOST_OUTPUTS:
        raise InputError(f"{model.name} has {len(chosen)} outputs.", f"Return at most {_MOST_OUTPUTS}.")
    if (left := [name for name in places if name not in chosen.values()]) and not model.stated:
        warn(f"These outputs are left out: {first_few(left)}.")
    adapter = model.module if isinstance(model.module, BareAdapter) else BareAdapter(model.module)
    adapter.named = {role: places[name] for role, name in chosen.items()}
    outputs = tuple(_output(role, at, tensors[at], example) for role, at in adapter.named.items())
    stated = model.stated if task == model.task else {}
    return replace(model, module=adapter, task=task, outputs=outputs, stated=stated, encoders=None)


def _fitting(tensors: Tensors, example: Tensor) -> list[TaskName]:
    shapes = _shapes(_named(tensors), tensors, example)
    return [name for name in TASKS if task_class(name).choose(shapes)]


def _shapes(places: Mapping[str, Place], tensors: Tensors, example: Tensor) -> Shapes:
    return {name: tuple(with_batch(tensors[at], example).shape[1:]) for name, at in places.items()}


def _named(places: Iterable[Place]) -> dict[str, Place]:
    """`logits`, `aux.0.boxes`, or for a tuple `output_0`. Each is also a name in ONNX and in Triton."""
    named: dict[str, Place] = {}
    for place in places:
        stem = re.sub(r"^\.|[^A-Za-z0-9_.]", "_", dotted(place)) or "output"
        stem = f"output_{stem}" if stem == INPUT or (place and isinstance(place[0], int)) else stem
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        named[next(name for name in names if name not in named)] = place
    return named


def _output(name: str, place: Place, tensor: Tensor, example: Tensor) -> TensorSpec:
    batched, fix = with_batch(tensor, example), "Leave it out of what the model returns."
    if len(batched) != len(example):
        raise InputError(
            f"{listed({place: tensor})} has no batch axis.", f"{fix} Or export with {opt.batch(1)}."
        )
    if not tensor.numel() or tensor.is_complex():
        raise InputError(f"{listed({place: tensor})} is empty or complex.", fix)
    dtype: DataType = (
        "float32" if tensor.is_floating_point() else "bool" if tensor.dtype == torch.bool else "int64"
    )
    return TensorSpec(name=name, shape=tuple(batched.shape[1:]), dtype=dtype)


def keep_all() -> str:
    return f"To keep every output as it is, pass {opt.task('raw')}."
