"""The float model to both INT8 files, with more layers kept in float until both hold the budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from vitexport import progress
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.runner import RunSpec
from vitexport.bundle.reading import Bundle, Pixels
from vitexport.bundle.records import Check, Merging, Quantization
from vitexport.bundle.variants import Encoder, Variant
from vitexport.bundle.writing import Draft
from vitexport.data.calibration import CalibrationData
from vitexport.errors import GateError, warn
from vitexport.graph import files
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.int8.cpu_form import cpu_form
from vitexport.precision.int8.hazards import reads_attention
from vitexport.precision.int8.integer_model import IntegerModel, make_integer_model
from vitexport.precision.int8.recipe import Candidate, candidates
from vitexport.precision.int8.scales import Grid
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.int8.tensorrt_form import tensorrt_form, widen_scales
from vitexport.precision.session import open_session
from vitexport.stages.calibration import recorded_calibration
from vitexport.stages.held_out import HeldOut
from vitexport.stages.merging import merged, require_room
from vitexport.stages.precision import Conversion
from vitexport.stages.precisions.fp16 import range_images
from vitexport.stages.staging import inputs_by_part, write_model
from vitexport.verify import checks
from vitexport.verify.budgets import record_caveats

INT8 = Variant("int8")
_NARROW_ERROR, _NARROW_RATIO = 0.18, 2
"""An error on the stored photos over this, and so many times that on the user's, means narrow ranges."""


@dataclass(frozen=True)
class _Part:
    """What one ONNX file is made from."""

    graph: ir.Model
    grids: dict[str, Grid]
    inputs: list[Pixels]

    def in_integers(self, bundle: Bundle) -> IntegerModel:
        return with_merging(make_integer_model(self.graph, self.grids), bundle.manifest.merging)

    def without_output_projections(self) -> "_Part":
        sites = find_sites(self.graph)
        projections = [name for name, site in sites.items() if reads_attention(site.input)]
        floats = layer_names.named_sites(sites, projections)
        return replace(self, grids={name: grid for name, grid in self.grids.items() if name not in floats})


def add(draft: Draft, conversion: Conversion) -> None:
    data = conversion.data or recorded_calibration(draft)
    min_agreement = conversion.min_agreement or draft.manifest.default_agreement
    if data.is_built_in:
        own = "videos" if draft.manifest.preprocessing.frames else "images"
        warn(f"INT8 is calibrated on the built-in photos. Your own {own} are better: pass `calib=DIR`.")
    model = load_fp32(draft, draft.manifest.exact)
    layer_names.require_known(model, conversion.keep_float)
    held_out = conversion.held_out or HeldOut.prepare(draft, data, min_agreement)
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
        "Lower `min_agreement`, calibrate on more images like the real ones, or use FP16.",
    )


def calibrate(
    bundle: Bundle, model: ir.Model, data: CalibrationData, held_out: HeldOut, keep_float: Sequence[str] = ()
) -> tuple[CalibrationData, Iterator[Candidate]]:
    """The images that were used, and the candidates in the order in which to try them.

    Ranges from a narrow domain clip all else, which no float layer mends: the file would fail as soon as the
    light changed, and the stored photos could no longer tell a sound engine from a broken one.
    """
    found = candidates(model, data.calibration.split(), keep_float)
    if data.is_built_in:
        return data, found
    first = next(found)
    session = open_session(cpu_form(make_integer_model(model, first.grids)))
    with CpuRunner(bundle.manifest, RunSpec(INT8), Path(INT8.cpu_onnx), session) as runner:
        error = checks.measure_on_references(bundle, runner).relative_error
        if not (
            error > _NARROW_ERROR and error > _NARROW_RATIO * held_out.measure(bundle, runner).relative_error
        ):
            return data, chain([first], found)
    data = data.widened()
    return data, candidates(model, data.calibration.split(), keep_float)


