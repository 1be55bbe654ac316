"""What a new bundle says about its model: the source's own facts, and the user's options over them."""

from collections.abc import Sequence
from typing import Any

from vitexport import __version__
from vitexport.bundle.manifest import Manifest, size_key
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Streaming, TensorSpec
from vitexport.data.labels import LabelFile, Labels, require_count
from vitexport.errors import InputError, warn
from vitexport.media.recipes import Overrides
from vitexport.models import class_names
from vitexport.models.torch_model import TorchModel
from vitexport.tasks import task_class

GivenLabels = LabelFile | Sequence[str] | None


def preprocessing(model: TorchModel, overrides: Overrides, uint8_input: bool) -> Preprocessing:
    recipe = overrides.apply(model.preprocessing).model_copy(update={"normalise_in_graph": uint8_input})
    if model.assumed and overrides.left_open and model.weights.origin != "random":
        options = ", ".join(overrides.left_open)
        warn(f"Assumed for {model.assumed}: {recipe}. If it was trained otherwise, pass {options}.")
    return recipe


def manifest(
    model: TorchModel,
    recipe: Preprocessing,
    batches: range,
    width: int,
    given: GivenLabels,
    kept_output: str | None = None,
) -> Manifest:
    max_batch = batches[-1] if len(batches) > 1 else None
    has_labels = task_class(model.task).has_labels
    if given is not None and not has_labels:
        raise InputError(
            f"{model.name} has no classes, since its task is {model.task}.", "Leave out `labels`."
        )
    labels = _labels(model, given, width) if has_labels else None
    sizes: dict[str, Any] = {"classes": None, size_key(model.task): width}
    labels = labels and class_names.with_wordnet_ids(labels)
    encoders = model.encoders
    return Manifest(
        vitexport_version=__version__,
        model=model.name,
        weights=model.weights,
        input=TensorSpec(dtype=recipe.dtype, shape=(batches[0], *recipe.sample_shape), max_batch=max_batch),
        preprocessing=recipe,
        **sizes,
        kept_output=kept_output,
        scores="sigmoid" if model.multi_label or width == 1 else "softmax",
        labels=labels.names if labels else None,
        class_ids=labels.ids if labels else None,
        sampled_frames=model.sampled_frames,
        streaming=Streaming(step_frames=encoders.step_frames, width=encoders.width) if encoders else None,
    )


def _labels(model: TorchModel, given: GivenLabels, classes: int) -> Labels | None:
    if isinstance(given, LabelFile):
        return given.parse(classes)
    if given is not None:
        require_count(len(given), classes, "The list")
        return Labels(tuple(map(str, given)))
    if model.labels and len(model.labels.names) == classes:
        return model.labels
    is_kinetics = classes == class_names.KINETICS_CLASSES and model.preprocessing.frames
    if model.task != "classify" or not (classes == class_names.IMAGENET_CLASSES or is_kinetics):
        return None
    if model.weights.origin in ("checkpoint", "module"):
        source = "Kinetics" if is_kinetics else "ImageNet"
        warn(f"The model has {classes:,} classes, so they are given {source}'s names. `labels` gives others.")
    return class_names.of("kinetics400" if is_kinetics else "imagenet")
