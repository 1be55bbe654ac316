"""Error attribution: which layers a lossy file's error comes from, measured on that very file.

Each layer of it is given the float model's activations, so the error that it then makes is its own.
That error alone is added to the float model, and its effect on the output is attributed to the layer.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle import Array, Floats, Tensors
from vitexport.graph import editing, files
from vitexport.graph.editing import FP16, FP32, Emitter, dims, is_constant, layer_of, operand
from vitexport.graph.layers import Linear, adds_bias, epilogue_of
from vitexport.names import INPUT, PRECISIONS, Precision
from vitexport.precision import session
from vitexport.precision.int8.sites import Layer, Site
from vitexport.precision.int8.smoothquant import fold_target
from vitexport.precision.layer_names import module_of
from vitexport.precision.session import Perturbed, exposing, open_session, values_by_name

_FP32_ROUNDING = 1e-5
"""An error under this fraction of a tensor is FP32's own rounding, and is not followed to the output."""
_INTEGER_PRODUCTS = ("MatMulIntegerToFloat", "QLinearConv")
_PRODUCTS = ("MatMul", "Gemm", "Conv", *_INTEGER_PRODUCTS)


@dataclass(frozen=True)
class LayerDrift:
    name: str
    precision: Precision
    left_in_float: bool
    """In an INT8 file, that it is not INT8. In an FP16 file, that it is FP32."""
    share: float
    """Its fraction of the squared error that all layers, each alone, cause in the output."""
    own_error: float
    """Its relative error on exact inputs: the error's RMS over the output's."""
    drift: float
    """The same, with all the error that has built up before it."""
    why_float: str | None = None
    """`named` by `keep_float`, `put back` to hold the budget, or by a `rule` of that precision."""


@dataclass(frozen=True)
class BlockDrift:
    name: str
    drift: float


@dataclass(frozen=True)
class Attribution:
    precision: Precision
    file: str
    samples: int
    layers: list[LayerDrift]
    """The largest `share` first."""
    blocks: list[BlockDrift]
    """In the order in which they run."""
    keep_float: tuple[str, ...] = ()
    """The names that the file was made with."""


@dataclass(frozen=True)
class Activation:
    """One tensor, by its names in the two graphs."""

    layer: str
    exact: str
    lossy: str
    precision: Precision
    """What the lossy graph makes it in."""
    ends_block: bool = False
    rescaled_axis: int | None = None
    """Where SmoothQuant has shifted and scaled its channels in the lossy graph: their axis."""


_Sums = dict[Activation, float]


class _Squares(NamedTuple):
    """Summed over a layer's tensors. `effect` is what its own error does to the model's outputs."""

    exact: float
    own: float
    drift: float
    effect: float

    def relative(self, squares: float) -> float:
        return math.sqrt(squares / self.exact) if self.exact else 0.0


def attribute(
    exact: ir.Model,
    file: Path,
    precision: Precision,
    sites: dict[str, Site],
    int8_layers: Collection[str],
    batches: Sequence[Tensors],
    threads: int | None = None,
) -> Attribution:
    lossy = files.load(file)
    _expose_integer_convolutions(lossy)
    matched = _match(exact, lossy, sites, int8_layers)
    session.fold_weight_quantizers(lossy)
    sessions = _Sessions(exact, lossy, matched, threads)
    del lossy
    groups = sessions.by_layer
    sums = dict.fromkeys(groups, _Squares(0, 0, 0, 0))
    with progress.task(f"Tracing the error of {precision}") as update, np.errstate(all="ignore"):
        for done, (name, squares) in enumerate(chain.from_iterable(map(sessions.measure, batches))):
            update(done, len(batches) * len(groups))
            sums[name] = _Squares(*map(add, sums[name], squares))

    fractions = _fractions([each.effect for each in sums.values()])
    layers, blocks = [], []
    for (name, each), fraction in zip(sums.items(), fractions, strict=True):
        narrowest = max((member.precision for member in groups[name]), key=PRECISIONS.index)
        if is_block := groups[name][0].ends_block:
            blocks.append(BlockDrift(name, each.relative(each.drift)))
        if fraction or not is_block:  # A block's own error is the rounding of its residual sums.
            drifts = each.relative(each.own), each.relative(each.drift)
            layers.append(LayerDrift(name, narrowest, narrowest != precision, fraction, *drifts))
    layers.sort(key=lambda layer: -layer.share)
    return Attribution(precision, file.name, sum(len(each[INPUT]) for each in batches), layers, blocks)


