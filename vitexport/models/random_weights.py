"""Random weights whose outputs depend on the image, as a trained model's do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitexport.data.calibration import Inputs, built_in_photos
from vitexport.models.torch_model import TorchModel, seeded
from vitexport.tasks import task_class

_NEARLY_ZERO = 1e-3
_NORM_IMAGES = 4
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_RMS = 0.5
"""At 1, random attention is so sharp that it magnifies even FP32's rounding past the gate."""


def make_checkable(model: TorchModel) -> None:
    """Libraries start training from models that ignore their input, on which a drift check means nothing:
    LayerScale at 1e-6, the head at zero, BatchNorm with no statistics.
    """
    with seeded(), torch.no_grad():
        for parameter in model.module.parameters():
            if parameter.numel() and parameter.abs().max() < _NEARLY_ZERO:
                is_factor = parameter.ndim == 1 and bool(parameter.min() > 0)
                parameter.normal_(0.3 if is_factor else 0, 0.02)
    model.module.train().eval()  # LeViT and others cache tables of their parameters until the mode changes.

    def run() -> None:
        model.call(np.concatenate(list(Inputs(built_in_photos()[:_NORM_IMAGES], model.preprocessing))))

    if task_class(model.task).is_spatial:
        standardise_layers(model.module, run)
        return
    norms = [each for each in model.module.modules() if isinstance(each, _BATCH_NORMS)]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        run()
        for norm in norms:
            norm.eval()
            if norm.running_var is not None:
                _steady(norm)


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """All that do not depend on the input's size. Of the buffers, only a norm's statistics are random."""
    statistics = {name: each for name, each in source.named_buffers() if "running_" in name}
    random, own = dict(source.named_parameters()) | statistics, target.state_dict()
    fitting = {name: each for name, each in random.items() if name in own and own[name].shape == each.shape}
    target.load_state_dict(fitting, strict=False)
    target.train().eval()


def _steady(norm: Any) -> None:
    """A few images leave some channels all but constant, and those would magnify every rounding."""
    norm.running_var += 0.1 * (norm.running_var + norm.running_mean.square()).mean()


def standardise_layers(module: nn.Module, run: Callable[[], object]) -> None:
    """Each layer is scaled so that, in that run, its output has a set RMS.

    Necks and decoders have frozen norms or none, so an image's signal would otherwise fade to nothing.
    """
    done = set[nn.Module]()

    def standardise(layer: Any, _: Any, output: Tensor) -> Tensor:
        if layer in done:
            return output
        done.add(layer)
        is_a_map = output.ndim == 4 and output.shape[1] == 1 and layer.bias is not None
        shift = output.mean() * is_a_map  # Or the ReLU after a depth head might leave nothing.
        scale = float((output - shift).square().mean().sqrt()) / _RMS or 1
        layer.weight /= scale
        if layer.bias is not None:
            layer.bias.sub_(shift).div_(scale)
        return (output - shift) / scale

    def measure(norm: Any, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].transpose(0, 1).flatten(1)
        # Centred on the ReLU's kink, a deep stack is chaotic, and magnifies FP16's rounding.
        norm.running_mean.copy_(rows.mean(1) - rows.std(1, correction=0))
        norm.running_var.copy_(rows.var(1, correction=0))
        _steady(norm)

    with ExitStack() as hooks, torch.no_grad():
        for layer in module.modules():
            if getattr(layer, "running_var", None) is not None:  # A frozen BatchNorm has no class in common.
                hooks.enter_context(layer.register_forward_pre_hook(measure))
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                hooks.enter_context(layer.register_forward_hook(standardise))
        run()
