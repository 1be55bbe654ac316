"""peft's adapters, such as LoRA: found in an `hf:` folder or repository, and merged into the weights."""

import json
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitexport.errors import InputError, as_input_error, opt, warn
from vitexport.extras import quiet, require
from vitexport.models.checkpoints import download, wrappers
from vitexport.models.checkpoints.reading import Tensors, read_checkpoint
from vitexport.models.request import ADAPTER_CONFIG, Request, Source
from vitexport.models.torch_model import TorchModel
from vitexport.phrases import first_few

BUILD_IT = "Name a file.py:callable that gives the PeftModel."
_LONGEST_REASON = 300
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_SAME_OUTPUT = 1e-3
"""Relative to the largest. A merge only changes the rounding."""
_FIX = "Use a kind of adapter that peft's merge_and_unload() can merge, such as LoRA."


@dataclass(frozen=True)
class SavedAdapter:
    file: Path
    """Of its weights."""
    settings: dict[str, Any]

    @property
    def tensors(self) -> Tensors:
        """Among them, whole layers that were trained with it, such as the head."""
        return wrappers.without_prefix(read_checkpoint(self.file).tensors, "base_model.model.")

    @property
    def architecture(self) -> str | None:
        """The class that it was trained in, which may have a head that the base's own lacks."""
        return (self.settings.get("auto_mapping") or {}).get("base_model_class")

    def base(self, request: Request) -> Request:
        """For the model that it names."""
        name = self.settings.get("base_model_name_or_path")
        if not name or (source := Source.parse(f"hf:{name}")) == request.source:
            raise InputError(
                f"{request.source} holds a peft adapter alone, and names no model that it was trained on.",
                f"{BUILD_IT} Or set base_model_name_or_path in its {ADAPTER_CONFIG}.",
            )
        return replace(request, source=source)

    def apply_to(self, module: nn.Module) -> nn.Module:
        from peft import PeftModel

        try:
            with quiet():
                return PeftModel.from_pretrained(
                    module, str(self.file.parent), torch_device="cpu", strict_adapter_check="error"
                )
        except MemoryError:
            raise
        except Exception as error:  # Its errors share no base class.
            reason = textwrap.shorten(str(error), _LONGEST_REASON).rstrip(".")  # It may list every key.
            raise InputError(
                f"The peft adapter {self.file} does not fit its model: {reason}.",
                "Use the model, and the releases of transformers and peft, that it was trained with.",
            ) from error


def find(request: Request) -> SavedAdapter | None:
    if (path := download.fetch_if_there(request, ADAPTER_CONFIG)) is None:
        return None
    if request.checkpoint or request.random_weights:
        option = f"{opt.checkpoint}" if request.checkpoint else f"{opt.random_weights}"
        raise InputError(
            f"{request.source} has a peft adapter, which is of no use with the weights of {option}.",
            f"Leave out {option}, or name the model without its adapter.",
        )
    require("peft", extra="peft")
    with as_input_error(f"{path} cannot be read", "Save the adapter again."):
        settings = dict(json.loads(path.read_bytes()))
    file = next(filter(None, (download.fetch_if_there(request, name) for name in _WEIGHTS)), None)
    if file is None:
        raise InputError(
            f"{request.source} has {ADAPTER_CONFIG}, but no {_WEIGHTS[0]}.",
            "Put the adapter's weights there.",
        )
    return SavedAdapter(file, settings)


def weights_beside(request: Request) -> Tensors:
    """The whole model's, if the adapter's folder has them."""
    folder = Path(request.source.name)
    if not folder.is_absolute():  # As transformers, which on the Hub always takes the base that is named.
        return {}
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS)), [])
    return {key: tensor for file in files for key, tensor in read_checkpoint(file).tensors.items()}


def unwrapped(module: nn.Module) -> nn.Module:
    """Out of every PeftModel, which hides whose model it is. The adapters' layers stay inside."""
    if not sys.modules.get("peft"):  # Then no module can be peft's.
        return module
    return wrappers.unwrapped(wrappers.replace_everywhere(module, _base_of))


def merge(model: TorchModel, example: Tensor) -> None:
    """In place. The model must then give what it gave with its adapters."""
    layers: list[Any] = list(filter(_is_adapted, model.module.modules())) if sys.modules.get("peft") else []
    if not layers:
        return
    names = sorted({name for each in layers if not each.disable_adapters for name in each.active_adapters})
    adapter = f"peft adapter {' and '.join(map(repr, names))} of {model.name}"

    def outputs() -> Tensor:
        return torch.cat([each.float().ravel() for each in model.call(example.numpy()).values()])

    wanted = outputs()
    with as_input_error(f"The {adapter} cannot be merged", _FIX), quiet():
        wrappers.replace_everywhere(model.module, _merged).eval()
    if not (outputs() - wanted).abs().max() <= _SAME_OUTPUT * wanted.abs().max():
        raise InputError(f"Merging the {adapter} changes its output.", _FIX)
    off = "The peft adapters are off, and are left out."
    warn(f"The {adapter} is merged into the weights." if names else off)


def _base_of(module: nn.Module) -> nn.Module:
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    base: Any = module
    while isinstance(base, PeftModel | PeftMixedModel | BaseTuner):
        base = base.model if isinstance(base, BaseTuner) else base.base_model
    if base is not module:
        inside = set(map(id, base.parameters()))
        if outside := [name for name, weight in module.named_parameters() if id(weight) not in inside]:
            raise InputError(f"The peft adapter's {first_few(outside)} cannot be merged.", _FIX)
    return base


def _is_adapted(layer: nn.Module) -> bool:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _merged(layer: Any) -> nn.Module:
    """Layer by layer, as merge_and_unload() does it: transformers' own add_adapter() makes no PeftModel."""
    if not _is_adapted(layer):
        return layer
    is_on = not layer.disable_adapters
    if unload := getattr(type(layer), "unload_and_optionally_merge_module", None):
        return _merged(unload(layer, merge=is_on, safe_merge=True, adapter_names=None))
    if is_on:
        layer.merge(safe_merge=True)
    return _merged(layer.base_layer)
