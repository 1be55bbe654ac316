"""One model, run on one image and measured, for `inspect`."""

from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from PIL import Image

from vitexport.bundle import Bundle, Graph, Manifest, Pixels, filled
from vitexport.errors import InputError, VitexportError, opt, warn
from vitexport.graph.editing import batch_of
from vitexport.graph.files import load_fp32
from vitexport.graph.optimize import optimize
from vitexport.graph.token_merging.schedule import even_schedule, merge_by_schedule
from vitexport.media.preprocess import as_image, normalise, preprocess
from vitexport.media.transforms import Overrides
from vitexport.models import loading
from vitexport.models.inspection import capture_activations
from vitexport.models.request import Request
from vitexport.models.torch_model import TorchModel
from vitexport.models.tracing import trace
from vitexport.names import INPUT
from vitexport.precision.attribution import merge_indices
from vitexport.precision.session import exposing, open_session
from vitexport.report import features
from vitexport.report.features import InspectedModel, Integers
from vitexport.stages import describing
from vitexport.stages.merging import require_mergeable
from vitexport.tasks import task_of
from vitexport.verify.reference import torch_model_of

T = TypeVar("T")


def inspect_model(
    subject: Bundle | Request, given: object, image: Image.Image, merge_tokens: int
) -> InspectedModel:
    """`given` is the argument as it came, which may be the module itself."""
    with ExitStack() as cleanup:
        if isinstance(subject, Bundle):
            manifest = subject.manifest.nearest((image.height, image.width))
            model, preprocessing = _reopened(subject, manifest.graph, cleanup), manifest.preprocessing
            name = subject.path.resolve().name + manifest.graph.suffix
        else:
            model = cleanup.enter_context(loading.opened(subject, given))
            name = given if isinstance(given, str) else model.name
            preprocessing = describing.preprocessing_of(model, Overrides(), uint8_input=False)
        features.require_images(name, preprocessing)
        if model.weights.origin == "onnx" or preprocessing.takes_bands:
            raise InputError(f"{name} is not a PyTorch model of grey or RGB images.", "Name one that is.")
        sample = preprocess(image, preprocessing)
        floats = normalise(sample, preprocessing) if preprocessing.normalise_in_graph else sample
        seen = capture_activations(model, floats)
        if not seen.maps:
            raise InputError(f"No layer of {name} lies on the image's grid.", "Name a ViT or a CNN.")
        if isinstance(subject, Bundle):
            graph = _merging_graph_of(subject, manifest.graph, model)
        else:
            manifest = describing.manifest(model, preprocessing, range(1, 2), seen.output[None], None)
            graph = _with_merging(model, manifest, merge_tokens) if merge_tokens else None
    task, picture, table = task_of(manifest), as_image(sample, preprocessing), seen.positions
    drawn = None if manifest.random_weights else task.drawn(seen.output, picture)
    return InspectedModel(
        name=name,
        random_weights=manifest.random_weights,
        answer=task.summary(seen.output),
        layers=[features.judge_channels(layer, maps) for layer, maps in seen.maps.items()],
        picture=np.asarray(picture),
        maps=_three_depths(seen.maps),
        position_similarity=None if table is None else features.position_similarity(table),
        class_attention=_three_depths(seen.class_attention),
        merged=None if graph is None else _merged_patches(graph, sample, seen.grids),
        drawn=None if drawn is None else np.asarray(drawn),
    )


def _reopened(bundle: Bundle, graph: Graph, cleanup: ExitStack) -> TorchModel:
    try:
        return torch_model_of(bundle, cleanup, graph.size)
    except VitexportError as error:
        raise InputError(
            f"The PyTorch model of {bundle.path} is not at hand: {error.cause.rstrip('.')}.",
            f"Name the model itself, with its {opt.checkpoint}.",
        ) from error


def _three_depths(layers: dict[str, T]) -> dict[str, T]:
    names = list(layers)
    return {name: layers[name] for name in (*names[:1], *names[len(names) // 2 :][:1], *names[-1:])}


def _merging_graph_of(bundle: Bundle, graph: Graph, model: TorchModel) -> ir.Model | None:
    if (merging := bundle.manifest.merging) and not merging.schedule:
        warn(f"{model.name} merges tokens by ToMe, which is not drawn. Export it again to see them.")
    return load_fp32(bundle, graph) if merging and merging.schedule else None


def _with_merging(model: TorchModel, manifest: Manifest, tokens: int) -> ir.Model | None:
    try:
        require_mergeable(manifest)
        graph, _ = optimize(trace(model.module, manifest.input.shape))
        merge_by_schedule(graph, even_schedule(graph, tokens))
        return graph
    except InputError as error:  # A CNN beside the transformers has nothing to merge.
        warn(f"{model.name}: {error.cause}")
        return None


def _merged_patches(graph: ir.Model, sample: Pixels, grids: dict[int, Integers]) -> Integers | None:
    """For each patch, the place of the token that it is part of after the last merge."""
    names = merge_indices(graph, ["ArgMax"])
    feeds = {INPUT: filled(sample[None], batch_of(graph))}
    places, *later = (each[0].ravel() for each in open_session(exposing(graph, names)).run(names, feeds))
    for moves in later:
        places = moves[places]
    return places[grids[len(places)]] if len(places) in grids else None