def _try(
    draft: Draft, held_out: HeldOut, data: CalibrationData, model: ir.Model, candidate: Candidate
) -> Check:
    """Stage the files of both forms, and record them if all pass. `model` is the unmerged one."""
    images, by_encoder, made = range_images(draft, data), {}, []
    for variant in draft.manifest.variants("int8"):
        inputs, parts = inputs_by_part(draft, variant, images), []
        for part in variant.parts:
            graph, grids = model, candidate.grids
            if part.encoder:  # Its layers have the whole model's names and inputs, so the same grids serve.
                graph = load_fp32(draft, part)
                grids = {name: grids[name] for name in find_sites(graph) if name in grids}
                by_encoder[part.encoder] = tuple(grids)
            parts.append(_Part(graph, grids, inputs[part]))
        integers = [each.in_integers(draft) for each in parts]
        for part, each in zip(variant.parts, integers, strict=True):
            write_model(draft, part.cpu_onnx, cpu_form(each))
        if not (check := held_out.check_files(draft, variant, for_cpu=True)).passed:
            return check
        if not (check := _for_tensorrt(draft, held_out, variant, parts, integers)).passed:
            return check
        made.append((variant, parts))
        del integers
    for variant, parts in made:
        _add_fallback(draft, held_out, replace(variant, fallback=True), parts)
    _record(draft, held_out, data, candidate, by_encoder)
    return check


def _for_tensorrt(
    draft: Draft, held_out: HeldOut, variant: Variant, parts: list[_Part], integers: list[IntegerModel]
) -> Check:
    for part, source, each in zip(variant.parts, parts, integers, strict=True):
        write_model(draft, part.onnx, tensorrt_form(each, progress.track(source.inputs, "Measuring ranges")))
    return held_out.check_files(draft, variant, for_cpu=False)


def _add_fallback(draft: Draft, held_out: HeldOut, variant: Variant, parts: list[_Part]) -> None:
    """It is made now, since a board that turns out to need it lacks the tools."""
    safe = [each.without_output_projections() for each in parts]
    if any(len(new.grids) < len(old.grids) for new, old in zip(safe, parts, strict=True)) and safe[0].grids:
        check = _for_tensorrt(draft, held_out, variant, safe, [each.in_integers(draft) for each in safe])
        if check.passed:
            return
        warn(f"{variant.onnx} is left out, so TensorRT 11 may give no INT8 engine: {check.basis}.")
    for part in variant.parts:
        draft.remove(part.onnx)


def with_merging(integers: IntegerModel, merging: Merging | None) -> IntegerModel:
    """Merged tokens are averages of the ones that were calibrated on, so the same grids serve."""
    return replace(integers, smoothed=merged(integers.smoothed, merging))


def _record(
    draft: Draft,
    held_out: HeldOut,
    data: CalibrationData,
    candidate: Candidate,
    by_encoder: dict[Encoder, tuple[str, ...]],
) -> None:
    if candidate.int8_fraction < 0.5:
        warn(f"Only {candidate.int8_fraction:.0%} of the multiply-adds are INT8: it gains little or nothing.")
    if draft.manifest.tuning:
        warn("With new INT8 files the bundle is no longer tuned: predict runs FP32 unless given `precision`.")
    draft.update(
        tuning=None,
        quantization=Quantization(
            calibration=data.source,
            calibration_sha256=data.sha256,
            calibration_pictures=len(data.calibration.paths) - data.built_in_added,
            held_out_pictures=len(data.held_out.paths),
            min_agreement=held_out.budget.min_agreement,
            int8_layers=tuple(candidate.grids),
            float_layers=tuple(candidate.float_layers),
            int8_share=round(candidate.int8_fraction, 3),
            int8_layers_by_half=by_encoder,
            scale_type="fp32",
            built_in_added=data.built_in_added,
            fingerprints=data.fingerprints,
        ),
    )
    record_caveats(draft, "int8")


def upgrade_int8(draft: Draft) -> None:
    """The integers stay, so it needs no calibration images and is held to the old file's error."""
    before = draft.manifest
    assert before.quantization is not None
    for variant in before.variants("int8"):
        for part in variant.parts:
            widen_scales(model := files.load(draft.file(part.onnx)))
            write_model(draft, part.onnx, model)
        with checks.rounding_runner(draft, RunSpec(variant)) as runner:
            drift = checks.measure_on_references(draft, runner)
            check = checks.check_as_made(before, runner, drift, variant.onnx)
        checks.enforce(check, f"Make it anew: {draft.call_to_add('int8')}")
        draft.annotate(variant.onnx, check, reference_noise=drift.relative_error)
    draft.update(quantization=before.quantization.model_copy(update={"scale_type": "fp32"}))
    warn("int8.onnx had FP16 scales, which overflow in TensorRT. It is rewritten with FP32 scales.")
