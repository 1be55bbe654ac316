"""Any nn.Module. One from timm or transformers is known by its settings; of another we can only assume."""

import copy
from typing import Any

import torch
from torch import nn

from vitexport.bundle.records import Size, Weights
from vitexport.errors import InputError, first_line
from vitexport.media.transforms import with_channels
from vitexport.models.checkpoints import layouts, peft_adapters
from vitexport.models.checkpoints.wrappers import outermost_removed, unwrapped
from vitexport.models.outputs import BareAdapter
from vitexport.models.request import Request
from vitexport.models.sources import from_timm, transformers_modules
from vitexport.models.torch_model import TorchModel, channels_of

_DEFAULT_SIZE = 224


def load(module: object, request: Request) -> TorchModel:
    """A copy: the caller's module stays as it is."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"This {type(module).__name__} is not a model.", "Pass a model's name or an nn.Module."
        )
    try:
        copied = unwrapped(copy.deepcopy(outermost_removed(module)))
    except Exception as error:  # Copying runs the user's code.
        raise InputError(
            f"{request.source} cannot be copied: {first_line(error)}.", "Export it as file.py:callable."
        ) from error
    return describe(copied, Weights(origin="module"), request)


def describe(module: nn.Module, weights: Weights, request: Request) -> TorchModel:
    name, module = str(request.source), peft_adapters.unwrapped(module).cpu().float().eval()
    libraries = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    has_settings = getattr(module, "pretrained_cfg", None) and hasattr(module, "reset_classifier")
    if "timm" in libraries and has_settings and not request.frames:
        return from_timm.describe(name, module, weights, request)
    if "transformers" in libraries and hasattr(module, "config"):
        return transformers_modules.describe(name, module, weights, request)
    layout = layouts.TORCHVISION if "torchvision" in libraries else layouts.T2T
    preprocessing = layout.preprocessing(request.size or _declared_size(module))
    preprocessing = with_channels(
        preprocessing, request.channels or channels_of(module, preprocessing.size, request.frames)
    )
    adapter = BareAdapter(module)
    if request.frames:
        clip = {"frames": request.frames, "frame_stride": request.frame_stride or 1}
        preprocessing = preprocessing.model_copy(update=clip)
        adapter.find_frame_axis(torch.zeros(1, *preprocessing.normalised_shape))
    return TorchModel(name, adapter, weights, preprocessing, assumed="a bare module")


def _declared_size(module: Any) -> Size:
    owners = (module, getattr(module, "patch_embed", None))
    sizes = (getattr(owner, name, None) for owner in owners for name in ("image_size", "img_size"))
    match next(filter(None, sizes), None):
        case int(side):
            return side, side
        case (int(height), int(width)):
            return height, width
    return _DEFAULT_SIZE, _DEFAULT_SIZE
