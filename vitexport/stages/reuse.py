"""Token reuse for each of a bundle's files: its graphs, a threshold from a search, and a gate on videos."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from vitexport.backends.choice import open_pipeline
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.reuse import MOST_FRAMES, ReuseGraphs
from vitexport.backends.runner import RunSpec
from vitexport.bundle import (
    FP32,
    INT8,
    INT8_FALLBACK,
    Bundle,
    Check,
    Draft,
    Floats,
    Graph,
    Manifest,
    Reuse,
    Variant,
)
from vitexport.data.stretches import TYPICAL_VIDEOS, Stretches, choose_stretches
from vitexport.errors import InputError, opt, warn
from vitexport.precision.session import open_rounding_session
from vitexport.stages.reuse_files import write_graphs
from vitexport.tasks import task_of
from vitexport.verify import checks
from vitexport.verify.reuse import Played, drift_between, play

Level = tuple[float, float]
LEVELS: tuple[Level, ...] = (
    (1, 2),
    (2, 2),
    (3, 2),
    (3, 1.5),
    (4, 1.5),
    (6, 1.5),
    (8, 1.25),
    (12, 1.25),
    (16, 1),
    (24, 1),
)
"""Thresholds with their margins, the safest first. Past the last, an object that anyone sees is no change."""
_NOTIONAL_PATCH = 16
"""For a model that has no patches, and only skips frames."""
_MOST_WORK = 0.95
"""With more, nearly every frame ran whole, and a pass says nothing about the threshold."""
_TRIES_BEFORE_DOUBT = 2
"""After so many failures, it is asked whether the precision alone misses the budget."""


def require_reusable(manifest: Manifest) -> None:
    if task_of(manifest).takes:
        raise InputError(
            "This model's answer depends on a point or a box, which videos alone cannot gate.",
            f"Leave out {opt.reuse}.",
        )


def add_reuse(draft: Draft, videos: Path, min_agreement: float) -> None:
    """For each file that lacks it. FP32 must hold the budget, and any other that misses it goes without."""
    manifest = draft.manifest
    sizes = {manifest.at(size).preprocessing.size: size for size in manifest.sizes}
    choices = [manifest.at(size).preprocessing for size in manifest.sizes]
    found = choose_stretches(videos, choices, MOST_FRAMES)
    for own, stretches in found.items():
        spec = RunSpec(FP32, pipeline="streaming" if manifest.streaming else "whole", size=sizes[own])
        _Gate(draft, spec, stretches, videos, min_agreement).add_to_each_file()
    if unmet := [manifest.at(size).graph.name for own, size in sizes.items() if own not in found]:
        warn(f"No video goes to the size {', '.join(unmet)}, at which every frame will run whole.")


def renew_reuse(draft: Draft) -> None:
    """For files that are new, on the videos that the bundle's reuse was made with."""
    for made in list(draft.manifest.reuse.values())[:1]:
        try:
            add_reuse(draft, Path(made.videos), made.min_agreement)
        except InputError as error:
            warn(f"The new files will run every frame whole, for want of videos. {error.cause}")


