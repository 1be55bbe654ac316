"""Putting a checkpoint into a module. Strictly: a tensor left random would pass every later drift check."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from vitexport.bundle.reading import sha256
from vitexport.bundle.records import Weights
from vitexport.errors import InputError, warn
from vitexport.models.checkpoint import Checkpoint, Tensors, read_checkpoint
from vitexport.models.request import Request

_MAX_NAMED = 3
_LOSS = re.compile(r"\w*(criterion|loss)\w*\.")


def open_checkpoint(request: Request) -> tuple[Checkpoint, Weights]:
    assert request.checkpoint is not None
    path = request.checkpoint
    checkpoint = read_checkpoint(path, entry=request.entry, trusted=request.trust_checkpoint)
    if checkpoint.other_entries and not request.entry:
        warn(
            f"{path.name} has weights under {checkpoint.entry}, which are used, and under "
            f"{' and '.join(checkpoint.other_entries)}. --entry NAME chooses."
        )
    for key, tensor in checkpoint.tensors.items():
        # A mask may hold minus infinity, and a counter is no float.
        if tensor.is_floating_point() and not (tensor < torch.inf).all():
            raise InputError(f"{key} in {path} holds NaN or infinity.", "Use a checkpoint from before that.")
    source = str(path.absolute())
    return checkpoint, Weights(
        origin="checkpoint", source=source, sha256=sha256(path), entry=checkpoint.entry
    )


def faults(wanted: Mapping[str, Tensor], tensors: Tensors) -> list[str]:
    return [
        *(f"{key} is missing" for key in wanted if key not in tensors),
        *(
            f"{key} is {list(tensors[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in tensors and not is_lazy(tensor) and tensors[key].shape != tensor.shape
        ),
        *(f"{key} has no place in it" for key in tensors if key not in wanted),
    ]


def misfit(what: object, model: object, found: Sequence[str], fix: str) -> InputError:
    more = f", and {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
    return InputError(f"{what} does not fit {model}: {'; '.join(found[:_MAX_NAMED])}{more}.", fix)


def load_strictly(module: nn.Module, tensors: Tensors, request: Request) -> None:
    wanted = module.state_dict()
    tensors = without_losses(wanted, under_names(wanted, tensors))
    # BatchNorm's counter plays no part in inference, and a buffer that the module computes need not be saved.
    tensors = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")} | tensors
    computed = {name for name, _ in module.named_buffers()} - set(wanted)
    tensors = {key: value for key, value in tensors.items() if key not in computed}
    if found := faults(wanted, tensors):
        fix = "Name the model that it was trained as, with the same classes and picture size."
        raise misfit(request.checkpoint, request.source, found, fix)
    module.load_state_dict(tensors)


def without_losses(wanted: Mapping[str, Tensor], tensors: Tensors) -> Tensors:
    """A training wrapper also saves its loss's class weights."""
    return {key: tensor for key, tensor in tensors.items() if key in wanted or not _LOSS.match(key)}


def under_names(wanted: Mapping[str, Tensor], tensors: Tensors) -> Tensors:
    """Without the prefix that a training wrapper, such as a Lightning module, puts before every key."""
    first = next(iter(wanted), "")
    prefixes = ["", *(key.removesuffix(first) for key in tensors if key.endswith(f".{first}"))]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in tensors for key in wanted))
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
