"""`vitexport.check`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from vitexport import progress
from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import Bundle, StrPath, open_bundle, reopen_bundle
from vitexport.bundle.records import Check
from vitexport.engine.manifest import built_engines
from vitexport.errors import InputError, warn
from vitexport.media.datasets import Sample, read_dataset
from vitexport.media.folders import readable
from vitexport.pipeline import spreading, verification
from vitexport.pipeline.comparing import Compared, Comparer, Setup, open_faithful
from vitexport.runtime.choice import Stage, choose, with_halves
from vitexport.runtime.cluster import Cluster

Results = Iterable[Compared | InputError]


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
    ray: str | None = None,
) -> CheckReport:
    """Measure each precision's drift from PyTorch, on the stored pictures or on a folder or list file.

    Pictures with classes also give top-1. A failed gate is reported, not raised. `ray` is the address of a
    cluster to spread the pictures over.
    """
    if ray is not None and data is None:
        raise InputError("--ray spreads your pictures over a cluster.", "Name them with --data DIR.")
    opened = open_bundle(bundle)
    samples = None if data is None else read_dataset(Path(data), opened.manifest)
    with ExitStack() as cleanup:
        cluster = None if ray is None else cleanup.enter_context(closing(Cluster(ray)))
        settled = spreading.backend_for(cluster, opened, precision, backend) if cluster else backend
        stages = with_halves(opened, choose(opened, precision, settled))
        for name in opened.manifest.files:
            if name.startswith(
                precision or ""
            ):  # Also those that do not run here: another machine needs them.
                opened.file(name)
        unchecked = built_engines(opened, precision)
        if backend == "auto" and unchecked and stages[0].backend != "tensorrt":
            warn(f"Engines not checked, since there is no GPU here: {', '.join(unchecked)}.")

        if samples is None:
            return _on_stored_pictures(opened, stages, threads)
        if cluster:
            return _on_cluster(cluster, opened, stages, samples, threads)
        comparer = Comparer(opened, stages, threads, cleanup, pytorch=True)
        return _judge(opened, comparer.setup, comparer.compare(progress.track(samples, "Checking")))


def _on_stored_pictures(bundle: Bundle, stages: list[Stage], threads: int | None) -> CheckReport:
    checks = []
    for stage in stages:
        with open_faithful(bundle, stage, threads) as runner:
            checks.append(verification.check_on_references(bundle, runner))
    manifest = bundle.manifest
    return CheckReport(
        checks[0].samples, verification.STORED, checks, manifest.random_weights, None, bool(manifest.merging)
    )


def _on_cluster(
    cluster: Cluster, bundle: Bundle, stages: list[Stage], samples: list[Sample], threads: int | None
) -> CheckReport:
    needs = spreading.needs_of(stages[0].backend, threads)
    placed = [replace(sample, path=sample.path.absolute()) for sample in samples]
    shares = spreading.shares(placed, cluster.workers(needs), lambda sample: sample.path)
    start = partial(_start_worker, bundle.path.absolute(), bundle.fingerprint(), stages, needs.cpus)
    with closing(cluster.map(start, shares, needs, "Checking")) as results:
        setup, first = next(results)
        return _judge(bundle, setup, chain(first, (each for _, share in results for each in share)))


def _start_worker(
    path: Path, fingerprint: str, stages: list[Stage], threads: int
) -> Callable[[list[Sample]], tuple[Setup, Results]]:
    # Never PyTorch, which some nodes might have and others not. The runners end with the process.
    comparer = Comparer(reopen_bundle(path, fingerprint), stages, threads, ExitStack(), pytorch=False)
    return lambda samples: (comparer.setup, list(comparer.compare(samples)))


def _judge(bundle: Bundle, setup: Setup, results: Results) -> CheckReport:
    anchors, manifest = bundle.references()[1], bundle.manifest
    drifts = [verification.new_drift(bundle, anchors) for _ in setup.stages]
    correct, reference_correct, labelled = [0] * len(drifts), 0, False
    for _, each in readable(results, _unless_unreadable):
        labelled = each.label is not None
        reference_correct += int(each.wanted.argmax() == each.label)
        for place, output in enumerate(each.outputs):
            drifts[place].add(output[None], each.wanted[None])
            correct[place] += int(output.argmax() == each.label)

    count, checks = drifts[0].samples, []
    for place, (ran, drift, right) in enumerate(zip(setup.stages, drifts, correct, strict=True)):
        top1 = right / count if labelled else None
        if stored := setup.stored.get(place):
            # Comparing it with itself could not fail.
            basis = f"{stored.basis}; only its top-1 is from your pictures" if labelled else stored.basis
            checks.append(stored.model_copy(update={"top1": top1, "basis": basis}))
        else:
            verdict = verification.judge(bundle, ran, drift)
            checks.append(verification.to_check(ran, setup.reference, drift, verdict, top1))
    reference_top1 = reference_correct / count if labelled else None
    if reference_top1 == 0 and not manifest.random_weights:
        warn("Not one picture gets its class. Are the data's classes in the order of the model's outputs?")
    return CheckReport(
        count, setup.reference, checks, manifest.random_weights, reference_top1, bool(manifest.merging)
    )


def _unless_unreadable(result: Compared | InputError) -> Compared:
    if isinstance(result, InputError):
        raise result
    return result
