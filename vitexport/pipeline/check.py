"""`vitexport.check`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from vitexport import progress
from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import Bundle, Floats, StrPath, open_bundle
from vitexport.bundle.records import Check
from vitexport.engine.manifest import built_engines
from vitexport.errors import GateError, InputError, warn
from vitexport.evaluate.drift import Drift
from vitexport.media.folders import Sample, read_dataset, warn_unreadable
from vitexport.media.images import read_image
from vitexport.media.preprocess import preprocess
from vitexport.pipeline import tooling, verification
from vitexport.runtime.choice import choose, open_runner
from vitexport.runtime.runner import Backend, Runner


@dataclass(frozen=True)
class CheckReport:
    samples: int
    reference: str
    stages: list[Check]
    random_weights: bool
    reference_top1: float | None = None

    @property
    def passed(self) -> bool:
        return all(stage.passed for stage in self.stages)


def check(
    bundle: StrPath,
    *,
    data: StrPath | None = None,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
) -> CheckReport:
    """Measure each precision's drift from PyTorch, on the stored pictures or on a folder.

    A folder with a sub-folder per class also gives top-1. A failed gate is reported, not raised.
    """
    opened = open_bundle(bundle)
    stages = choose(opened, precision, backend)
    samples = None if data is None else read_dataset(Path(data), opened.manifest)
    for name in opened.manifest.files:
        if name.startswith(precision or ""):  # Also those that do not run here: another machine needs them.
            opened.file(name)
    unchecked = built_engines(opened, precision)
    if backend == "auto" and unchecked and stages[0][1] != "tensorrt":
        warn(f"Engines not checked, since there is no GPU here: {', '.join(unchecked)}.")
    if samples is not None:
        return _check_on_pictures(opened, stages, samples, threads)

    checks = []
    for stage in stages:
        with _open_faithful(opened, *stage, threads) as runner:
            checks.append(verification.check_on_references(opened, runner))
    return CheckReport(checks[0].samples, verification.STORED, checks, opened.manifest.random_weights)


def _open_faithful(bundle: Bundle, precision: Precision, backend: Backend, threads: int | None) -> Runner:
    if (precision, backend) == ("fp16", "cpu"):
        if tooling.has_onnx_tooling():
            return verification.rounding_runner(bundle, precision, threads)
        warn("Without the [export] extra the CPU widens fp16.onnx to FP32, so its rounding is not checked.")
    return open_runner(bundle, precision, backend, threads)


def _check_on_pictures(
    bundle: Bundle, stages: list[tuple[Precision, Backend]], samples: list[Sample], threads: int | None
) -> CheckReport:
    with ExitStack() as cleanup:
        runners = [cleanup.enter_context(_open_faithful(bundle, *stage, threads)) for stage in stages]
        reference_name, reference = _reference(bundle, cleanup, threads)
        anchors = bundle.references()[1]
        drifts = [Drift(anchors) for _ in runners]
        correct, reference_correct, unreadable = [0] * len(runners), 0, []
        for sample in progress.track(samples, "Checking"):
            try:
                batch = preprocess(read_image(sample.path), bundle.manifest.preprocessing)[None]
            except InputError as error:
                unreadable.append(error.cause)
                continue
            wanted = reference(batch)
            reference_correct += int(wanted.argmax() == sample.label)
            for index, runner in enumerate(runners):
                logits = runner.run(batch)
                drifts[index].add(logits, wanted)
                correct[index] += int(logits.argmax() == sample.label)

        count = len(samples) - len(unreadable)
        if count == 0:
            raise InputError(
                f"None of the pictures can be read. {unreadable[0]}", "Name a folder of JPEG or PNG files."
            )
        warn_unreadable(unreadable)
        labelled = samples[0].label is not None
        checks = []
        for runner, drift, right in zip(runners, drifts, correct, strict=True):
            top1 = right / count if labelled else None
            if (runner.precision, runner.backend, reference_name) == ("fp32", "cpu", verification.FP32_FILE):
                # Comparing it with itself could not fail.
                stored = verification.check_on_references(bundle, runner)
                basis = f"{stored.basis}; only its top-1 is from your pictures" if labelled else stored.basis
                checks.append(stored.model_copy(update={"top1": top1, "basis": basis}))
            else:
                verdict = verification.judge(bundle, runner.precision, drift)
                checks.append(verification.to_check(runner, reference_name, drift, verdict, top1))
    reference_top1 = reference_correct / count if labelled else None
    return CheckReport(count, reference_name, checks, bundle.manifest.random_weights, reference_top1)


def _reference(
    bundle: Bundle, cleanup: ExitStack, threads: int | None
) -> tuple[str, Callable[[Floats], Floats]]:
    """PyTorch, if it and the weights are at hand. Otherwise fp32.onnx, if it passes on stored pictures."""
    if bundle.manifest.weights.source and tooling.has_exporter():
        from vitexport.models.loading import reload

        if model := reload(bundle.manifest):
            return verification.PYTORCH, model.run
    warn("The PyTorch model cannot be loaded here, so the pictures are compared with fp32.onnx.")
    runner = cleanup.enter_context(open_runner(bundle, "fp32", "cpu", threads))
    if not (stored := verification.check_on_references(bundle, runner)).passed:
        raise GateError(
            f"fp32.onnx drifts from {stored.reference} here: {stored.basis}.", "Upgrade ONNX Runtime."
        )
    return verification.FP32_FILE, runner.run
