"""The float model to both INT8 files, with more layers kept in float until both hold the budget."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from vitexport import progress
from vitexport.backends.choice import open_pipeline
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.runner import Runner, RunSpec, specs_of
from vitexport.bundle import INT8, INT8_FALLBACK, Bundle, Check, Draft, Graph, Merging, Quantization, Tensors
from vitexport.data.calibration import CalibrationData
from vitexport.errors import GateError, opt, warn
from vitexport.graph import files
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.int8 import forms
from vitexport.precision.int8.scales import QuantParams
from vitexport.precision.int8.search import Candidate, candidates
from vitexport.precision.int8.sites import find_sites, reads_attention
from vitexport.precision.session import open_session
from vitexport.stages.calibration import GraphFeeds, recorded_calibration
from vitexport.stages.conversion import Conversion, HeldOut
from vitexport.stages.merging import before_merging, merged, require_room
from vitexport.stages.staging import range_feeds, write_model
from vitexport.verify import checks
from vitexport.verify.checks import record_caveats

_NARROW_ERROR, _NARROW_RATIO = 0.18, 2
"""An error on the built-in photos over this, and so many times that on the user's, means narrow ranges."""


@dataclass(frozen=True)
class _Part:
    """What one ONNX file is made from."""

    graph: Graph
    model: ir.Model
    by_site: dict[str, QuantParams]
    feeds: list[Tensors]

    def in_integers(
        self, bundle: Bundle, small: Mapping[str, QuantParams] | None = None
    ) -> forms.IntegerModel:
        integers = forms.make_integer_model(self.model, {**self.by_site, **(small or {})})
        return with_merging(integers, bundle.manifest.merging)

    def without_output_projections(self) -> "_Part":
        sites = find_sites(self.model)
        projections = [name for name, site in sites.items() if reads_attention(site.input)]
        floats = layer_names.named_sites(sites, projections)
        return replace(
            self, by_site={name: params for name, params in self.by_site.items() if name not in floats}
        )


def add(draft: Draft, conversion: Conversion) -> None:
    data = conversion.data or recorded_calibration(draft)
    min_agreement = conversion.min_agreement or draft.manifest.default_agreement
    if data.is_built_in:
        own = "videos" if draft.manifest.preprocessing.frames else "images"
        warn(
            f"INT8 is calibrated on the built-in photos. Your own {own} are better: pass {opt.calib('DIR')}."
        )
    model = load_fp32(draft, None, before_merging(draft.manifest))
    layer_names.require_known(model, conversion.keep_float)
    held_out = conversion.held_out or HeldOut(draft, data, min_agreement)
    if conversion.candidate:
        found = iter([conversion.candidate])
    else:
        data, found = calibrate(draft, model, data, held_out, conversion.keep_float)
    for number, candidate in enumerate(found):
        if (check := _try(draft, held_out, data, model, candidate)).passed:
            return
        if number == 0:
            require_room(draft, held_out)
    raise GateError(
        f"Even one INT8 layer misses the budget of {min_agreement:.1%} agreement: "
        f"{check.basis}. Nothing was written.",
        f"Lower {opt.min_agreement}, calibrate on more images like the real ones, or use FP16.",
    )


def calibrate(
    bundle: Bundle,
    model: ir.Model,
    data: CalibrationData,
    held_out: HeldOut,
    keep_float: Sequence[str] = (),
    *,
    with_small: bool = False,
) -> tuple[CalibrationData, Iterator[Candidate]]:
    """The images that were used, and the candidates in the order in which to try them.

    Ranges from a narrow domain clip all else, which no float layer mends: the file would fail as soon as the
    light changed, and the built-in photos could no longer tell a sound engine from a broken one.
    """
    graph = bundle.manifest.graph

    def search(data: CalibrationData) -> Iterator[Candidate]:
        first, second = (GraphFeeds(graph, each) for each in data.calibration.split())
        return candidates(model, (first, second), keep_float, with_small=with_small)

    if data.is_built_in:
        return data, search(data)
    first = next(found := search(data))
    session = open_session(forms.cpu_form(forms.make_integer_model(model, first.by_site)))

    def open_runner(bundle: Bundle, each: Graph, spec: RunSpec) -> Runner:
        if each == graph:
            return CpuRunner(graph, spec, Path(graph.onnx(INT8, for_cpu=True)), session)
        return CpuRunner.open(bundle, each, RunSpec(bundle.manifest.exact))

    with open_pipeline(bundle, RunSpec(INT8), open_runner) as pipeline:
        error = checks.measure_on_references(bundle, pipeline).relative_error
        is_far = error > _NARROW_ERROR
        if not (is_far and error > _NARROW_RATIO * held_out.measure(bundle, pipeline).relative_error):
            return data, chain([first], found)
    return data.widened(), search(data.widened())


