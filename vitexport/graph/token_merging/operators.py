"""What the merge steps are made of. Shapes are static, and there is no scatter or sort, for TensorRT 10.3."""

import numpy as np
import onnx_ir as ir

from vitexport.graph.editing import Emitter, count, dims


def unit_length(emit: Emitter, rows: ir.Value) -> ir.Value:
    """Centred too, since one LayerNormalization does both."""
    width = count(dims(rows)[-1:])
    scale, bias = emit.constant(np.full(width, width**-0.5), "scale"), emit.constant(np.zeros(width), "bias")
    return emit.op("LayerNormalization", rows, scale, bias)  # For the bias, see add_norm_biases.


def top(emit: Emitter, column: ir.Value, how_many: int, *, largest: bool) -> ir.Value:
    """Their positions, the best first."""
    return emit.outputs("TopK", 2, column, emit.integers(how_many), axis=1, largest=int(largest))[1]


def as_row(emit: Emitter, column: ir.Value) -> ir.Value:
    return emit.transpose(column, [0, 2, 1])
