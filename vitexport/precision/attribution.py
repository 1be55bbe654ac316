"""Error attribution: which layers a lossy file's error comes from, measured on that very file.

Each layer of it is given the float model's activations, so the error that it then makes is its own.
That error alone is added to the float model, and its effect on the output is attributed to the layer.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle.graphs import Array, Tensors
from vitexport.bundle.names import INPUT, PRECISIONS, Precision
from vitexport.bundle.reading import Floats
from vitexport.graph import files
from vitexport.precision import activations
from vitexport.precision.activations import Activation, given
from vitexport.precision.int8.sites import Site
from vitexport.precision.rounding import fold_weight_quantizers, round_fp16
from vitexport.precision.session import (
    error_input,
    exposing,
    open_session,
    squared_change,
    with_error_inputs,
)

_FP32_ROUNDING = 1e-5
"""An error under this fraction of a tensor is FP32's own rounding, and is not followed to the output."""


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


@dataclass
class _Sums:
    """Of squares, over a layer's tensors and the images."""

    exact: float = 0.0
    own: float = 0.0
    drift: float = 0.0
    effect: float = 0.0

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
    activations.expose_integer_convolutions(lossy)
    matched = activations.match(exact, lossy, sites, int8_layers)
    fold_weight_quantizers(lossy)
    sessions = _Sessions(exact, lossy, matched, threads)
    del lossy
    groups: dict[str, list[Activation]] = defaultdict(list)
    for activation in matched:
        groups[activation.layer].append(activation)
    sums = {key: _Sums() for key in groups}

    with progress.task(f"Tracing the error of {precision}") as update, np.errstate(all="ignore"):
        for number, batch in enumerate(batches):
            errors = sessions.measure(dict(batch))
            for done, (key, members) in enumerate(groups.items()):
                update(number * len(groups) + done, len(batches) * len(groups))
                _add(sums[key], members, errors, sessions)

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


@dataclass(frozen=True)
class _Errors:
    """Of one batch."""

    inputs: dict[str, Array]
    logits: list[Floats]
    exact: dict[Activation, float]
    drift: dict[Activation, float]
    own: dict[Activation, Floats]


class _Sessions:
    def __init__(
        self, exact: ir.Model, lossy: ir.Model, matched: list[Activation], threads: int | None
    ) -> None:
        self._matched, self._indices = matched, activations.merge_indices(exact)
        tensors, shown = [each.exact for each in matched], [each.lossy for each in matched]
        self._exact = open_session(exposing(exact, [*tensors, *self._indices]), threads, optimize=False)
        self._perturbed = open_session(
            with_error_inputs(exact.clone(), tensors, len(exact.graph.outputs)), threads
        )
        # The lossy graph as it runs, and with every activation replaced by the exact one.
        self._free, self._forced = (
            _open_rounded(activations.with_outputs(lossy, shown, replaced), threads)
            for replaced in (self._indices, [*shown, *self._indices])
        )

    def measure(self, inputs: dict[str, Array]) -> _Errors:
        found = self._exact.run([*(each.exact for each in self._matched), *self._indices], inputs)
        exact = dict(zip(self._matched, found, strict=False))
        pinned = inputs | dict(zip(map(given, self._indices), found[len(exact) :], strict=True))
        # A rescaled tensor must be given in its own units, which are known only once its inputs are right.
        units: dict[Activation, tuple[Any, Any]] = dict.fromkeys(exact, (np.float32(1), np.float32(0)))
        rescaled = [each for each in exact if each.rescaled_axis is not None]
        for _ in range(len(rescaled) + 1):
            forced = {given(each.lossy): exact[each] * gain + shift for each, (gain, shift) in units.items()}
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
        inputs = inputs | {
            error_input(each.exact): np.zeros([1] * own[each].ndim, np.float32) for each in own
        }
        return _Errors(
            inputs, self.logits(inputs), {each: _squares(exact[each]) for each in exact}, drift, own
        )

    def logits(self, inputs: dict[str, Array]) -> list[Floats]:
        return self._perturbed.run(None, inputs)


def _add(sums: _Sums, members: list[Activation], errors: _Errors, sessions: _Sessions) -> None:
    exact, own = (
        sum(errors.exact[each] for each in members),
        sum(_squares(errors.own[each]) for each in members),
    )
    sums.exact, sums.own = sums.exact + exact, sums.own + own
    sums.drift += sum(errors.drift[each] for each in members)
    if math.isinf(own):
        sums.effect = math.inf
    elif own > _FP32_ROUNDING**2 * exact:
        perturbed = sessions.logits(
            errors.inputs | {error_input(each.exact): errors.own[each] for each in members}
        )
        sums.effect += squared_change(perturbed, errors.logits)


def _open_rounded(copy: ir.Model, threads: int | None) -> Any:
    round_fp16(copy)
    return open_session(copy, threads, optimize=False)


def _fit(exact: Floats, got: Floats, axis: int) -> tuple[Floats, Floats]:
    """Each channel's gain and shift, by least squares. Where they cannot be told, 1 and 0."""
    others = tuple(each for each in range(exact.ndim) if each != axis % exact.ndim)
    if axis == 1:  # SmoothQuant does not shift a convolution's output.
        x, y = np.zeros(1, np.float32), np.zeros(1, np.float32)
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