def _try(
    draft: Draft, held_out: HeldOut, data: CalibrationData, model: ir.Model, candidate: Candidate
) -> Check:
    """Stage the files of both forms, and record them if all pass. `model` is the first graph, unmerged.

    Every graph's layers have that one's names and inputs, so one calibration serves them all.
    """
    made: dict[RunSpec, list[_Part]] = {}
    unmerged = before_merging(draft.manifest)
    for spec in specs_of(draft.manifest, INT8):
        parts = made[spec] = []
        for graph, feeds in range_feeds(draft, spec, data):
            own = model if graph == draft.manifest.graph else load_fp32(draft, graph, unmerged)
            by_site = {name: candidate.by_site[name] for name in find_sites(own) if name in candidate.by_site}
            parts.append(_Part(graph, own, by_site, feeds))
        integers = [each.in_integers(draft, candidate.small) for each in parts]
        for part, each in zip(parts, integers, strict=True):
            write_model(draft, part.graph, INT8, forms.cpu_form(each), for_cpu=True)
        if not (check := held_out.check_files(draft, spec, for_cpu=True)).passed:
            return check
        if candidate.small:
            integers = [each.in_integers(draft) for each in parts]
        if not (check := _for_tensorrt(draft, held_out, spec, parts, integers)).passed:
            return check
        del integers
    for spec, parts in made.items():
        _add_fallback(draft, held_out, replace(spec, variant=INT8_FALLBACK), parts)
    fewer = [each for parts in made.values() for each in parts if len(each.by_site) < len(candidate.by_site)]
    _record(draft, held_out, data, candidate, {each.graph.name: tuple(each.by_site) for each in fewer})
    return check


def _for_tensorrt(
    draft: Draft, held_out: HeldOut, spec: RunSpec, parts: list[_Part], integers: list[forms.IntegerModel]
) -> Check:
    for part, each in zip(parts, integers, strict=True):
        feeds = progress.track(part.feeds, "Measuring ranges")
        write_model(draft, part.graph, spec.variant, forms.tensorrt_form(each, feeds))
    return held_out.check_files(draft, spec, for_cpu=False)


def _add_fallback(draft: Draft, held_out: HeldOut, spec: RunSpec, parts: list[_Part]) -> None:
    """It is made now, since a board that turns out to need it lacks the tools."""
    safe = [each.without_output_projections() for each in parts]
    names = [each.graph.onnx(spec.variant) for each in parts]
    differs = any(len(new.by_site) < len(old.by_site) for new, old in zip(safe, parts, strict=True))
    if differs and safe[0].by_site:
        check = _for_tensorrt(draft, held_out, spec, safe, [each.in_integers(draft) for each in safe])
        if check.passed:
            return
        warn(f"{names[0]} is left out, so TensorRT 11 may give no INT8 engine: {check.basis}.")
    for name in names:
        draft.remove(name)


def with_merging(integers: forms.IntegerModel, merging: Merging | None) -> forms.IntegerModel:
    """Merged tokens are averages of the ones that were calibrated on, so the same scales serve."""
    return replace(integers, smoothed=merged(integers.smoothed, merging))


def _record(
    draft: Draft,
    held_out: HeldOut,
    data: CalibrationData,
    candidate: Candidate,
    by_graph: dict[str, tuple[str, ...]],
) -> None:
    if candidate.int8_fraction < 0.5:
        warn(f"Only {candidate.int8_fraction:.0%} of the multiply-adds are INT8: it gains little or nothing.")
    if draft.manifest.tuning:
        warn(
            "With new INT8 files the bundle is no longer tuned: "
            f"predict runs FP32 unless given {opt.precision}."
        )
    draft.update(
        tuning=None,
        quantization=Quantization(
            calibration=data.source,
            calibration_sha256=data.sha256,
            calibration_pictures=len(data.calibration.paths) - data.built_in_added,
            held_out_pictures=len(data.held_out.paths),
            min_agreement=held_out.budget.min_agreement,
            int8_layers=tuple(candidate.by_site),
            float_layers=tuple(candidate.float_layers),
            int8_share=round(candidate.int8_fraction, 3),
            int8_layers_by_graph=by_graph,
            cpu_only_layers=tuple(candidate.small),
            built_in_added=data.built_in_added,
            fingerprints=data.fingerprints,
        ),
    )
    record_caveats(draft, "int8")


def upgrade_int8(draft: Draft) -> None:
    """The integers stay, so it needs no calibration images and is held to the old file's error."""
    before = draft.manifest
    assert before.quantization is not None
    for spec in specs_of(before, INT8):
        for graph in spec.graphs(before):
            forms.widen_scales(model := files.load(draft.file(graph.onnx(INT8))))
            write_model(draft, graph, INT8, model)
        names = [each.onnx(INT8) for each in spec.graphs(before)]
        with checks.open_rounding(draft, spec) as pipeline:
            drift = checks.measure_on_references(draft, pipeline)
            check = checks.check_as_made(before, pipeline, drift, names[0])
        checks.enforce(check, f"Make it anew: {draft.call_to_add('int8')}")
        draft.annotate(names, check, reference_noise=drift.relative_error)
    draft.update(quantization=before.quantization.model_copy(update={"scale_type": "fp32"}))
    warn("int8.onnx had FP16 scales, which overflow in TensorRT. It is rewritten with FP32 scales.")
