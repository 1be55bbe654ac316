"""Sliding windows, as the 2-D convolutions that every back end has fast kernels for."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, constant, dims, operand
from vitexport.graph.layers import Linear, geometry, norm_parameters
from vitexport.graph.passes import Refusal, for_each


class Unfold:
    """Tracing leaves it as one node, which gives (batch, channels * kernel area, windows)."""

    def __init__(self, node: ir.Node) -> None:
        self.node, self.images = node, operand(node)
        self.kernel = list(node.attributes["kernel"].as_ints())
        self.area = math.prod(self.kernel)

    def reader_of_tokens(self, *op_types: str) -> ir.Node | None:
        """The one node that reads the output, if it does so as (batch, windows, values)."""
        transpose = editing.sole_consumer(self.node.outputs[0], "Transpose")
        if transpose is None or editing.permutation(transpose) != [0, 2, 1]:
            return None
        return editing.sole_consumer(transpose.outputs[0], *op_types)

    def convolve(
        self, emit: Emitter, images: ir.Value, rows: NDArray[Any], *bias: ir.Value, group: int = 1
    ) -> ir.Value:
        """A Conv over the same windows. Each of `rows` holds one filter, in a window's order."""
        strides, dilations, pads = geometry(self.node, 2)
        filters = emit.constant(rows.reshape(len(rows), -1, *self.kernel), "kernel")
        window: dict[str, Any] = {"kernel_shape": self.kernel, "strides": strides, "dilations": dilations}
        return emit.op("Conv", images, filters, *bias, **window, pads=pads * 2, group=group)

    def to_tokens(self, emit: Emitter, maps: ir.Value, width: int) -> ir.Value:
        batch, _, windows = dims(self.node.outputs[0])
        return emit.transpose(emit.reshape(maps, [batch, width, windows]), [0, 2, 1])


@for_each("Unfold")
def fuse_unfold_norm_linear(node: ir.Node) -> bool:
    """Unfold, LayerNorm, then Linear is one Conv and a division, and the wide windows are never built.

    LayerNorm's scale goes into the weight. Subtracting a window's mean is the same as centring each filter on
    zero. What remains is to divide by each window's standard deviation.
    """
    unfold = Unfold(node)
    norm = unfold.reader_of_tokens("LayerNormalization")
    if norm is None or (parameters := norm_parameters(norm)) is None:
        raise Refusal("no constant LayerNorm alone reads its windows")
    if (linear := Linear.at(editing.sole_consumer(norm.outputs[0]))) is None:
        raise Refusal("no linear layer alone reads the LayerNorm")
    scale, shift = parameters
    weight = linear.weight.astype(np.float64)
    filters = weight.T * scale
    filters -= filters.mean(axis=1, keepdims=True)
    bias = shift @ weight + linear.bias

    emit = Emitter(linear.node)
    variance = _window_variance(emit, unfold, norm.attributes.get_float("epsilon", 1e-5))
    deviation = emit.op("Sqrt", variance)
    maps = unfold.convolve(emit, unfold.images, filters)
    scaled = emit.op("Div", unfold.to_tokens(emit, maps, len(bias)), deviation)
    editing.replace(linear.output, emit.op("Add", scaled, emit.constant(bias, "bias")))
    return True


def _window_variance(emit: Emitter, unfold: Unfold, epsilon: float) -> ir.Value:
    """The variance within each pixel's channels, plus the variance between the pixels' means.

    Both are means of squares. The shorter E[x²] - E[x]² cancels on a flat patch, leaving rounding
    error as large as epsilon. A padding pixel has mean and variance 0, as LayerNorm would see it.
    """
    channels, area = emit.integers(1), unfold.area
    pixel_mean = emit.op("ReduceMean", unfold.images, channels)
    from_pixel = emit.op("Sub", unfold.images, pixel_mean)
    pixel_variance = emit.op("ReduceMean", emit.op("Mul", from_pixel, from_pixel), channels)

    # One convolution gives each pixel's distance from its window's mean, and the window's mean variance.
    filters = np.zeros((area + 1, 2, area))
    filters[:area, 0], filters[area, 1] = np.eye(area) - 1 / area, 1 / area
    pixels = emit.op("Concat", pixel_mean, pixel_variance, axis=1)
    bias = emit.constant([0] * area + [epsilon], "epsilon")
    tokens = unfold.to_tokens(emit, unfold.convolve(emit, pixels, filters, bias), area + 1)
    from_window, within = emit.outputs("Split", 2, tokens, emit.integers(area, 1), axis=2)
    between = emit.op("ReduceMean", emit.op("Mul", from_window, from_window), emit.integers(2))
    return emit.op("Add", within, between)


