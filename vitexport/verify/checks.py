"""Comparing a runner with a reference, and refusing what fails."""

import logging
from collections.abc import Iterator
from itertools import cycle

from vitexport import progress
from vitexport.backends.choice import open_runner
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.runner import Ran, Runner, RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check
from vitexport.errors import GateError
from vitexport.tasks import task_of
from vitexport.verify.budgets import budget_of, caveat, is_for_own_images, lossy_file, stored_reference
from vitexport.verify.drift import Drift, Worst
from vitexport.verify.gates import FP16_ERROR, Verdict, judge_fp16, judge_fp32

_log = logging.getLogger(__name__)


def rounding_runner(bundle: Bundle, spec: RunSpec) -> Runner:
    """A file for TensorRT on the CPU, as a GPU would round it. This needs the ONNX tooling."""
    from vitexport.precision.rounding import open_rounding_session

    def open_part(bundle: Bundle, part: RunSpec) -> Runner:
        path = bundle.file(part.variant.onnx)
        runner = CpuRunner(bundle.manifest, part, path, open_rounding_session(path, part.threads))
        # The two encoders are named in one phrase, which says it once.
        runner.what = path.name + " with every FP16 tensor rounded" * (part.variant.part != "spatial")
        return runner

    return open_runner(bundle, spec, open_part)


def new_drift(bundle: Bundle, anchors: Floats | None = None, views: int = 1) -> Drift:
    return Drift(task_of(bundle.manifest).agreement(anchors), views, bundle.manifest.layout)


def measure(
    runner: Runner,
    batches: progress.Counted[Pixels],
    wanted: Floats,
    drift: Drift,
    worst: Worst | None = None,
) -> Drift:
    """`worst` is told of each sample, by its place."""
    for batch in progress.track(batches, f"Checking {runner.spec.precision}"):
        first, outputs = drift.samples, runner.run(batch)
        drift.add(outputs, wanted[first : first + len(batch)])
        if worst is not None:
            for place, output in enumerate(outputs, first):
                worst.add(place, output, wanted[place])
    return drift


def measure_on_references(bundle: Bundle, runner: Runner, worst: Worst | None = None) -> Drift:
    inputs, wanted = bundle.references()
    batches = list(in_batches(inputs, bundle.manifest.input.batches))
    return measure(runner, batches, wanted, new_drift(bundle), worst)


def in_batches(samples: Pixels, sizes: range) -> Iterator[Pixels]:
    """Of a range, both ends and a size between them are tried. The last batch may be short."""
    for size in cycle(dict.fromkeys((*sizes[:2], sizes[-1]))):
        if not len(samples):
            return
        yield samples[:size]
        samples = samples[size:]


def check_on_references(bundle: Bundle, runner: Runner, worst: Worst | None = None) -> Check:
    drift = measure_on_references(bundle, runner, worst)
    if (name := lossy_file(bundle.manifest, runner.spec)) is None:
        return to_check(
            runner, stored_reference(bundle.manifest), drift, judge(bundle, runner, drift, stored=True)
        )
    return check_as_made(bundle.manifest, runner, drift, name)


def check_as_made(manifest: Manifest, runner: Runner, drift: Drift, name: str) -> Check:
    """The stored photos may be unlike the user's, so a lossy file is also held to what it gave on them."""
    verdict = budget_of(manifest, runner.spec.variant).judge_stored(
        drift,
        for_own_images=is_for_own_images(manifest, runner.spec.variant),
        made_with=manifest.files[name].reference_noise or 0.0,
        # Merging may cause less error than FP16 is allowed.
        least=FP16_ERROR if runner.spec.precision == "fp16" else 0.0,
    )
    check = to_check(runner, stored_reference(manifest), drift, verdict)
    return check.model_copy(
        update={"caveat": caveat(manifest, runner.spec.variant, name) if check.passed else None}
    )


def judge(bundle: Bundle, runner: Runner | Ran, drift: Drift, *, stored: bool = False) -> Verdict:
    budget = budget_of(bundle.manifest, runner.spec.variant)
    if lossy_file(bundle.manifest, runner.spec):
        return budget.judge(drift)
    verdict = judge_fp32(drift) if runner.spec.precision == "fp32" else judge_fp16(drift)
    return budget.judge_float(verdict, drift, stored=stored)


def to_check(
    runner: Runner | Ran, reference: str, drift: Drift, verdict: Verdict, top1: float | None = None
) -> Check:
    _log.info("%s: %s, by %s", runner.how, verdict.outcome, verdict.basis)
    return Check(
        precision=runner.spec.precision,
        backend=runner.spec.backend,
        how=runner.how,
        reference=reference,
        samples=drift.samples,
        top1_agreement=drift.top1_agreement,
        cosine=drift.cosine,
        max_abs_error=drift.max_abs_error,
        noise=drift.relative_error,
        passed=verdict.passed,
        basis=verdict.basis,
        top1=top1,
        streaming=runner.spec.variant.streaming,
        verdict=verdict.outcome,
        agreement_interval=drift.agreement_interval,
        more_images=verdict.more_images,
        form=runner.spec.variant.form,
    )


def describe_failure(check: Check) -> str:
    return f"{check.how}, drifts from {check.reference}: {check.basis}."


def enforce(check: Check, fix: str) -> Check:
    if not check.passed:
        raise GateError(f"{describe_failure(check)} Nothing was written.", fix)
    return check
