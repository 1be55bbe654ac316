"""PyTorch to a checked fp32.onnx, with the references that later checks use."""

from typing import TYPE_CHECKING

import numpy as np

from vitexport import __version__, progress
from vitexport.bundle.names import REFERENCE
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.variants import FP32, Variant
from vitexport.bundle.writing import Draft
from vitexport.errors import warn
from vitexport.graph import editing
from vitexport.graph.optimize import optimize
from vitexport.graph.tensorrt_support import misread_in_newest_opset, not_in_tensorrt
from vitexport.graph.uint8_input import use_uint8_input
from vitexport.models.sources import from_onnx
from vitexport.models.torch_model import TorchModel
from vitexport.models.tracing import trace
from vitexport.stages.staging import OUR_FAULT, check_file, write_model
from vitexport.targets import OLDEST

if TYPE_CHECKING:
    from torch import nn


def add_fp32(draft: Draft, model: TorchModel, inputs: Pixels, outputs: Floats) -> None:
    np.savez_compressed(draft.stage(REFERENCE), input=inputs, logits=draft.manifest.layout.thin(outputs))
    draft.record(REFERENCE)
    modules = {"whole": model.module}
    if model.encoders:
        modules |= {"spatial": model.encoders.spatial, "temporal": model.encoders.temporal}
    for variant in draft.manifest.variants("fp32"):
        for part in variant.parts:
            _write(draft, part, modules[part.part])
        check_file(draft, variant, OUR_FAULT)


def _write(draft: Draft, part: Variant, module: "nn.Module") -> None:
    recipe, (takes, gives) = draft.manifest.preprocessing, draft.manifest.tensors(part)
    takes_bytes = takes.dtype == "uint8"
    shape = (*takes.shape[:-3], recipe.channels, *recipe.size) if takes_bytes else takes.shape
    with progress.task("Tracing"):
        if draft.manifest.weights.origin == "onnx":
            traced = from_onnx.graph_of(module, shape, takes.max_batch, gives)
        else:
            traced = trace(module, shape, takes.max_batch, [each.name for each in gives])
    with progress.task("Rewriting the graph"):
        graph, rewrites = optimize(traced)
        if takes_bytes:
            use_uint8_input(graph, recipe)
        if part == FP32:
            if lacking := not_in_tensorrt(graph):
                warn(f"{OLDEST} lacks {'; '.join(lacking)}. With it, the bundle will run only on the CPU.")
            if draft.manifest.opset == OLDEST.opset and (misread := misread_in_newest_opset(graph)):
                draft.update(opset=OLDEST.opset - 1)
                warn(f"The files are in opset {draft.manifest.opset}: later, TensorRT misreads {misread}.")
            if editing.ends_in(graph, "Softmax", "Sigmoid"):
                draft.update(scores="given")
            draft.update(rewrites=rewrites, not_in_tensorrt=tuple(lacking))
        graph.producer_name, graph.producer_version = "vitexport", __version__
        graph.metadata_props["weights"] = draft.manifest.weights.origin
        write_model(draft, part.onnx, graph)
