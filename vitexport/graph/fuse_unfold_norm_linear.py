"""Unfold, LayerNorm, then Linear is one Conv and a division, and the wide windows are never built.

LayerNorm's scale goes into the weight. Subtracting a window's mean is the same as centring each filter
on zero. What remains is to divide by each window's standard deviation.
"""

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

        emit = Emitter(linear.matmul)
        variance = _window_variance(emit, unfold, norm.attributes.get_float("epsilon", 1e-5))
        maps = emit.op("Div", unfold.convolve(emit, unfold.images, filters), emit.op("Sqrt", variance))
        bias = emit.constant(shift @ weight + linear.bias, "bias")
        editing.replace(linear.output, emit.op("Add", unfold.to_tokens(emit, maps, len(filters)), bias))
        count += 1
    return count


def _window_variance(emit: Emitter, unfold: Unfold, epsilon: float) -> ir.Value:
    """The variance within each pixel's channels, plus the variance between the pixels' means.

    Both are means of squares. The shorter E[x²] - E[x]² cancels on a flat patch, leaving rounding
    noise as large as epsilon. A padding pixel has mean and variance 0, as LayerNorm would see it.
    """
    channel_axis = emit.integers(1)

    def mean_square(values: ir.Value) -> ir.Value:
        return emit.op("ReduceMean", emit.op("Mul", values, values), channel_axis)

    pixel_mean = emit.op("ReduceMean", unfold.images, channel_axis)
    pixel_variance = mean_square(emit.op("Sub", unfold.images, pixel_mean))
    average = np.full((1, unfold.area), 1 / unfold.area)
    within = unfold.convolve(emit, pixel_variance, average, emit.constant([epsilon], "epsilon"))
    between = mean_square(unfold.convolve(emit, pixel_mean, np.eye(unfold.area) - average))
    return emit.op("Add", within, between)
