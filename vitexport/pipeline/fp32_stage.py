"""PyTorch to a checked fp32.onnx, with the references that later checks use."""

import numpy as np

from vitexport import __version__, progress
from vitexport.bundle.names import REFERENCE, onnx_name
from vitexport.bundle.reading import Floats, Pixels
from vitexport.bundle.writing import Draft
from vitexport.errors import warn
from vitexport.graph import editing
from vitexport.graph.optimize import optimize
from vitexport.graph.take_bytes import take_bytes
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.models.torch_model import TorchModel
from vitexport.models.tracing import trace
from vitexport.pipeline.staging import write_model
from vitexport.pipeline.verification import check_on_references, enforce
from vitexport.runtime.choice import open_runner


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
        if editing.ends_in(graph, "Softmax", "Sigmoid"):
            draft.update(scores="given")
        graph.producer_name, graph.producer_version = "vitexport", __version__
        graph.metadata_props["weights"] = model.weights.origin
        write_model(draft, name, graph)
        del traced, graph
    draft.update(rewrites=rewrites, not_in_tensorrt=tuple(lacking))
    with open_runner(draft, "fp32", "cpu") as runner:
        check = check_on_references(draft, runner)
    draft.annotate(name, enforce(check, "This is a fault in the exporter or in vitexport: please report it."))
