"""Each stage's verdict: on the stored images, on the user's, or on those distributed over a cluster."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.backends.choice import NotRun, open_each
from vitexport.backends.runner import RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import Outcome
from vitexport.bundle.reading import Bundle, Floats, reopen_bundle
from vitexport.bundle.records import Check
from vitexport.data.datasets import Sample
from vitexport.data.folders import readable
from vitexport.errors import InputError, warn
from vitexport.predict.cluster import Cluster, Needs, shards
from vitexport.tasks import task_of
from vitexport.tasks.agreement import Scorer
from vitexport.tasks.prediction import Prediction
from vitexport.verify import budgets, checks
from vitexport.verify.changes import Changes
from vitexport.verify.comparing import Compared, Comparer, Setup, open_faithful
from vitexport.verify.drift import Worst
from vitexport.verify.evidence import Evidence, LeftOut

Results = Iterable[Compared | InputError]


@dataclass(frozen=True)
class Verdicts:
    samples: int
    reference: str
    checks: list[Check]
    worst: list[Worst]
    """For each stage."""
    not_run: list[NotRun]
    reference_top1: float | None = None
    left_out: LeftOut | None = None
    reference_metrics: dict[str, float] | None = None

    @property
    def outcome(self) -> Outcome:
        """The worst of the stages'. One that could not run is inconclusive."""
        return worst_of(
            [*(check.verdict for check in self.checks), "inconclusive" if self.not_run else "pass"]
        )


def worst_of(outcomes: list[Outcome | None]) -> Outcome:
    return "fail" if "fail" in outcomes else "inconclusive" if "inconclusive" in outcomes else "pass"


def on_stored_images(bundle: Bundle, specs: list[RunSpec]) -> Verdicts:
    found, worst, not_run = [], list[Worst](), list[NotRun]()
    for runner in open_each(bundle, specs, not_run, open_faithful):
        with runner:
            worst.append(Worst(bundle.manifest.layout))
            found.append(checks.check_on_references(bundle, runner, worst[-1]))
    return Verdicts(found[0].samples, budgets.stored_reference(bundle.manifest), found, worst, not_run)


def on_images(bundle: Bundle, specs: list[RunSpec], samples: list[Sample]) -> Verdicts:
    with ExitStack() as cleanup:
        comparer = Comparer(bundle, specs, cleanup, pytorch=True)
        return _judge(bundle, comparer.setup, comparer.compare(progress.track(samples, "Checking")))


def on_cluster(cluster: Cluster, bundle: Bundle, specs: list[RunSpec], samples: list[Sample]) -> Verdicts:
    needs = Needs.of(specs[0])
    specs = [replace(each, threads=needs.cpus) for each in specs]
    placed = [replace(sample, path=sample.path.absolute()) for sample in samples]
    groups = shards(placed, cluster.workers(needs), lambda sample: sample.path)
    start = partial(_start_worker, bundle.path.absolute(), bundle.fingerprint(), specs)
    with closing(cluster.map(start, groups, needs, "Checking")) as results:
        setup, first = next(results)
        return _judge(bundle, setup, chain(first, (each for _, shard in results for each in shard)))


def _start_worker(
    path: Path, fingerprint: str, specs: list[RunSpec]
) -> Callable[[list[Sample]], tuple[Setup, Results]]:
    # Never PyTorch, which some nodes might have and others not. The runners end with the process.
    comparer = Comparer(reopen_bundle(path, fingerprint), specs, ExitStack(), pytorch=False)
    return lambda samples: (comparer.setup, list(comparer.compare(samples)))


class _Accuracy:
    """One model's metrics on labelled images."""

    def __init__(self, manifest: Manifest) -> None:
        self._task = task_of(manifest).for_scoring()
        self._scorer: Scorer | None = None

    def add(self, compared: Compared, output: Floats) -> None:
        if compared.truth is not None and (scorer := self._scorer or self._task.scorer()):
            scorer.add(self._task.decode(output, Prediction(None, [], size=compared.size), 1), compared.truth)
            self._scorer = scorer

    def metrics(self) -> dict[str, float] | None:
        return self._scorer.metrics() or None if self._scorer else None


