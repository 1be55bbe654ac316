"""Comparing a pipeline with a reference, by the budget of its files, and refusing what fails."""

import logging
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

from vitexport import progress
from vitexport.backends.choice import open_pipeline
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.pipeline import Batch, Pipeline
from vitexport.backends.runner import Runner, RunSpec
from vitexport.bundle import FP32, Bundle, Check, Draft, Floats, Graph, Manifest, Merging, Pixels, Variant
from vitexport.errors import GateError, call, warn
from vitexport.names import BUILT_IN, Precision
from vitexport.tasks import task_of
from vitexport.tasks.rows import joined
from vitexport.verify.drift import Drift, Worst
from vitexport.verify.gates import FLOOR_ERROR, FP16_ERROR, Budget, Verdict, judge_fp16, judge_fp32

_log = logging.getLogger(__name__)


class RunInfo(NamedTuple):
    """All that a verdict needs to know of a pipeline, which may be on another machine."""

    spec: RunSpec
    how: str


def open_rounding(bundle: Bundle, spec: RunSpec) -> Pipeline:
    """The files for TensorRT on the CPU, as a GPU would round them. This needs the ONNX tooling."""
    from vitexport.precision.session import open_rounding_session

    def open_runner(bundle: Bundle, graph: Graph, spec: RunSpec) -> Runner:
        path = bundle.file(graph.onnx(spec.variant))
        runner = CpuRunner(graph, spec, path, open_rounding_session(path, spec.threads))
        runner.note = " with every FP16 tensor rounded"
        return runner

    return open_pipeline(bundle, spec, open_runner)


def rows(pipeline: Pipeline, batch: Batch) -> Floats:
    return joined(pipeline.probe(batch).values())


def new_drift(manifest: Manifest, anchors: Floats | None = None, views: int = 1) -> Drift:
    task = task_of(manifest)
    return Drift(task.agreement(anchors), views, task.flat)


def measure(
    pipeline: Pipeline,
    batches: progress.Counted[Pixels],
    wanted: Floats,
    drift: Drift,
    worst: Worst | None = None,
) -> Drift:
    """`worst` is told of each sample, by its place."""
    for batch in progress.track(batches, f"Checking {pipeline.spec.precision}"):
        first, outputs = drift.samples, rows(pipeline, batch)
        drift.add(outputs, wanted[first : first + len(batch)])
        if worst is not None:
            for place, output in enumerate(outputs, first):
                worst.add(place, output, wanted[place])
    return drift


def measure_on_references(bundle: Bundle, pipeline: Pipeline, worst: Worst | None = None) -> Drift:
    inputs, wanted = bundle.references(pipeline.spec.size)
    batches = list(in_batches(inputs, bundle.manifest.input.batches))
    return measure(pipeline, batches, wanted, new_drift(pipeline.manifest), worst)


def in_batches(samples: Pixels, sizes: range) -> Iterator[Pixels]:
    """Of a range, both ends and a size between them are tried. The last batch may be short."""
    for size in cycle(dict.fromkeys((*sizes[:2], sizes[-1]))):
        if not len(samples):
            return
        yield samples[:size]
        samples = samples[size:]


def check_on_references(bundle: Bundle, pipeline: Pipeline, worst: Worst | None = None) -> Check:
    drift = measure_on_references(bundle, pipeline, worst)
    if (name := lossy_file(bundle.manifest, pipeline.spec)) is None:
        verdict = judge(bundle, pipeline, drift, stored=True)
        return to_check(pipeline, stored_reference(bundle.manifest), drift, verdict)
    return check_as_made(bundle.manifest, pipeline, drift, name)


def check_as_made(manifest: Manifest, pipeline: Pipeline, drift: Drift, name: str) -> Check:
    """The built-in photos may be unlike the user's, so a lossy file is also held to what it gave on them."""
    verdict = budget_of(manifest, pipeline.spec.variant).judge_stored(
        drift,
        for_own_images=is_for_own_images(manifest, pipeline.spec.variant),
        made_with=manifest.files[name].reference_noise or 0.0,
        # Merging may cause less error than FP16 is allowed.
        least=FP16_ERROR if pipeline.spec.precision == "fp16" else 0.0,
    )
    check = to_check(pipeline, stored_reference(manifest), drift, verdict)
    narrow = caveat(manifest, pipeline.spec.variant, name) if check.passed else None
    return check.model_copy(update={"caveat": narrow})


def judge(bundle: Bundle, pipeline: Pipeline | RunInfo, drift: Drift, *, stored: bool = False) -> Verdict:
    budget = budget_of(bundle.manifest, pipeline.spec.variant)
    if lossy_file(bundle.manifest, pipeline.spec):
        return budget.judge(drift)
    verdict = judge_fp32(drift) if pipeline.spec.precision == "fp32" else judge_fp16(drift)
    return budget.judge_float(verdict, drift, stored=stored)


