"""The largest and smallest magnitude that each tensor takes on real images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vitexport.bundle.graphs import Tensors
from vitexport.graph import editing
from vitexport.graph.editing import FP32, Emitter
from vitexport.precision.session import open_session


@dataclass(frozen=True)
class Range:
    smallest: float
    peak: float


def measure_ranges(model: ir.Model, batches: Iterable[Tensors]) -> dict[str, Range]:
    """By name, for every float tensor that a node makes, and every float constant."""
    copy = model.clone()
    names = []
    copy.graph.outputs.clear()
    for node in list(copy.graph):
        for value in node.outputs:
            if value.dtype == FP32:
                # Reduced inside the graph, so that no more than a few tensors are alive at once.
                emit = Emitter(node, after=True)
                magnitudes = emit.op("Abs", value)
                for reduction in ("ReduceMin", "ReduceMax"):
                    extreme = emit.op(reduction, magnitudes, keepdims=0)
                    extreme.type, extreme.shape = value.type, ir.Shape([])
                    copy.graph.outputs.append(extreme)
                names.append(str(value.name))

    session = open_session(copy, optimize=False)
    extremes = np.reshape([session.run(None, batch) for batch in batches], (-1, len(names), 2))
    smallest, peaks = extremes[..., 0].min(axis=0).tolist(), extremes[..., 1].max(axis=0).tolist()
    ranges = dict(zip(names, map(Range, smallest, peaks), strict=True))
    for name, value in model.graph.initializers.items():
        if value.dtype == FP32 and (array := np.abs(np.asarray(editing.constant(value)))).size:
            ranges[name] = Range(float(array.min()), float(array.max()))
    return ranges
