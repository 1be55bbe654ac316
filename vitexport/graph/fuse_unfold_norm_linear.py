"""Unfold, LayerNorm, then Linear is one Conv and a division, and the wide windows are never built.

LayerNorm's scale goes into the weight. Subtracting a window's mean is the same as centring each filter
on zero. What remains is to divide by each window's standard deviation.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from vitexport.graph import editing
from vitexport.graph.editing import Emitter
from vitexport.graph.linear import Linear, norm_parameters
from vitexport.graph.unfold import Unfold, unfolds


def fuse_unfold_norm_linear(model: ir.Model) -> int:
    count = 0
    for unfold in unfolds(model):
        tokens = unfold.tokens()
        norm = editing.sole_consumer(tokens, "LayerNormalization") if tokens else None
        if norm is None or (parameters := norm_parameters(norm)) is None:
            continue
        if (linear := Linear.at(editing.sole_consumer(norm.outputs[0]))) is None:
            continue
        scale, shift = parameters
        weight = linear.weight.astype(np.float64)
        filters = weight.T * scale
        filters -= filters.mean(axis=1, keepdims=True)
        bias = shift @ weight + linear.bias

        emit, (batch, _, windows) = Emitter(linear.matmul), unfold.output_dims
        variance = _window_variance(emit, unfold, norm.attributes.get_float("epsilon", 1e-5))
        deviation = emit.reshape(emit.op("Sqrt", variance), [batch, windows, 1])
        for output, channels in _parts(linear.output):
            maps = unfold.convolve(emit, unfold.images, filters[channels])
            scaled = emit.op("Div", unfold.to_tokens(emit, maps, len(bias[channels])), deviation)
            editing.replace(output, emit.op("Add", scaled, emit.constant(bias[channels], "bias")))
        count += 1
    return count


def _parts(output: ir.Value) -> Iterator[tuple[ir.Value, slice]]:
    """An output that is only cut up, into keys, queries and values, is made in those parts."""
    split = editing.sole_consumer(output, "Split")
    is_cut = split is not None and split.attributes.get_int("axis", 0) in (-1, 2)
    start = 0
    for part in split.outputs if split and is_cut else [output]:
        end = start + editing.count(editing.dims(part)[-1:])
        yield part, slice(start, end)
        start = end


def _window_variance(emit: Emitter, unfold: Unfold, epsilon: float) -> ir.Value:
    """The variance within each pixel's channels, plus the variance between the pixels' means.

    Both are means of squares. The shorter E[x²] - E[x]² cancels on a flat patch, leaving rounding
    noise as large as epsilon. A padding pixel has mean and variance 0, as LayerNorm would see it.
    """
    # The sums are convolutions, since ONNX Runtime averages over channels on one thread.
    pixel_mean = emit.op("ReduceMean", unfold.images, emit.integers(1))
    from_pixel = emit.op("Sub", unfold.images, pixel_mean)
    values = unfold.channels * unfold.area
    within = unfold.convolve(emit, emit.op("Mul", from_pixel, from_pixel), np.full((1, values), 1 / values))

    from_window = unfold.convolve(emit, pixel_mean, np.eye(unfold.area) - 1 / unfold.area)
    average = emit.constant(np.full((1, unfold.area, 1, 1), 1 / unfold.area), "average")
    between = emit.op(
        "Conv", emit.op("Mul", from_window, from_window), average, emit.constant([epsilon], "epsilon")
    )
    return emit.op("Add", within, between)
