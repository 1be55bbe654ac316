"""The search behind `tune`: each configuration is built, judged on the held-out images, and timed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.backends.openvino import OpenVinoRunner, has_bfloat16
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import Closable, RunSpec
from vitexport.bundle import Bundle, Floats, Merging, Pruning, Variant
from vitexport.data.calibration import CalibrationData
from vitexport.errors import InputError, MachineError, warn
from vitexport.graph import files
from vitexport.graph.token_merging.analysis import find_readout, require_blocks
from vitexport.names import Backend, Precision
from vitexport.precision.int8.forms import IntegerModel, cpu_form, make_integer_model
from vitexport.precision.int8.search import Candidate
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.session import open_session
from vitexport.stages.conversion import HeldOut
from vitexport.stages.frontier import WORTHWHILE, Point, is_worth_its_error, largest_passing, ranked
from vitexport.stages.merging import merged, require_mergeable
from vitexport.stages.precisions.int8 import calibrate, with_merging
from vitexport.stages.schedules import SHAPES
from vitexport.verify.checks import check_on_references
from vitexport.verify.timing import one_run, rounds_within, time_interleaved

if TYPE_CHECKING:
    from vitexport.stages.pruning import Pruner

_SECONDS_OF_TIMING = 1.5
_FAST_INT8 = 1.3
"""Float has the whole budget to spend on merging, but that makes up only for an INT8 slower than this."""
_MUCH_OF_THE_BUDGET = 0.5
"""INT8 whose error is over this fraction of the limit leaves little for merging or FP16 rounding."""
_LESS_ERROR = 0.8
"""Merging is searched again once float layers have brought the error down to this fraction."""
_SAVING_TO_COMPARE, _MOST_PERCENT_SAVED = 0.35, 64
_IMAGES_TO_COMPARE, _CLIPS_TO_COMPARE = 32, 4
_HARSHEST = 16
"""At least one token in so many is kept."""

Scaled = Callable[[float], dict[int, int]]
"""From the fraction of the work to save, to a schedule."""
Ladder = Sequence[Merging] | Sequence[Pruning]
"""Ways to do less work, from the mildest."""


@dataclass(frozen=True)
class Configuration:
    int8: Candidate | None
    merging: Merging | None = None
    pruning: Pruning | None = None

    @property
    def precision(self) -> Precision:
        return "int8" if self.int8 else "fp32"

    @property
    def float_layers(self) -> list[str]:
        return self.int8.float_layers if self.int8 else []

    def __str__(self) -> str:
        kept = f", {len(self.float_layers)} in float" * bool(self.float_layers)
        small = f" with {len(self.int8.small)} small layers" if self.int8 and self.int8.small else ""
        less = (
            f", merging {self.merging}"
            if self.merging
            else f", pruned to {self.pruning}" * bool(self.pruning)
        )
        return self.precision + small + kept + less


class _Runtime(NamedTuple):
    backend: Backend
    bfloat16: bool = False

    @classmethod
    def of(cls, point: Point) -> "_Runtime":
        return cls(point.backend, point.bfloat16)


class Tuner(Closable):
    def __init__(
        self,
        bundle: Bundle,
        data: CalibrationData,
        held_out: HeldOut,
        baseline: Pipeline,
        scratch: Path,
        threads: int | None,
        pruner: "Pruner | None" = None,
    ) -> None:
        """`bundle` holds the unmerged FP32 model, and `baseline` runs it in ONNX Runtime."""
        self._bundle, self._held_out, self._baseline = bundle, held_out, baseline
        self._scratch, self._threads, self._pruner = scratch, threads, pruner
        self.model = files.load_fp32(bundle, None, bundle.manifest.exact)
        self.data = data
        self.configurations: dict[Point, Configuration] = {}
        self._int8: Iterator[tuple[Point, IntegerModel]] = iter(())
        self._has_rejected = False
        self._pace, self._pace_speedup, self._open = baseline, 1.0, ExitStack()
        """What each is timed in turn with. The first INT8 takes over, since more rounds then fit."""

    def close(self) -> None:
        self._open.close()

    def search(self, backends: Sequence[Backend], merge: bool) -> None:
        fp32 = _fastest(self._try(Configuration(None), None, list(map(_Runtime, backends))))
        ladder: Ladder | None = None
        searched: Point | None = None
        self._int8 = self._int8_points(backends)
        for point, integers in self._int8:
            if point.speedup < WORTHWHILE * fp32.speedup:
                break  # Each further one has more layers in float.
            if point.passed and (searched is None or point.noise <= _LESS_ERROR * searched.noise):
                searched, ladder = point, self._ladder(merge, integers) if ladder is None else ladder
                self._climb(ladder, point, integers)
            if searched and (
                not ladder or point.noise <= _MUCH_OF_THE_BUDGET * self._held_out.budget.error_limit
            ):
                break
        if searched is None or searched.speedup < _FAST_INT8 * fp32.speedup:
            self._climb(self._ladder(merge, None) if ladder is None else ladder, fp32, None)

    def best(self) -> Point | None:
        """If every INT8 so far has been rejected, more layers are kept in float."""
        tried = [each for each in self.configurations if each.precision == "int8"]
        if self._has_rejected and not any(each.passed for each in tried):
            next((point for point, _ in self._int8 if point.passed), None)
        return next(iter(ranked(list(self.configurations))), None)

    def reject(self, point: Point, *, with_its_files: bool) -> None:
        """If its files missed the budget, so would those of any other with the same file for TensorRT."""

        def files_of(each: Point) -> tuple[object, ...]:
            return each.precision, each.float_layers, each.merge_schedule, each.pruning

        def judged(each: Point) -> Point:
            fails = each == point or (with_its_files and files_of(each) == files_of(point))
            return replace(each, passed=False, verdict="fail") if fails else each

        self.configurations = {judged(each): its for each, its in self.configurations.items()}
        self._has_rejected = True

    def unmerged_int8(self) -> Candidate | None:
        """With the fewest layers in float that hold the budget, however slow it is on this CPU."""
        points = chain(list(self.configurations), (point for point, _ in self._int8))
        passing = (self.configurations[each] for each in points if each.passed)
        whole = (each.int8 for each in passing if each.int8 and not (each.merging or each.pruning))
        return next((replace(each, small={}) for each in whole), None)

    def _int8_points(self, backends: Sequence[Backend]) -> Iterator[tuple[Point, IntegerModel]]:
        """With more and more layers in float. The back end is chosen on the first.

        Bfloat16 and the small layers are added to the first that holds the budget without them.
        """
        if not find_sites(self.model):
            warn("INT8 is left out: this model has no large linear layer or convolution.")
            return
        self.data, candidates = calibrate(
            self._bundle, self.model, self.data, self._held_out, with_small=True
        )
        runtimes = list(map(_Runtime, backends))
        may_use_bfloat16 = "openvino" in backends and has_bfloat16()
        for candidate in candidates:
            plain = replace(candidate, small={})
            integers = make_integer_model(self.model, plain.by_site)
            point = _fastest(self._try(Configuration(plain), integers, runtimes))
            runtimes = [_Runtime.of(point)]
            if point.passed and may_use_bfloat16:
                narrower = self._try(Configuration(plain), integers, [_Runtime("openvino", True)])
                point = self._better(point, narrower)
            for small in candidate.small_by_kind() if point.passed else ():
                taken = self.configurations[point].int8 or plain
                more = replace(taken, small=taken.small | small)
                own = make_integer_model(self.model, more.by_site | more.small)
                if (
                    better := self._better(point, self._try(Configuration(more), own, [_Runtime.of(point)]))
                ) != point:
                    point, integers = better, own
            yield point, integers

    def _better(self, point: Point, lossier: Sequence[Point]) -> Point:
        limit = self._held_out.budget.error_limit
        return next((each for each in lossier if is_worth_its_error(each, point, limit)), point)

    def _ladder(self, merge: bool, integers: IntegerModel | None) -> Ladder:
        budget = self._held_out.budget
        if self._pruner:
            try:
                return self._pruner.ladder(self.data, budget)
            except InputError as error:
                warn(f"Pruning is left out of the search. {error.cause}")
        elif merge and (shape := self._best_shape(integers)):
            schedules = (shape(percent / 100) for percent in range(1, _MOST_PERCENT_SAVED + 1))
            different = {str(each): each for each in schedules if each}.values()
            return [Merging(schedule=each, min_agreement=budget.min_agreement) for each in different]
        return list[Merging]()

    def _best_shape(self, integers: IntegerModel | None) -> Scaled | None:
        """The one with the least error for the same work, on images that will not judge the result."""
        try:
            require_mergeable(self._bundle.manifest)
            blocks = require_blocks(self.model)
            fewest = max(find_readout(self.model, blocks[0]).leading + 1, blocks[0].tokens // _HARSHEST)
            merged(self.model, Merging(schedule={0: fewest}, min_agreement=1))  # The rest must follow it.
        except InputError as error:
            warn(f"Token merging is left out of the search. {error.cause}")
            return None
        shapes: list[Scaled] = [
            partial(each.schedule, len(blocks), blocks[0].tokens, fewest) for each in SHAPES
        ]
        different = {str(each(_SAVING_TO_COMPARE)): each for each in reversed(shapes)}.values()
        manifest = self._bundle.manifest
        count = _CLIPS_TO_COMPARE if manifest.preprocessing.frames else _IMAGES_TO_COMPARE
        first = islice(self.data.calibration, math.ceil(count / manifest.input.shape[0]))
        batches = list(map(manifest.graph.feeds, first))

        def outputs(merging: Merging | None) -> list[Floats]:
            session = open_session(self._build(Configuration(None, merging), integers), self._threads)
            return [session.run(None, each)[0] for each in batches]

        wanted = outputs(None)

        def error_of(shape: Scaled) -> float:
            if not (schedule := shape(_SAVING_TO_COMPARE)):
                return math.inf
            return float(
                np.square(np.subtract(outputs(Merging(schedule=schedule, min_agreement=1)), wanted)).mean()
            )

        return min(progress.track(list(different), "Comparing schedules"), key=error_of)

    def _climb(self, ladder: Ladder, whole: Point, integers: IntegerModel | None) -> None:
        def holds(rung: int) -> bool:
            less, start = ladder[rung - 1], self.configurations[whole]
            changed = (
                replace(start, merging=less) if isinstance(less, Merging) else replace(start, pruning=less)
            )
            # OpenVINO cannot compile every such graph in bfloat16.
            tries = (
                self._try(changed, integers, [it]) for it in (_Runtime.of(whole), _Runtime(whole.backend))
            )
            return _fastest(next(filter(None, tries))).passed

        largest_passing(holds, len(ladder))

    def _build(self, configuration: Configuration, integers: IntegerModel | None) -> ir.Model:
        if configuration.pruning and self._pruner:
            model, int8 = (
                self._pruner.graph(self._bundle.manifest.graph, configuration.pruning),
                configuration.int8,
            )
            return cpu_form(make_integer_model(model, int8.by_site | int8.small)) if int8 else model
        if integers:
            return cpu_form(with_merging(integers, configuration.merging))
        return merged(self.model, configuration.merging)

    def _try(
        self, configuration: Configuration, integers: IntegerModel | None, runtimes: Sequence[_Runtime]
    ) -> list[Point]:
        path = self._scratch / f"{Variant(configuration.precision).stem(for_cpu=True)}.onnx"
        with progress.task(f"Trying {configuration}"):
            files.save(self._build(configuration, integers), path)
            points = []
            for runtime in runtimes:
                try:
                    points.append(self._measure(configuration, path, runtime))
                except MachineError as error:
                    if not (runtime.bfloat16 or points):
                        raise
                    what = "Bfloat16" if runtime.bfloat16 else "OpenVINO"
                    warn(f"{what} is left out for {configuration.precision}. {error.cause}")
        self.configurations.update(dict.fromkeys(points, configuration))
        return points

    def _measure(self, configuration: Configuration, path: Path, runtime: _Runtime) -> Point:
        int8, merging, pruning = configuration.int8, configuration.merging, configuration.pruning
        manifest = self._bundle.manifest.model_copy(update={"merging": merging, "pruning": pruning})
        spec = RunSpec(Variant(configuration.precision), runtime.backend, self._threads)
        opening = partial(OpenVinoRunner, bfloat16=True) if runtime.bfloat16 else spec.runner_class
        with ExitStack() as cleanup:
            pipeline = cleanup.enter_context(Pipeline(manifest, spec, [opening(manifest.graph, spec, path)]))
            is_lossy = int8 or merging or pruning
            check = (self._held_out.judge if is_lossy else check_on_references)(self._bundle, pipeline)
            # The baseline is as fast as itself.
            timed = (self._pace, pipeline) if is_lossy or runtime.backend != "cpu" else (pipeline,)
            calls = [one_run(self._bundle, each) for each in timed]
            times = time_interleaved(calls, rounds_within(calls, _SECONDS_OF_TIMING))
            schedule = merging.schedule if merging else {}
            point = Point.of(
                check,
                times[-1],
                [self._pace_speedup * each for each in times[0]],
                float_layers=len(configuration.float_layers),
                merge_tokens=self._tokens_a_block(schedule),
                merge_from=min(schedule, default=0),
                merge_schedule=merging.as_option if merging else None,
                bfloat16=runtime.bfloat16,
                cpu_only_layers=len(int8.small) if int8 else 0,
                pruning=str(pruning) if pruning else None,
            )
            if int8 and self._pace is self._baseline and point.speedup > _FAST_INT8:
                self._pace, self._pace_speedup, self._open = pipeline, point.speedup, cleanup.pop_all()
        return point

    def _tokens_a_block(self, schedule: dict[int, int]) -> int:
        if not schedule:
            return 0
        blocks = require_blocks(self.model)
        return math.ceil((blocks[0].tokens - min(schedule.values())) / (len(blocks) - min(schedule)))


def _fastest(points: Sequence[Point]) -> Point:
    return max(points, key=lambda point: (point.passed, point.speedup))
