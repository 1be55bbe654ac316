"""Each stage's verdict: on the stored pictures, on the user's, or on those spread over a cluster."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from vitexport import progress
from vitexport.bundle.reading import Bundle, reopen_bundle
from vitexport.bundle.records import Check
from vitexport.errors import InputError, warn
from vitexport.evaluate.worst import Worst
from vitexport.media.datasets import Sample
from vitexport.media.folders import readable
from vitexport.pipeline import spreading, verification
from vitexport.pipeline.comparing import Compared, Comparer, Setup, open_faithful
from vitexport.runtime.choice import Stage
from vitexport.runtime.cluster import Cluster

Results = Iterable[Compared | InputError]


@dataclass(frozen=True)
class Verdicts:
    samples: int
    reference: str
    checks: list[Check]
    worst: list[Worst]
    """For each stage."""
    reference_top1: float | None = None


def on_stored_pictures(bundle: Bundle, stages: list[Stage], threads: int | None) -> Verdicts:
    checks, worst = [], [Worst() for _ in stages]
    for stage, found in zip(stages, worst, strict=True):
        with open_faithful(bundle, stage, threads) as runner:
            checks.append(verification.check_on_references(bundle, runner, found))
    return Verdicts(checks[0].samples, verification.STORED, checks, worst)


def on_pictures(bundle: Bundle, stages: list[Stage], samples: list[Sample], threads: int | None) -> Verdicts:
    with ExitStack() as cleanup:
        comparer = Comparer(bundle, stages, threads, cleanup, pytorch=True)
        return _judge(bundle, comparer.setup, comparer.compare(progress.track(samples, "Checking")))


def on_cluster(
    cluster: Cluster, bundle: Bundle, stages: list[Stage], samples: list[Sample], threads: int | None
) -> Verdicts:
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


def _judge(bundle: Bundle, setup: Setup, results: Results) -> Verdicts:
    anchors, manifest = bundle.references()[1], bundle.manifest
    drifts = [verification.new_drift(bundle, anchors) for _ in setup.stages]
    worst = [Worst() for _ in drifts]
    correct, reference_correct, labelled = [0] * len(drifts), 0, False
    for _, each in readable(results, _unless_unreadable):
        labelled = each.sample.label is not None
        reference_correct += int(each.wanted.argmax() == each.sample.label)
        for place, output in enumerate(each.outputs):
            drifts[place].add(output[None], each.wanted[None])
            worst[place].add(each.sample.path, output, each.wanted)
            correct[place] += int(output.argmax() == each.sample.label)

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
    return Verdicts(count, setup.reference, checks, worst, reference_top1)


def _unless_unreadable(result: Compared | InputError) -> Compared:
    if isinstance(result, InputError):
        raise result
    return result
