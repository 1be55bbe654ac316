"""The user's own torchvision or timm transform, as `FILE.py:CALLABLE` or passed in Python."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitexport.bundle import Floats
from vitexport.errors import InputError, as_input_error, opt
from vitexport.media.matching import SHAPES, Match, match_transform
from vitexport.media.transforms import resized
from vitexport.models.request import Request, Source
from vitexport.models.sources import from_module
from vitexport.models.torch_model import TorchModel
from vitexport.models.upstream import Input, Upstream
from vitexport.names import MAX_CHANNELS, TaskName

_FIX = "It must turn a Pillow image into a tensor of channels, height and width."
_REPEATS = 12
"""A flip that happens half of the time is then missed once in 2,000."""


@dataclass(frozen=True)
class OwnTransform:
    upstream: Upstream
    match: Match

    @classmethod
    def of(cls, given: Source | Callable[..., Any]) -> "OwnTransform":
        name = f"{Path(given.name).name}:{given.callable_name}" if isinstance(given, Source) else None
        name = f"your transform {name}" if name else "your transform"
        transform = partial(_applied, name, _loaded(given) if isinstance(given, Source) else given)
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*SHAPES[0], 3), np.uint8))
        first = transform(noise)
        if not all(np.array_equal(first, transform(noise)) for _ in range(_REPEATS - 1)):
            raise InputError(
                f"{_sentence(name)} is random, as one for training is.", "Pass the one for validation."
            )
        with as_input_error(f"What {name} does cannot be read", f"Pass {opt.mean} and {opt.std} instead."):
            match = match_transform(transform)
        if match.bgr:
            raise InputError(
                f"{_sentence(name)} gives blue first.", "Take RGB, and swap the channels in the model."
            )
        return cls(Upstream(name, transform, is_matched=match.is_close), match)

    def request(self, request: Request) -> Request:
        """For a model that takes what it gives."""
        size, channels = next(iter(self.match.sizes), None), self.match.preprocessing.channels
        return replace(request, size=request.size or size, channels=request.channels or channels)

    def applied_to(self, model: TorchModel) -> TorchModel:
        """The model's library still has the last word on the outputs."""
        own, upstream = model.preprocessing, self.upstream
        preprocessing = resized(self.match.preprocessing, own.size)
        clip = {"frames": own.frames, "frame_stride": own.frame_stride}
        if answer := model.upstream and model.upstream.answer:

            def answer_to_ours(image: Image.Image, task: TaskName, given: Input | None) -> Any:
                pixels = self.upstream.transform(image)
                return answer(image, task, given or Input(pixels, resized(preprocessing, pixels.shape[1:])))

            upstream = replace(upstream, answer=answer_to_ours)
        model = replace(model, preprocessing=preprocessing.model_copy(update=clip))
        model = model.without_doubt("preprocessing").without_doubt("size")
        model = model.with_origin(upstream.name, "size", "crop", "interpolation", "mean", "std")
        return model.with_upstream(upstream, self.match.sizes)


def _loaded(source: Source) -> Any:
    """It names the transform, or a function that makes it with no arguments."""
    with from_module.importable(file := Path(source.name)):
        found = from_module.attribute_of(file, source.callable_name)
        if not callable(found):
            raise InputError(f"{source} is a {type(found).__name__}, and no transform.", _FIX)
        parameters = inspect.signature(found).parameters.values()
        if inspect.isfunction(found) and all(each.default is not each.empty for each in parameters):
            with from_module.running(f"Calling {source.callable_name}()"):
                return found()
        return found


def _applied(name: str, transform: Callable[..., Any], image: Image.Image) -> Floats:
    with as_input_error(f"{_sentence(name)} fails on an image", _FIX):
        result = transform(image.copy())
        values: Floats = np.asarray(result, np.float32)
    if isinstance(result, Image.Image) or values.ndim != 3 or len(values) > MAX_CHANNELS:
        raise InputError(f"{_sentence(name)} gives a {type(result).__name__} of shape {values.shape}.", _FIX)
    return values


def _sentence(start: str) -> str:
    return start[0].upper() + start[1:]