class _Gate:
    """For one input size. Every file is compared with the FP32 model on every frame."""

    def __init__(
        self, draft: Draft, exact: RunSpec, stretches: Stretches, videos: Path, budget: float
    ) -> None:
        self._draft, self._exact, self._stretches = draft, exact, stretches
        self._graph = exact.graphs(draft.manifest)[0]
        self._budget, (threshold, margin) = checks.budget(draft.manifest, budget), LEVELS[-1]
        side = min(_NOTIONAL_PATCH, *draft.manifest.at(exact.size).preprocessing.size)
        self._boldest = Reuse(
            videos=str(videos.absolute()),
            min_agreement=budget,
            patch=(side, side),
            threshold=threshold,
            margin=margin,
        )

    def add_to_each_file(self) -> None:
        for variant in map(Variant, self._draft.manifest.precisions):
            for_cpu, for_gpu = (self._graph.onnx(variant, for_cpu=each) for each in (True, False))
            # A GPU's file is slow to simulate, so it starts from what a CPU's has held, if that has.
            has_both = for_cpu != for_gpu
            if (variant == FP32 or has_both) and not self._add(variant, FP32, for_cpu=True):
                continue
            others = [
                variant,
                *[INT8_FALLBACK] * (variant == INT8 and self._draft.manifest.has(INT8_FALLBACK)),
            ]
            for each in others:
                self._add(each, variant if has_both else FP32, for_cpu=False)

    def _add(self, variant: Variant, like: Variant, *, for_cpu: bool) -> bool:
        """Whether that file has reuse. It goes no further than the CPU's file that it is `like`."""
        draft, before = self._draft, self._draft.manifest
        if (name := self._graph.onnx(variant, for_cpu=for_cpu)) in before.reuse:
            return True
        start = before.reuse.get(self._graph.onnx(like, for_cpu=True)) or self._boldest
        levels = [each for each in LEVELS if each[0] <= start.threshold and each[1] >= start.margin]
        skipping = start.model_copy(update={"patches": (), "state": (), "refusal": None})
        with self._opened(variant, for_cpu, write_graphs(draft, name, skipping)) as (pipeline, graphs):
            levels = self._search(pipeline, graphs, levels) if for_cpu else levels
            settings, check = self._hold(pipeline, graphs, levels)
            if check.passed and settings.work > _MOST_WORK and len(levels) > 1:
                settings, check = self._hold(pipeline, graphs, levels[:1])
        if variant == FP32:
            checks.enforce(check, f"Lower {opt.min_agreement}, or leave out {opt.reuse}.")
            if settings.refusal:
                warn(f"This model only skips unchanged frames, and reuses no tokens: {settings.refusal}.")
        if check.passed:
            draft.add_reuse(name, settings.model_copy(update={"check": check}))
        else:
            draft.manifest, what = before, variant.precision.upper() if for_cpu else name
            warn(f"{what} will run every frame whole. On the videos, {checks.describe_failure(check)}")
        return check.passed

    @contextmanager
    def _opened(
        self, variant: Variant, for_cpu: bool, settings: Reuse
    ) -> Iterator[tuple[Pipeline, ReuseGraphs]]:
        spec, draft = replace(self._exact, variant=variant), self._draft

        def open_runner(bundle: Bundle, graph: Graph, spec: RunSpec) -> CpuRunner:
            path = bundle.file(graph.onnx(variant, for_cpu=for_cpu))
            return CpuRunner(graph, spec, path, None if for_cpu else open_rounding_session(path))

        with ExitStack() as cleanup:
            runners = [
                cleanup.enter_context(open_runner(draft, it, spec)) for it in settings.graphs(self._graph)
            ]
            yield (
                cleanup.enter_context(open_pipeline(draft, spec, open_runner)),
                ReuseGraphs(settings, runners),
            )

    def _search(self, pipeline: Pipeline, graphs: ReuseGraphs, levels: list[Level]) -> list[Level]:
        """Those up to the last that holds on the stretches that are not held out, and at least the first."""

        def fails(level: Level) -> bool:
            return not self._judge(pipeline, graphs, level, self._searched)[1].passed

        return levels[: bisect_left(levels, True, lo=1, key=fails)]

    def _hold(self, pipeline: Pipeline, graphs: ReuseGraphs, levels: list[Level]) -> tuple[Reuse, Check]:
        """The last level that holds on the held-out stretches, or else a check that failed."""
        for tries, level in enumerate(reversed(levels), 1):
            settings, check = self._judge(pipeline, graphs, level, self._held_out)
            if check.passed:
                break
            if tries == _TRIES_BEFORE_DOUBT and pipeline.spec.variant != FP32:
                rows = play(pipeline, self._held_out.stretches).rows
                if not (whole := self._check(pipeline, "on every frame", rows, self._held_out.rows)).passed:
                    return settings, whole
        return settings, check

    @cached_property
    def _searched(self) -> Played:
        """Where a stale answer is as good as a fresh one, every level would pass."""
        with open_pipeline(self._draft, self._exact) as exact:
            played = play(exact, self._stretches.searched)
        stale = [np.broadcast_to(each[:1], each.shape) for each in played.rows]
        if self._check(exact, "on the first frame of each stretch alone", stale, played.rows).passed:
            raise InputError(
                f"The videos in {self._boldest.videos} are no evidence: the answers change so little "
                "that repeating the first of each stretch would hold the budget.",
                TYPICAL_VIDEOS,
            )
        return played

    @cached_property
    def _held_out(self) -> Played:
        with open_pipeline(self._draft, self._exact) as exact:
            return play(exact, self._stretches.held_out)

    def _judge(
        self, pipeline: Pipeline, graphs: ReuseGraphs, level: Level, wanted: Played
    ) -> tuple[Reuse, Check]:
        settings = graphs.settings.model_copy(update={"threshold": level[0], "margin": level[1]})
        played = play(pipeline, wanted.stretches, replace(graphs, settings=settings))
        check = self._check(
            pipeline, f"computing {settings} ({played.work:.0%} of all)", played.rows, wanted.rows
        )
        return settings.model_copy(update={"work": round(played.work, 4)}), check

    def _check(self, pipeline: Pipeline, manner: str, rows: list[Floats], wanted: list[Floats]) -> Check:
        drift = drift_between(self._draft, pipeline, rows, wanted)
        ran, reference = checks.RunInfo(pipeline.spec, f"{pipeline.how}, {manner}"), self._graph.onnx(FP32)
        return checks.to_check(ran, f"{reference} on every frame", drift, self._budget.judge_new(drift))
