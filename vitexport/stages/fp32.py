"""PyTorch to a checked fp32.onnx, with the references that later checks use."""

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from vitexport import __version__, progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import FP32, Draft, Floats, Graph, Manifest, Pixels, Size
from vitexport.errors import warn
from vitexport.graph import editing
from vitexport.graph.optimize import optimize
from vitexport.graph.tensorrt_support import misread_in_newest_opset, not_in_tensorrt
from vitexport.graph.uint8_input import use_uint8_input
from vitexport.models.sources import from_onnx
from vitexport.models.torch_model import TorchModel
from vitexport.models.tracing import trace
from vitexport.names import INPUT
from vitexport.stages.staging import OUR_FAULT, check_files, write_model
from vitexport.targets import OLDEST
from vitexport.tasks import task_of
from vitexport.verify.ties import with_its_ties

if TYPE_CHECKING:
    from torch import nn


def add_fp32(draft: Draft, size: Size | None, model: TorchModel, inputs: Pixels, outputs: Floats) -> None:
    """The graphs of one of the draft's sizes."""
    sized = draft.manifest.at(size)
    name, encoders = sized.graph.reference, model.encoders

    def store(outputs: Floats) -> None:
        np.savez_compressed(draft.stage(name), input=inputs, logits=task_of(sized).flat.thin(outputs))
        draft.record(name)

    store(outputs)
    whole = [each.module for each in model.parts] or [model.module]
    modules = iter([*whole, *([encoders.spatial, encoders.temporal] if encoders else [])])
    for spec in specs_of(sized, FP32):
        for graph in spec.graphs(sized):
            if _write(draft, graph, next(modules)) and len(sized.graphs) == 1:
                store(with_its_ties(model, sized, draft.stage(graph.onnx(FP32)), inputs, outputs))
        check_files(draft, spec, OUR_FAULT)


def graph_of(manifest: Manifest, graph: Graph, module: "nn.Module") -> tuple[ir.Model, dict[str, int]]:
    """The module, traced and rewritten, and how many places each pass changed."""
    preprocessing, takes = manifest.at(graph.size).preprocessing, graph.inputs[0]
    takes_bytes = takes.dtype == "uint8"
    shape = (*takes.shape[:-3], preprocessing.channels, *preprocessing.size) if takes_bytes else takes.shape
    with progress.task("Tracing"):
        if manifest.weights.origin == "onnx":
            traced = from_onnx.graph_of(module, shape, graph)
        else:
            example = shape if takes.name == INPUT else graph.feeds(takes.usual[None])
            traced = trace(module, example, takes.max_batch, [each.name for each in graph.outputs])
    with progress.task("Rewriting the graph"):
        model, rewrites = optimize(traced)
        if takes_bytes:
            use_uint8_input(model, preprocessing)
    model.producer_name, model.producer_version = "vitexport", __version__
    model.metadata_props["weights"] = manifest.weights.origin
    return model, rewrites


def _write(draft: Draft, graph: Graph, module: "nn.Module") -> bool:
    """Returns whether the graph has a top-k."""
    model, rewrites = graph_of(draft.manifest, graph, module)
    if graph == draft.manifest.graph:
        if lacking := not_in_tensorrt(model):
            warn(f"{OLDEST} lacks {'; '.join(lacking)}. With it, the bundle will run only on the CPU.")
        if draft.manifest.opset == OLDEST.opset and (misread := misread_in_newest_opset(model)):
            draft.update(opset=OLDEST.opset - 1)
            warn(f"The files are in opset {draft.manifest.opset}: later, TensorRT misreads {misread}.")
        if editing.ends_in(model, "Softmax", "Sigmoid"):
            draft.update(scores="given")
        draft.update(rewrites=rewrites, not_in_tensorrt=tuple(lacking))
    write_model(draft, graph, FP32, model)
    return bool(editing.nodes(model, "TopK"))
