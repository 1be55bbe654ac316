"""`vitexport.check`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import Bundle, Pixels, StrPath, open_bundle
from vitexport.bundle.records import Check, Manifest
from vitexport.engine.manifest import built_engines
from vitexport.errors import warn
from vitexport.media.datasets import Sample, read_dataset
from vitexport.media.folders import readable
from vitexport.media.samples import read_sample
from vitexport.pipeline import tooling, verification
from vitexport.pipeline.reference import open_reference
from vitexport.runtime.choice import Stage, choose, open_runner, with_halves
from vitexport.runtime.runner import Runner


@dataclass(frozen=True)
class CheckReport:
    samples: int
    reference: str
    stages: list[Check]
    random_weights: bool
    reference_top1: float | None = None
    merges_tokens: bool = False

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
    """Measure each precision's drift from PyTorch, on the stored pictures or on a folder or list file.

    Pictures with classes also give top-1. A failed gate is reported, not raised.
    """
    opened = open_bundle(bundle)
    stages = with_halves(opened, choose(opened, precision, backend))
    samples = None if data is None else read_dataset(Path(data), opened.manifest)
    for name in opened.manifest.files:
        if name.startswith(precision or ""):  # Also those that do not run here: another machine needs them.
            opened.file(name)
    unchecked = built_engines(opened, precision)
    if backend == "auto" and unchecked and stages[0].backend != "tensorrt":
        warn(f"Engines not checked, since there is no GPU here: {', '.join(unchecked)}.")
    if samples is not None:
        return _check_on_pictures(opened, stages, samples, threads)

    checks = []
    for stage in stages:
        with _open_faithful(opened, stage, threads) as runner:
            checks.append(verification.check_on_references(opened, runner))
    return CheckReport(
        checks[0].samples,
        verification.STORED,
        checks,
        opened.manifest.random_weights,
        None,
        bool(opened.manifest.merging),
    )


def _open_faithful(bundle: Bundle, stage: Stage, threads: int | None) -> Runner:
    precision, backend, streams = stage
    if (precision, backend) == ("fp16", "cpu"):
        if tooling.has_onnx_tooling():
            return verification.rounding_runner(bundle, precision, threads, streams=streams)
        warn("Without the [export] extra the CPU widens fp16.onnx to FP32, so its rounding is not checked.")
    return open_runner(bundle, precision, backend, threads, streams=streams)


def _check_on_pictures(
    bundle: Bundle, stages: list[Stage], samples: list[Sample], threads: int | None
) -> CheckReport:
    with ExitStack() as cleanup:
        runners = [cleanup.enter_context(_open_faithful(bundle, stage, threads)) for stage in stages]
        reference = open_reference(bundle, runners, cleanup, threads)
        anchors = bundle.references()[1]
        drifts = [verification.new_drift(bundle, anchors) for _ in runners]
        correct, reference_correct = [0] * len(runners), 0
        for batch, labels in _batches(samples, bundle.manifest):
            wanted = reference.run(batch)
            reference_correct += int((wanted.argmax(axis=1) == labels).sum())
            for index, runner in enumerate(runners):
                outputs = wanted if runner is reference.runner else runner.run(batch)
                drifts[index].add(outputs, wanted)
                correct[index] += int((outputs.argmax(axis=1) == labels).sum())

        count, labelled = drifts[0].samples, samples[0].label is not None
        checks = []
        for runner, drift, right in zip(runners, drifts, correct, strict=True):
            top1 = right / count if labelled else None
            if runner is reference.runner:
                # Comparing it with itself could not fail.
                stored = reference.on_stored_pictures
                basis = f"{stored.basis}; only its top-1 is from your pictures" if labelled else stored.basis
                checks.append(stored.model_copy(update={"top1": top1, "basis": basis}))
            else:
                verdict = verification.judge(bundle, runner, drift)
                checks.append(verification.to_check(runner, reference.name, drift, verdict, top1))
    reference_top1 = reference_correct / count if labelled else None
    if reference_top1 == 0 and not bundle.manifest.random_weights:
        warn("Not one picture gets its class. Are the data's classes in the order of the model's outputs?")
    return CheckReport(
        count,
        reference.name,
        checks,
        bundle.manifest.random_weights,
        reference_top1,
        bool(bundle.manifest.merging),
    )


def _batches(samples: list[Sample], manifest: Manifest) -> Iterator[tuple[Pixels, list[int | None]]]:
    """With their labels. Of a video, the middle clip is taken."""
    read = readable(
        progress.track(samples, "Checking"), lambda each: read_sample(each.path, manifest.preprocessing)
    )
    while group := list(islice(read, manifest.input.batches[-1])):
        yield np.stack([pixels for _, pixels in group]), [sample.label for sample, _ in group]
