"""PyTorch to a checked fp32.onnx, with the references that later checks use."""

import numpy as np

from vitexport import __version__, progress
from vitexport.bundle.names import REFERENCE, onnx_name
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.records import Input, Manifest, Preprocessing
from vitexport.bundle.writing import Draft
from vitexport.errors import InputError, warn
from vitexport.evaluate.gates import FP32_RELATIVE_ERROR
from vitexport.graph import files
from vitexport.graph.optimize import optimize
from vitexport.graph.take_bytes import take_bytes
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.media.calibration import Inputs, built_in_photos
from vitexport.media.labels import Labels
from vitexport.media.preprocess import normalise
from vitexport.models import class_names
from vitexport.models.torch_model import TorchModel
from vitexport.models.tracing import trace
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import open_runner
from vitexport.runtime.runner import filled


def run_in_pytorch(model: TorchModel, samples: Pixels, recipe: Preprocessing, batch: int) -> Floats:
    """The samples are in the bundle's form, and are run `batch` at a time."""
    values = normalise(samples, recipe) if recipe.normalise_in_graph else samples
    parts = [values[start : start + batch] for start in range(0, len(values), batch)]
    return np.concatenate([model.run(filled(part, batch))[: len(part)] for part in parts])


def run_references(model: TorchModel, recipe: Preprocessing, batches: range) -> tuple[Pixels, Floats]:
    pictures = list(Inputs(built_in_photos(), recipe, batch=batches[0]))
    parts = [
        run_in_pytorch(model, batch, recipe, batches[0])
        for batch in progress.track(pictures, "Running PyTorch")
    ]
    inputs, outputs = np.concatenate(pictures), np.concatenate(parts)
    if not np.isfinite(outputs).all():
        raise InputError(f"{model.name} gives NaN or infinity in PyTorch itself.", "Check its weights.")
    if batches[-1] > 1:
        _require_separate_rows(model, inputs[0], outputs[0], recipe, inputs[:0:-1], max(batches[0], 2))
    if (outputs == outputs[0]).all():
        warn(f"{model.name} answers every picture alike, so the checks prove little. Is it trained?")
    elif (
        not model.embeds
        and outputs.shape[1] > 1
        and outputs.min() >= 0
        and np.allclose(outputs.sum(axis=1), 1)
    ):
        warn(f"{model.name} ends in a softmax, and predict applies another. Export it without one.")
    return inputs, outputs


def _require_separate_rows(
    model: TorchModel, sample: Pixels, wanted: Floats, recipe: Preprocessing, others: Pixels, size: int
) -> None:
    """A picture's answer must not depend on the rest of its batch, which is often padding."""
    try:
        got = run_in_pytorch(model, np.concatenate([others[: min(size - 1, 3)], [sample]]), recipe, size)[-1]
    except InputError as error:
        raise InputError(
            f"{model.name} fixes its batch size inside. {error.cause}", "Pass that one size to --batch."
        ) from error
    if np.abs(got - wanted).max() > FP32_RELATIVE_ERROR * np.abs(wanted).max():
        raise InputError(
            f"{model.name} gives a picture another answer when the rest of its batch changes.",
            "Export it with --batch 1, and look for a reshape or a mean that crosses the batch.",
        )


def default_labels(model: TorchModel, classes: int) -> Labels | None:
    if model.labels and len(model.labels.names) == classes:
        return model.labels
    if classes != class_names.IMAGENET_CLASSES:
        return None
    if model.weights.origin in ("checkpoint", "module"):
        warn(f"The model has {classes:,} classes, so they are given ImageNet's names. --labels gives others.")
    return class_names.of("imagenet")


def describe(
    model: TorchModel, recipe: Preprocessing, batches: range, width: int, labels: Labels | None
) -> Manifest:
    labels = labels and class_names.with_wordnet_ids(labels)
    max_batch = batches[-1] if len(batches) > 1 else None
    return Manifest(
        vitexport_version=__version__,
        model=model.name,
        weights=model.weights,
        input=Input(dtype=recipe.dtype, shape=(batches[0], *recipe.sample_shape), max_batch=max_batch),
        preprocessing=recipe,
        classes=None if model.embeds else width,
        embedding_size=width if model.embeds else None,
        labels=labels.names if labels else None,
        class_ids=labels.ids if labels else None,
    )


def add_fp32(draft: Draft, model: TorchModel, inputs: Pixels, outputs: Floats) -> None:
    np.savez_compressed(draft.stage(REFERENCE), input=inputs, logits=outputs)
    draft.record(REFERENCE)

    name, recipe, takes = onnx_name("fp32"), draft.manifest.preprocessing, draft.manifest.input
    with progress.task("Tracing"):
        traced = trace(model.module, (takes.shape[0], 3, *recipe.size), takes.max_batch)
    with progress.task("Rewriting the graph"):
        graph, rewrites = optimize(traced)
        if recipe.normalise_in_graph:
            take_bytes(graph, recipe)
        if lacking := not_in_tensorrt(graph):
            warn(f"TensorRT 10 lacks {'; '.join(lacking)}. The bundle will run only on the CPU.")
        graph.producer_name, graph.producer_version = "vitexport", __version__
        graph.metadata_props["weights"] = model.weights.origin
        files.save(graph, draft.stage(name))
        del traced, graph
        files.validate(draft.stage(name))
    draft.update(rewrites=rewrites, not_in_tensorrt=tuple(lacking))
    draft.record(name)
    with open_runner(draft, "fp32", "cpu") as runner:
        check = check_on_references(draft, runner)
    draft.annotate(
        name, enforce(check, "If the model has no randomness in evaluation mode, please report this.")
    )
