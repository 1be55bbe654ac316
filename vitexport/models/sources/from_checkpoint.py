"""A checkpoint's own word on its training, which goes before what the model's name implies."""

from dataclasses import replace
from typing import Any

from vitexport.bundle import Preprocessing, Training
from vitexport.data.labels import Labels
from vitexport.media.transforms import Overrides, resized, squashed
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel

ORIGIN = "the checkpoint"


def as_trained(model: TorchModel, request: Request) -> TorchModel:
    training = model.weights.training
    if training is None or request.init_from:
        return model
    preprocessing, stated = trained_preprocessing(model.preprocessing, training)
    # Any other source's size is read from its tensors or its configuration.
    if training.size and not request.size and request.source.kind == "file":
        preprocessing, stated = resized(preprocessing, training.size), [*stated, "size"]
    if str(preprocessing) != str(model.preprocessing):
        model = replace(model, preprocessing=preprocessing, upstream=None)
    if training.classes:
        model, stated = replace(model, labels=Labels(training.classes)), [*stated, "labels"]
    model = model.without_doubt("preprocessing") if "mean" in stated else model
    return model.with_origin(ORIGIN, *stated)


def trained_preprocessing(own: Preprocessing, training: Training) -> tuple[Preprocessing, list[str]]:
    """With the names of the settings that the checkpoint states."""
    stated: dict[str, Any] = {"crop": training.crop, "interpolation": training.interpolation}
    if normalisation := training.normalisation(own.channels):
        stated["mean"], stated["std"] = normalisation
    overrides = Overrides(**stated)
    preprocessing = overrides.apply(own)
    squashes_by_default = training.is_timms and not (training.crop_mode or own.short_side or own.cover)
    if training.crop_mode == "squash" or squashes_by_default:
        preprocessing = squashed(preprocessing, training.crop or own.crop_fraction)
    return preprocessing, overrides.given
