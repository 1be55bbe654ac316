"""`vitexport.list_models`."""

from dataclasses import dataclass

from vitexport.models.registry import MODELS
from vitexport.results import Result


@dataclass(frozen=True)
class ModelInfo(Result):
    name: str
    size: int
    million_parameters: float
    top1: float | None
    """On its data set, in percent, as the weights' authors publish it."""
    weights: str | None
    """Where the published weights come from, if there are any."""
    frames: int | None = None
    """For a video model."""


def list_models() -> list[ModelInfo]:
    """The built-in models."""
    return [
        ModelInfo(
            spec.name,
            spec.size,
            spec.million_parameters,
            spec.top1,
            spec.weights.name if spec.weights else None,
            spec.video.frames if spec.video else None,
        )
        for spec in MODELS.values()
    ]