def to_check(
    pipeline: Pipeline | RunInfo, reference: str, drift: Drift, verdict: Verdict, top1: float | None = None
) -> Check:
    _log.info("%s: %s, by %s", pipeline.how, verdict.outcome, verdict.basis)
    return Check(
        precision=pipeline.spec.precision,
        backend=pipeline.spec.backend,
        how=pipeline.how,
        reference=reference,
        samples=drift.samples,
        top1_agreement=drift.top1_agreement,
        cosine=drift.cosine,
        max_abs_error=drift.max_abs_error,
        noise=drift.relative_error,
        passed=verdict.passed,
        basis=verdict.basis,
        top1=top1,
        streaming=pipeline.spec.streaming,
        verdict=verdict.outcome,
        agreement_interval=drift.agreement_interval,
        more_images=verdict.more_images,
        form=pipeline.spec.variant.form,
        size=pipeline.spec.size,
    )


def describe_failure(check: Check) -> str:
    return f"{check.how}, drifts from {check.reference}: {check.basis}."


def enforce(check: Check, fix: str) -> Check:
    if not check.passed:
        raise GateError(f"{describe_failure(check)} Nothing was written.", fix)
    return check


def stored_reference(manifest: Manifest) -> str:
    return f"{manifest.original}'s stored {'outputs' if manifest.outputs else 'logits'}"


def budget(manifest: Manifest, min_agreement: float, merging: Merging | None = None) -> Budget:
    is_smoothed = bool(merging and merging.schedule) and task_of(manifest).has_smoothed_disagreement
    return Budget(min_agreement, manifest.random_weights or bool(manifest.untrained), is_smoothed)


def budget_of(manifest: Manifest, variant: Variant) -> Budget:
    """Plain FP32 and FP16 have none of their own, and take INT8's."""
    merging = manifest.merging_of(variant)
    made = manifest.calibration_of(variant) or merging or manifest.pruning_of(variant)
    own = made.min_agreement if made else variant.form and manifest.candidate_agreement
    return budget(manifest, own or manifest.default_agreement, merging)


def lossy_file(manifest: Manifest, spec: RunSpec) -> str | None:
    """The file that had to hold a budget for this to run, if one did."""
    if spec.variant.is_quantized:
        return spec.onnx(spec.graphs(manifest)[0])
    does_less = manifest.merging_of(spec.variant) or manifest.pruning_of(spec.variant)
    return manifest.at(spec.size).graph.onnx(FP32) if does_less else None


def is_for_own_images(manifest: Manifest, variant: Variant) -> bool:
    """Whether it was made and judged with the user's images, as `tune`'s candidates always are."""
    if made := manifest.calibration_of(variant):
        return made.calibration != BUILT_IN
    merging = manifest.files[manifest.graph.onnx(FP32)].check
    return bool(variant.form) or (merging is not None and merging.reference != stored_reference(manifest))


def caveat(manifest: Manifest, variant: Variant, name: str | None) -> str | None:
    """For a lossy file whose calibration images were too narrow for it to hold on others."""
    if name is None or not is_for_own_images(manifest, variant):
        return None
    error, made = manifest.files[name].reference_noise or 0.0, manifest.quantization
    if error > FLOOR_ERROR and variant.name == "int8" and made and not made.fingerprints:
        return (  # An earlier release did not judge the images.
            f"INT8 is very far from PyTorch on the built-in photos (relative error {error:.2f}). "
            "At best it holds only for images like those that it was calibrated on: "
            f"make it again with {call('quantize', 'BUNDLE', calib='DIR')}."
        )
    if error > budget_of(manifest, variant).far:
        reason = f"on the built-in photos it is far from PyTorch (relative error {error:.2f})"
    elif variant.name == "int8" and made and made.built_in_added:
        reason = (
            "with those alone it was far from PyTorch on the built-in photos, "
            f"so {made.built_in_added} of these were added"
        )
    else:
        return None
    less = "Pruning" if manifest.pruning else "Token merging"
    what = variant.precision.upper() if variant.is_quantized else less
    return f"{what} holds only for images like yours, which it was made with: {reason}."


def record_caveats(draft: Draft, precision: Precision) -> None:
    """In the checks of that precision's lossy files. The last is also given as a warning."""
    last = None
    for name, file in draft.manifest.files.items():
        check = file.check if file.reference_noise is not None else None
        if check and check.precision == precision and (found := caveat(draft.manifest, check.variant, name)):
            draft.annotate([name], check.model_copy(update={"caveat": found}), file.reference_noise)
            last = found
    if last:
        warn(last)