class _Sessions:
    def __init__(
        self, exact: ir.Model, lossy: ir.Model, matched: list[Activation], threads: int | None
    ) -> None:
        self.by_layer: dict[str, list[Activation]] = defaultdict(list)
        for activation in matched:
            self.by_layer[activation.layer].append(activation)
        # Both graphs must merge the same tokens, or none would line up.
        self._matched, self._indices = matched, merge_indices(exact)
        tensors, shown = [each.exact for each in matched], [each.lossy for each in matched]
        self._exact = open_session(exposing(exact, [*tensors, *self._indices]), threads, optimize=False)
        self._perturbed = Perturbed(exact, tensors, threads=threads)
        # The lossy graph as it runs, and with every activation replaced by the exact one.
        self._free = _open_rounded(lossy, shown, self._indices, threads)
        self._forced = _open_rounded(lossy, shown, [*shown, *self._indices], threads)

    def measure(self, batch: Tensors) -> Iterator[tuple[str, _Squares]]:
        """Layer by layer."""
        errors, sizes, drifts = self._errors(dict(batch))
        clean = self._perturbed.run(batch)
        for name, members in self.by_layer.items():
            own, size = sum(_squares(errors[each]) for each in members), sum(sizes[each] for each in members)
            effect = math.inf if math.isinf(own) else 0.0
            if _FP32_ROUNDING**2 * size < own < math.inf:
                perturbed = self._perturbed.run(batch, {each.exact: errors[each] for each in members})
                effect = session.squared_change(perturbed, clean)
            yield name, _Squares(size, own, sum(drifts[each] for each in members), effect)

    def _errors(self, inputs: dict[str, Array]) -> tuple[dict[Activation, Floats], _Sums, _Sums]:
        """Each activation's own error, and the squares of its exact values and of its drift."""
        found = self._exact.run([*(each.exact for each in self._matched), *self._indices], inputs)
        exact = dict(zip(self._matched, found, strict=False))
        pinned = inputs | dict(zip(map(_given, self._indices), found[len(exact) :], strict=True))
        # A rescaled tensor must be given in its own units, which are known only once its inputs are right.
        units: dict[Activation, tuple[Any, Any]] = dict.fromkeys(exact, (np.float32(1), np.float32(0)))
        rescaled = [each for each in exact if each.rescaled_axis is not None]
        for _ in range(len(rescaled) + 1):
            forced = {_given(each.lossy): exact[each] * gain + shift for each, (gain, shift) in units.items()}
            got = dict(zip(self._matched, self._forced.run(None, pinned | forced), strict=True))
            fitted = {each: _fit(exact[each], got[each], each.rescaled_axis or 0) for each in rescaled}
            if all(np.array_equal(fitted[each][0], units[each][0]) for each in rescaled):
                break
            units |= fitted
        del forced

        def error(each: Activation, values: Floats) -> Floats:
            return (values - units[each][1]) / units[each][0] - exact[each]

        own = {each: error(each, got.pop(each)) for each in self._matched}
        free = zip(self._matched, self._free.run(None, pinned), strict=True)
        drift = {each: _squares(error(each, values)) for each, values in free}
        return own, {each: _squares(exact[each]) for each in exact}, drift


def _fit(exact: Floats, got: Floats, axis: int) -> tuple[Floats, Floats]:
    """Each channel's gain and shift, by least squares. Where they cannot be told, 1 and 0."""
    others = tuple(each for each in range(exact.ndim) if each != axis % exact.ndim)
    if axis == 1:  # SmoothQuant does not shift a convolution's output.
        x = y = np.zeros(1, np.float32)
    else:
        x, y = exact.mean(others, keepdims=True), got.mean(others, keepdims=True)
    variance = np.square(exact - x).sum(others, keepdims=True)
    gain = ((exact - x) * (got - y)).sum(others, keepdims=True) / variance
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, np.float32(1))
    return gain, np.nan_to_num(y - gain * x, posinf=0, neginf=0)


