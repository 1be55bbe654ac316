"""Drift by layer, and the activation ranges for the HTML report. Both need the ONNX tooling."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Graph, Size, Tensors
from vitexport.data.datasets import Sample
from vitexport.data.folders import readable
from vitexport.errors import InputError
from vitexport.graph import files
from vitexport.graph.editing import layer_of
from vitexport.media.sources import read_sample
from vitexport.precision.attribution import Attribution, attribute
from vitexport.precision.int8.sites import Site, find_sites
from vitexport.precision.layer_names import is_named, module_of, named_sites
from vitexport.precision.session import measure_ranges
from vitexport.verify.checks import in_batches

_IMAGES, _CLIPS = 4, 1
"""The model runs once for each layer on each."""


def few_batches(bundle: Bundle, samples: Sequence[Sample] | None, size: Size | None = None) -> list[Tensors]:
    """Spread evenly over the user's images, or else over the stored ones."""
    preprocessing, graph = bundle.manifest.at(size).preprocessing, bundle.manifest.at(size).graph
    count, chosen = _CLIPS if preprocessing.frames else _IMAGES, []
    if samples is None:
        stored = bundle.references(size)[0]
        chosen = list(stored[:: math.ceil(len(stored) / count)])
    else:
        step = math.ceil(len(samples) / count)
        for start in range(0, len(samples), step):
            with suppress(InputError):  # The check itself names the unreadable ones.
                read = readable(
                    samples[start : start + step], lambda each: read_sample(each.path, preprocessing)
                )
                chosen.append(next(read)[1])
    return list(map(graph.feeds, in_batches(np.array(chosen), graph.batches[:1])))


def by_layer(bundle: Bundle, specs: list[RunSpec], batches: list[Tensors]) -> list[Attribution]:
    """At the first's size. An engine hides its activations, so its ONNX file is rounded as on a GPU."""
    graph = bundle.manifest.at(specs[0].size).graph
    whole = (each for each in specs if each.graphs(bundle.manifest)[0] == graph and not each.variant.form)
    lossy = [each for each in whole if each.precision != "fp32"]
    if not lossy:
        return []
    exact, made = files.load_fp32(bundle, graph), bundle.manifest.quantization
    found = []
    for spec in lossy:
        file = bundle.file(spec.onnx(graph))
        smoothed = made.int8_layers if made and spec.precision == "int8" else ()
        small = made.cpu_only_layers if made and smoothed and not spec.on_gpu else ()
        sites = _sites(bundle, graph, exact, bool(small)) if spec.variant.is_quantized else {}
        drifts = attribute(exact, file, spec.precision, sites, (*smoothed, *small), batches, spec.threads)
        found.append(_with_reasons(drifts, sites, bundle.manifest.keep_float.get(spec.precision, ())))
    return found


def _sites(bundle: Bundle, graph: Graph, fp32: ir.Model, with_small: bool) -> dict[str, Site]:
    """As they were calibrated, which is before any merging."""
    exact = files.load_fp32(bundle, graph, bundle.manifest.exact) if bundle.manifest.merging else fp32
    return find_sites(exact, with_small=with_small)


def _with_reasons(found: Attribution, sites: dict[str, Site], kept: tuple[str, ...]) -> Attribution:
    named = named_sites(sites, kept)
    reasons = {
        module_of(layer.node): "named" if name in named else "put back"
        for name, site in sites.items()
        for layer in site.layers
    }
    layers = [
        replace(each, why_float=reasons.get(each.name, "named" if is_named(each.name, kept) else "rule"))
        if each.left_in_float
        else each
        for each in found.layers
    ]
    return replace(found, layers=layers, keep_float=kept)


def peaks_by_module(bundle: Bundle, batches: list[Tensors], size: Size | None = None) -> dict[str, float]:
    """The largest magnitude that each module makes in FP32, in the order in which they run."""
    model = files.load_fp32(bundle, bundle.manifest.at(size).graph)
    ranges = measure_ranges(model, progress.track(batches, "Measuring ranges"))
    peaks: dict[str, float] = {}
    module = "model"
    for node in model.graph:
        module = layer_of(node) if "/" in str(node.name) else module  # The simplifier's own nodes have none.
        for found in filter(None, (ranges.get(str(value.name)) for value in node.outputs)):
            peaks[module] = max(peaks.get(module, 0), found.peak)
    return peaks