@for_each("Unfold")
def fuse_unfold_linear(node: ir.Node) -> bool:
    """Unfold, then Linear, is one Conv whose kernel is the weight, reshaped."""
    unfold = Unfold(node)
    if (linear := Linear.at(unfold.reader_of_tokens())) is None:
        raise Refusal("no linear layer alone reads its windows")
    emit = Emitter(linear.node)
    maps = unfold.convolve(emit, unfold.images, linear.weight.T, emit.constant(linear.bias, "bias"))
    editing.replace(linear.output, unfold.to_tokens(emit, maps, linear.shape[1]))
    return True


@for_each("Unfold")
def unfold_to_conv(node: ir.Node) -> bool:
    """Any Unfold is a grouped Conv whose filters each pick one pixel of the window."""
    unfold, emit = Unfold(node), Emitter(node)
    channels = editing.count(dims(unfold.images)[1:2])
    one_hot = np.tile(np.eye(unfold.area, dtype=np.float32), (channels, 1))
    maps = unfold.convolve(emit, unfold.images, one_hot, group=channels)
    editing.replace(node.outputs[0], emit.reshape(maps, dims(node.outputs[0])))
    return True


@for_each("Col2Im")
def fold_to_conv_transpose(fold: ir.Node) -> bool:
    """nn.Fold, which TensorRT lacks, is a grouped ConvTranspose whose filters each put a window's pixel."""
    columns, size, kernel = operand(fold), constant(operand(fold, 1)), constant(operand(fold, 2))
    if size is None or kernel is None or len(size) != 2 or len(dims(columns)) != 3:
        raise Refusal("it is not 2-D with a constant size and kernel")
    batch, rows, _ = dims(columns)
    if not isinstance(rows, int):
        raise Refusal("its channels are unknown")
    strides, dilations, pads = geometry(fold, 2)
    # The last rows and columns, which no window reaches, are zeros in both operators.
    steps, beyond = np.divmod(size + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1, strides)

    emit, area = Emitter(fold), int(kernel.prod())
    one_hot = np.tile(np.eye(area), (rows // area, 1)).reshape(rows, 1, *kernel)
    maps = emit.op(
        "ConvTranspose",
        emit.reshape(columns, [batch, rows, *(steps + 1).tolist()]),
        emit.constant(one_hot, "kernel"),
        kernel_shape=kernel.tolist(),
        strides=strides,
        dilations=dilations,
        pads=pads,
        output_padding=beyond.tolist(),
        group=rows // area,
    )
    editing.replace(fold.outputs[0], maps)
    return True


@for_each("Conv")
def tubelets_to_conv(conv: ir.Node) -> bool:
    """A 3-D convolution whose windows tile time is a 2-D one, with a tubelet's frames as channels.

    That has fast kernels everywhere, which a 3-D one has not. The clip's own memory is already in that order.
    """
    kernel, attributes = constant(operand(conv, 1)), conv.attributes
    clips, maps = dims(operand(conv)), dims(conv.outputs[0])
    if kernel is None or kernel.ndim != 5 or attributes.get_int("group", 1) != 1:
        return False
    if len(clips) != 5 or len(maps) != 5 or editing.unknown(clips[1:] + maps[1:]):
        raise Refusal("more than the batch is unknown")
    strides, dilations, (before, top, left, after, bottom, right) = geometry(conv, 3)
    outputs, colours, tubelet, *patch = kernel.shape
    batch, steps = clips[0], editing.count(maps[2:3])
    is_tiled = (strides[0], dilations[0], before, after) == (tubelet, 1, 0, 0) and clips[2] == steps * tubelet
    if not is_tiled or attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        raise Refusal("its windows do not tile the clip in time")

    emit = Emitter(conv)
    by_frame = emit.transpose(operand(conv), [0, 2, 1, 3, 4])
    stacked = emit.reshape(by_frame, [_times(batch, steps), tubelet * colours, *clips[3:]])
    weight = emit.constant(kernel.swapaxes(1, 2).reshape(outputs, -1, *patch), "weight")
    window: dict[str, Any] = {"strides": strides[1:], "dilations": dilations[1:]}
    planar = emit.op("Conv", stacked, weight, *conv.inputs[2:], **window, pads=[top, left, bottom, right])
    # By way of tokens, so that the moves cancel with those that usually follow.
    tokens = emit.reshape(emit.transpose(planar, [0, 2, 3, 1]), [batch, editing.count(maps[2:]), outputs])
    editing.replace(conv.outputs[0], emit.reshape(emit.transpose(tokens, [0, 2, 1]), maps))
    return True


def _times(batch: Dim, factor: int) -> Dim:
    return batch * factor if isinstance(batch, int) else ir.SymbolicDim(f"{factor}*{batch}")
