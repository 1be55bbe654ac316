"""Sensitivity: one site's rounding error at a time is added to the float model, and followed to the logits.

A layer's own output error is no guide: some errors die in the next LayerNorm, and some reach the class token.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice

import onnx_ir as ir

from vitexport import progress
from vitexport.bundle import Floats, Tensors
from vitexport.graph.editing import batch_of, dims
from vitexport.precision.int8.sites import Site, in_groups
from vitexport.precision.parts import PerturbedInParts
from vitexport.precision.session import squared_change

OutputErrors = Callable[[Site, Floats], Iterable[Floats]]
"""From a site's input, with its channels last, to the error in each of its layers' outputs."""

_IMAGES, _LARGE_SAMPLES = 10, 3
"""A clip, or an image with boxes or maps for its outputs, says as much as several and takes as long."""
_SITES_A_PART = 6


def fallbacks(
    model: ir.Model, sites: Mapping[str, Site], errors_of: OutputErrors, batches: Iterable[Tensors]
) -> Iterator[list[str]]:
    """More and more sites to keep in float, but never all. Those with most error for their work are first."""
    takes_clips = len(dims(model.graph.inputs[0])) == 5
    is_large = takes_clips or any(len(dims(each)) > 2 for each in model.graph.outputs)
    few = list(islice(batches, math.ceil((_LARGE_SAMPLES if is_large else _IMAGES) / batch_of(model))))
    sensitivity = measure_sensitivity(model, sites, errors_of, few)

    def error_for_work(group: list[str]) -> float:
        return sum(sensitivity[name] for name in group) / sum(sites[name].multiply_adds for name in group)

    ranked, count = sorted(in_groups(sites), key=error_for_work, reverse=True), 0
    while count < len(ranked) - 1:
        # One at a time at first, then in longer steps, so that a hopeless budget fails soon.
        count = min(count + 1 + count // 4, len(ranked) - 1)
        yield [name for group in ranked[:count] for name in group]


def measure_sensitivity(
    model: ir.Model, sites: Mapping[str, Site], errors_of: OutputErrors, batches: list[Tensors]
) -> dict[str, float]:
    """Each site's mean squared error in the logits, with every other site in float."""
    tensors = [str(site.input.name) for site in sites.values()]
    outputs = {name: [str(layer.output.name) for layer in site.layers] for name, site in sites.items()}
    parts = math.ceil(len(sites) / _SITES_A_PART)
    perturbed = PerturbedInParts(model, set(chain(*outputs.values())), set(tensors), parts)
    sensitivity = dict.fromkeys(sites, 0.0)
    for batch in progress.track(batches, "Measuring each layer's sensitivity"):
        known = perturbed.run(batch)
        reference, inputs = perturbed.outputs(known, {}), [known[name] for name in tensors]
        # All of numpy's work comes first: its idle threads would compete with ONNX Runtime's.
        errors = {
            name: dict(zip(outputs[name], errors_of(site, site.channels_last(values)), strict=True))
            for (name, site), values in zip(sites.items(), inputs, strict=True)
        }
        for name, error in errors.items():
            sensitivity[name] += squared_change(perturbed.outputs(known, error), reference) / len(batches)
    return sensitivity
