"""PyTorch to a checked fp32.onnx, with the references that later checks use."""

import numpy as np

from vitexport import __version__, progress
from vitexport.bundle.names import REFERENCE, onnx_name
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Input, Manifest
from vitexport.bundle.writing import Draft
from vitexport.errors import InputError, warn
from vitexport.graph import files
from vitexport.graph.optimize import optimize
from vitexport.media.calibration import Inputs, built_in_photos
from vitexport.models.loading import IMAGENET_CLASSES, TorchModel, imagenet_classes
from vitexport.models.tracing import trace
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import open_runner


def run_references(model: TorchModel) -> tuple[Floats, Floats]:
    inputs = list(Inputs(built_in_photos(), model.preprocessing))
    logits = np.concatenate([model.run(batch) for batch in progress.track(inputs, "Running PyTorch")])
    if not np.isfinite(logits).all():
        raise InputError(f"{model.name} gives NaN or infinity in PyTorch itself.", "Check its weights.")
    return np.concatenate(inputs), logits


def describe(model: TorchModel, classes: int) -> Manifest:
    class_ids, labels = imagenet_classes() if classes == IMAGENET_CLASSES else (None, None)
    if labels and model.weights.origin in ("checkpoint", "module"):
        warn(f"The model has {IMAGENET_CLASSES:,} classes, so they are given ImageNet's names.")
    return Manifest(
        vitexport_version=__version__,
        model=model.name,
        weights=model.weights,
        input=Input(shape=(1, 3, *model.preprocessing.size)),
        preprocessing=model.preprocessing,
        classes=classes,
        labels=labels,
        class_ids=class_ids,
    )


def add_fp32(draft: Draft, model: TorchModel, inputs: Floats, logits: Floats) -> None:
    np.savez_compressed(draft.stage(REFERENCE), input=inputs, logits=logits)
    draft.record(REFERENCE)

    name = onnx_name("fp32")
    with progress.task("Tracing"):
        traced = trace(model.module, draft.manifest.input.shape)
    with progress.task("Rewriting the graph"):
        graph, rewrites = optimize(traced)
        graph.producer_name, graph.producer_version = "vitexport", __version__
        graph.metadata_props["weights"] = model.weights.origin
        files.save(graph, draft.stage(name))
        del traced, graph
        files.validate(draft.stage(name))
    draft.update(rewrites=rewrites)
    draft.record(name)
    with open_runner(draft, "fp32", "cpu") as runner:
        check = check_on_references(draft, runner)
    draft.annotate(
        name, enforce(check, "If the model has no randomness in evaluation mode, please report this.")
    )