def _squares(values: Floats) -> float:
    """NaN counts as infinity, so that a layer which overflows ranks first."""
    total = float(np.square(values, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


def _fractions(effects: list[float]) -> list[float]:
    if math.inf in effects:
        effects = [float(each == math.inf) for each in effects]
    return [each / (sum(effects) or 1) for each in effects]


def _match(
    exact: ir.Model, lossy: ir.Model, sites: dict[str, Site], int8: Collection[str]
) -> list[Activation]:
    """Each weighted layer's output and each residual block's, in the order in which they run."""
    folds = (fold_target(sites[name]) for name in int8 if name in sites)
    rescaled = {layer.node.name for layer in folds if isinstance(layer, Layer)}
    twins, values = dict(_numbered_products(lossy)), values_by_name(lossy)
    found: dict[ir.Node, Activation] = {}
    for key, node in _numbered_products(exact):
        has_weights = Linear.at(node) if node.op_type == "MatMul" else is_constant(node.inputs[1])
        if has_weights and key in twins:
            own, other = (str(_output(each).name) for each in (node, twins[key]))
            axis = (1 if node.op_type == "Conv" else -1) if node.name in rescaled else None
            found[node] = Activation(module_of(node), own, other, _precision(twins[key]), rescaled_axis=axis)
    for block, node in _block_ends(exact).items():
        holds_layers = any(each.layer.startswith(f"{block}.") for each in found.values())
        if holds_layers and (twin := values.get(name := str(node.outputs[0].name))) is not None:
            # A product of the block's own, such as Performer's, counts as the block.
            found = {at: each for at, each in found.items() if each.layer != block}
            precision: Precision = "fp16" if twin.dtype == FP16 else "fp32"
            found[node] = Activation(block, name, name, precision, ends_block=True)
    return [found[node] for node in exact.graph if node in found]


def merge_indices(model: ir.Model, op_types: Sequence[str] = ("TopK", "ArgMax")) -> list[str]:
    """The tensors that say which tokens each merge step keeps (TopK), and where each goes (ArgMax)."""
    picking = (node for node in editing.nodes(model, *op_types) if layer_of(node).endswith(".merge"))
    return [str(node.outputs[-1].name) for node in picking]


def _expose_integer_convolutions(model: ir.Model) -> None:
    """One that feeds the next never becomes float, so it is given a lossless round trip to read."""
    for node in editing.nodes(model, "QLinearConv"):
        levels, parameters = node.outputs[0], node.inputs[6:8]
        readers, emit = list(levels.uses()), Emitter.after(levels)
        if dequantize := editing.sole_consumer(levels, "DequantizeLinear"):  # It may scale each channel.
            parameters = dequantize.inputs[1:]
        floats = emit.op("DequantizeLinear", levels, *parameters)
        floats.type = ir.TensorType(FP32)
        again = emit.op("QuantizeLinear", floats, *parameters)
        for reader, slot in readers:
            if reader.op_type == "DequantizeLinear":
                editing.replace(reader.outputs[0], floats)
            else:
                reader.replace_input_with(slot, again)
        model.graph.remove([each for each, _ in readers if each.op_type == "DequantizeLinear"], safe=True)


def _open_rounded(model: ir.Model, shown: list[str], replaced: list[str], threads: int | None) -> Any:
    """A session that returns the tensors `shown`. Those `replaced` become inputs, named by `_given`."""
    copy = model.clone()
    values = values_by_name(copy)
    copy.graph.outputs.clear()
    for name in replaced:
        value = values[name]
        kind = FP32 if value.dtype in (FP16, FP32) else ir.DataType.INT64
        copy.graph.inputs.append(new := ir.val(_given(name), kind))
        value.replace_all_uses_with(new)
    for name in shown:
        output = Emitter.after(values[name]).op("Cast", values[name], to=FP32)
        output.type = ir.TensorType(FP32)
        copy.graph.outputs.append(output)
    session.round_fp16(copy)
    return open_session(copy, threads, optimize=False)


def _given(name: str) -> str:
    return f"{name}/given"


def _numbered_products(model: ir.Model) -> Iterator[tuple[tuple[str, int], ir.Node]]:
    """Every form of a model has the same products in each module, in the same order."""
    seen: Counter[str] = Counter()
    for node in editing.nodes(model, *_PRODUCTS):
        seen[layer_of(node)] += 1
        yield (layer_of(node), seen[layer_of(node)]), node


def _output(product: ir.Node) -> ir.Value:
    """After its bias. A convolution's is also after its ReLU, which the integer kernel does itself."""
    value = product.outputs[0]
    if product.op_type == "QLinearConv":
        value = next(each for each in value.consumers() if each.op_type == "DequantizeLinear").outputs[0]
    if product.op_type in ("MatMulIntegerToFloat", "Gemm"):
        return value
    cast = editing.sole_consumer(value, "Cast")
    last = editing.sole_consumer(cast.outputs[0] if cast else value, epilogue_of(product))
    is_fused = last and (last.op_type == "Relu" or adds_bias(last, dims(value)[-1:]))
    return last.outputs[0] if last and is_fused else value


def _precision(product: ir.Node) -> Precision:
    if product.op_type in _INTEGER_PRODUCTS:
        return "int8"
    if stored := editing.producer(operand(product, 1), "DequantizeLinear"):
        return "fp8" if operand(stored).dtype == ir.DataType.FLOAT8E4M3FN else "int8"
    return "fp16" if product.outputs[0].dtype == FP16 else "fp32"


def _block_ends(model: ir.Model) -> dict[str, ir.Node]:
    """A block is a numbered module, or else any, and it ends in its last sum of two whole tensors."""
    ends = {}
    for node in editing.nodes(model, "Add"):
        shape, module = dims(node.outputs[0]), layer_of(node)
        is_residual = all(each and not is_constant(each) and dims(each) == shape for each in node.inputs)
        if is_residual and len(shape) > 2 and "/" in str(node.name) and not module.endswith(".merge"):
            numbered = re.match(r".*\.\d+(?=\.|$)", module)
            ends[numbered[0] if numbered else module] = node
    return ends