class _Tally:
    """One stage's figures on some of the images."""

    def __init__(self, bundle: Bundle, anchors: Floats) -> None:
        self.drift, self.worst = checks.new_drift(bundle, anchors), Worst(bundle.manifest.layout)
        self.independent = checks.new_drift(bundle, anchors)
        self.changes = Changes(bundle.manifest) if task_of(bundle.manifest).ranks_classes else None
        self.accuracy = _Accuracy(bundle.manifest)

    def add(self, compared: Compared, got: Floats, *, is_similar: bool) -> None:
        sample, wanted = compared.sample, compared.wanted
        self.accuracy.add(compared, got)
        self.drift.add(got[None], wanted[None])
        if not is_similar:
            self.independent.add(got[None], wanted[None])
        self.worst.add(sample.path, got, wanted)
        if self.changes:
            self.changes.add(sample.path, sample.label, got, wanted)

    def top1(self) -> tuple[float | None, float | None]:
        return self.changes.top1() if self.changes else (None, None)


def _judge(bundle: Bundle, setup: Setup, results: Results) -> Verdicts:
    anchors, manifest = bundle.references()[1], bundle.manifest
    evidence = Evidence(manifest, has_int8=any(ran.spec.precision == "int8" for ran in setup.stages))
    others, calibration = ([_Tally(bundle, anchors) for _ in setup.stages] for _ in range(2))
    reference = _Accuracy(manifest), _Accuracy(manifest)
    for _, each in readable(results, evidence.unless_unreadable):
        # A NaN is a failure wherever it is met.
        kind = evidence.sort(each.sample, each.fingerprint) if np.isfinite(each.outputs).all() else "new"
        if kind != "duplicate":
            for tally, output in zip(
                calibration if kind == "calibration" else others, each.outputs, strict=True
            ):
                tally.add(each, output, is_similar=kind == "similar")
            reference[kind == "calibration"].add(each, each.wanted)
    has_others = bool(others[0].drift.samples)
    counted = others if has_others else calibration
    evidence.note(has_others)

    found = [
        _check(bundle, setup, place, tally, has_others=has_others) for place, tally in enumerate(counted)
    ]
    reference_top1 = counted[0].top1()[1]
    if reference_top1 == 0 and not manifest.random_weights:
        warn("Not one image gets its class. Are the data's classes in the order of the model's outputs?")
    worst = [tally.worst for tally in counted]
    count, metrics = counted[0].drift.samples, reference[not has_others].metrics()
    return Verdicts(
        count, setup.reference, found, worst, setup.not_run, reference_top1, evidence.left_out, metrics
    )


def _check(bundle: Bundle, setup: Setup, place: int, tally: _Tally, *, has_others: bool) -> Check:
    ran, top1, metrics = setup.stages[place], tally.top1()[0], tally.accuracy.metrics()
    if stored := setup.stored.get(place):
        # Comparing it with itself could not fail.
        basis = stored.basis if top1 is None else f"{stored.basis}; only its top-1 is from your images"
        basis += "; only its metrics are from your images" * bool(metrics)
        return stored.model_copy(update={"top1": top1, "metrics": metrics, "basis": basis})
    new = tally.independent
    tally.drift.rest_on(new.samples, new.top1_agreement if new.samples else 1.0)
    verdict = checks.judge(bundle, ran, tally.drift)
    if ran.spec.precision == "int8" and not has_others:
        verdict = budgets.budget_of(bundle.manifest, ran.spec.variant).as_calibrated_on(verdict)
    caveat = budgets.caveat(bundle.manifest, ran.spec.variant, budgets.lossy_file(bundle.manifest, ran.spec))
    check = checks.to_check(ran, setup.reference, tally.drift, verdict, top1)
    check = check.model_copy(update={"caveat": caveat, "metrics": metrics})
    return tally.changes.added_to(check) if tally.changes else check
