"""Comparing a runner with a reference, and refusing what fails."""

from collections.abc import Iterator
from itertools import cycle

from vitexport import progress
from vitexport.bundle.names import Precision, cpu_name, onnx_name
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check
from vitexport.errors import GateError
from vitexport.evaluate.drift import Drift
from vitexport.evaluate.gates import Budget, Verdict, judge_fp16, judge_fp32
from vitexport.runtime.cpu import CpuRunner
from vitexport.runtime.runner import Runner

PYTORCH = "PyTorch"
STORED = "PyTorch's stored logits"
FP32_FILE = "fp32.onnx"


def rounding_runner(bundle: Bundle, precision: Precision, threads: int | None = None) -> Runner:
    """A file for TensorRT on the CPU, as a GPU would round it. This needs the ONNX tooling."""
    from vitexport.precision.rounding import open_rounding_session

    name = onnx_name(precision)
    session = open_rounding_session(bundle.file(name), threads)
    return CpuRunner(bundle.manifest, precision, session, f"{name} with every FP16 tensor rounded")


def new_drift(bundle: Bundle, anchors: Floats | None = None) -> Drift:
    return Drift(anchors, embeddings=bundle.manifest.embedding_size is not None)


def measure(runner: Runner, batches: progress.Counted[Pixels], wanted: Floats, drift: Drift) -> Drift:
    for batch in progress.track(batches, f"Checking {runner.precision}"):
        drift.add(runner.run(batch), wanted[drift.samples : drift.samples + len(batch)])
    return drift


def measure_on_references(bundle: Bundle, runner: Runner) -> Drift:
    inputs, wanted = bundle.references()
    return measure(runner, list(in_batches(inputs, bundle.manifest.input.batches)), wanted, new_drift(bundle))


def in_batches(samples: Pixels, sizes: range) -> Iterator[Pixels]:
    """Of a range, both ends and a size between them are tried. The last batch may be short."""
    for size in cycle(dict.fromkeys((*sizes[:2], sizes[-1]))):
        if not len(samples):
            return
        yield samples[:size]
        samples = samples[size:]


def check_on_references(bundle: Bundle, runner: Runner) -> Check:
    drift = measure_on_references(bundle, runner)
    if runner.precision == "int8":
        name = cpu_name("int8") if runner.backend == "cpu" else onnx_name("int8")
        verdict = budget_of(bundle).judge_on_references(
            drift, bundle.manifest.files[name].reference_noise or 0.0
        )
    else:
        verdict = judge(bundle, runner.precision, drift)
    return to_check(runner, STORED, drift, verdict)


def judge(bundle: Bundle, precision: Precision, drift: Drift) -> Verdict:
    if precision == "int8":
        return budget_of(bundle).judge(drift)
    return judge_fp32(drift) if precision == "fp32" else judge_fp16(drift)


def budget_of(bundle: Bundle) -> Budget:
    assert bundle.manifest.quantization is not None
    return Budget(bundle.manifest.quantization.min_agreement, bundle.manifest.random_weights)


def to_check(
    runner: Runner, reference: str, drift: Drift, verdict: Verdict, top1: float | None = None
) -> Check:
    return Check(
        precision=runner.precision,
        backend=runner.backend,
        how=runner.how,
        reference=reference,
        samples=drift.samples,
        top1_agreement=drift.top1_agreement,
        cosine=drift.cosine,
        max_abs_error=drift.max_abs_error,
        noise=drift.noise,
        passed=verdict.passed,
        basis=verdict.basis,
        top1=top1,
    )


def enforce(check: Check, fix: str) -> Check:
    if not check.passed:
        raise GateError(
            f"{check.how}, drifts from {check.reference}: {check.basis}. Nothing was written.", fix
        )
    return check
