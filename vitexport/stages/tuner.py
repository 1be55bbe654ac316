"""The search behind `tune`: each configuration is built, judged on the held-out images, and timed."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Merging, Variant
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
from vitexport.stages.frontier import WORTHWHILE, Point, largest_passing
from vitexport.stages.merging import merged, require_mergeable
from vitexport.stages.precisions.int8 import calibrate, with_merging
from vitexport.stages.schedules import SHAPES
from vitexport.verify.checks import check_on_references, rows
from vitexport.verify.timing import one_run, rounds_within, time_interleaved

_SECONDS_OF_TIMING = 3
_FAST_INT8 = 1.3
"""Float has the whole budget to spend on merging, but that makes up only for an INT8 slower than this."""
_MUCH_OF_THE_BUDGET = 0.5
"""INT8 whose error is over this fraction of the limit leaves little for merging or FP16 rounding."""
_LESS_ERROR = 0.8
"""Merging is searched again once float layers have brought the error down to this fraction."""
_SAVING_TO_COMPARE, _MOST_PERCENT_SAVED = 0.35, 64
_IMAGES_TO_COMPARE, _CLIPS_TO_COMPARE = 48, 4
_HARSHEST = 16
"""At least one token in so many is kept."""

Scaled = Callable[[float], dict[int, int]]
"""From the fraction of the work to save, to a schedule."""


@dataclass(frozen=True)
class Configuration:
    int8: Candidate | None
    merging: Merging | None

    @property
    def precision(self) -> Precision:
        return "int8" if self.int8 else "fp32"

    @property
    def float_layers(self) -> list[str]:
        return self.int8.float_layers if self.int8 else []

    def __str__(self) -> str:
        kept = f", {len(self.float_layers)} in float" * bool(self.float_layers)
        return self.precision + kept + (f", merging {self.merging}" if self.merging else "")


class Tuner:
    def __init__(
        self,
        bundle: Bundle,
        data: CalibrationData,
        held_out: HeldOut,
        baseline: Pipeline,
        scratch: Path,
        threads: int | None,
    ) -> None:
        """`bundle` holds the unmerged FP32 model, and `baseline` runs it in ONNX Runtime."""
        self._bundle, self._held_out, self._baseline = bundle, held_out, baseline
        self._scratch, self._threads = scratch, threads
        self.model = files.load_fp32(bundle, None, bundle.manifest.exact)
        self.data = data
        self.configurations: dict[Point, Configuration] = {}
        self._int8: Iterator[tuple[Point, IntegerModel]] = iter(())

    def search(self, backends: Sequence[Backend], merge: bool) -> None:
        fp32 = self._on_fastest_backend(Configuration(None, None), None, backends)
        shape = self._best_shape() if merge else None
        searched: Point | None = None
        self._int8 = self._int8_points(backends)
        for point, integers in self._int8:
            if point.speedup < WORTHWHILE * fp32.speedup:
                break  # Each further one has more layers in float.
            if point.passed and (searched is None or point.noise <= _LESS_ERROR * searched.noise):
                searched = point
                self._search_merging(point, integers, shape)
            if searched and point.noise <= _MUCH_OF_THE_BUDGET * self._held_out.budget.error_limit:
                break
        if searched is None or searched.speedup < _FAST_INT8 * fp32.speedup:
            self._search_merging(fp32, None, shape)

    def unmerged_int8(self) -> Candidate | None:
        """With the fewest layers in float that hold the budget, however slow it is on this CPU."""
        points = chain(list(self.configurations), (point for point, _ in self._int8))
        passing = (self.configurations[each] for each in points if each.passed)
        return next((each.int8 for each in passing if each.int8 and not each.merging), None)

    def _int8_points(self, backends: Sequence[Backend]) -> Iterator[tuple[Point, IntegerModel]]:
        """With more and more layers in float. The back end is chosen on the first."""
        if not find_sites(self.model):
            warn("INT8 is left out: this model has no large linear layer or convolution.")
            return
        self.data, candidates = calibrate(self._bundle, self.model, self.data, self._held_out)
        for candidate in candidates:
            integers = make_integer_model(self.model, candidate.by_site)
            point = self._on_fastest_backend(Configuration(candidate, None), integers, backends)
            backends = [point.backend]
            yield point, integers

    def _best_shape(self) -> Scaled | None:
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
        wanted = [rows(self._baseline, each) for each in batches]

        def error_of(shape: Scaled) -> float:
            if not (schedule := shape(_SAVING_TO_COMPARE)):
                return math.inf
            model = merged(self.model, Merging(schedule=schedule, min_agreement=1))
            session = open_session(model, self._threads)
            outputs = [session.run(None, each)[0] for each in batches]
            return float(np.square(np.subtract(outputs, wanted)).mean())

        return min(progress.track(list(different), "Comparing schedules"), key=error_of)

    def _search_merging(self, unmerged: Point, integers: IntegerModel | None, shape: Scaled | None) -> None:
        @cache
        def holds(steps: tuple[tuple[int, int], ...]) -> bool:
            merging = Merging(schedule=dict(steps), min_agreement=self._held_out.budget.min_agreement)
            configuration = Configuration(self.configurations[unmerged].int8, merging)
            return not steps or self._on_fastest_backend(configuration, integers, [unmerged.backend]).passed

        if shape:
            largest_passing(lambda percent: holds(tuple(shape(percent / 100).items())), _MOST_PERCENT_SAVED)

    def _on_fastest_backend(
        self, configuration: Configuration, integers: IntegerModel | None, backends: Sequence[Backend]
    ) -> Point:
        path = self._scratch / f"{Variant(configuration.precision).stem(for_cpu=True)}.onnx"
        with progress.task(f"Trying {configuration}"):
            if integers:
                files.save(cpu_form(with_merging(integers, configuration.merging)), path)
            else:
                files.save(merged(self.model, configuration.merging), path)
            points = []
            for backend in backends:
                try:
                    points.append(self._measure(configuration, path, backend))
                except MachineError as error:
                    if len(backends) == 1 or backend == "cpu":
                        raise
                    warn(f"OpenVINO is left out for {configuration.precision}. {error.cause}")
        self.configurations.update(dict.fromkeys(points, configuration))
        return max(points, key=lambda point: (point.passed, point.speedup))

    def _measure(self, configuration: Configuration, path: Path, backend: Backend) -> Point:
        manifest = self._bundle.manifest.model_copy(update={"merging": configuration.merging})
        spec = RunSpec(Variant(configuration.precision), backend, self._threads)
        with Pipeline(manifest, spec, [spec.runner_class(manifest.graph, spec, path)]) as pipeline:
            is_lossy = configuration.int8 or configuration.merging
            judge = self._held_out.judge if is_lossy else check_on_references
            check = judge(self._bundle, pipeline)
            calls = [one_run(self._bundle, each) for each in (self._baseline, pipeline)]
            before, after = time_interleaved(calls, rounds_within(calls, _SECONDS_OF_TIMING))
        schedule = configuration.merging.schedule if configuration.merging else {}
        return Point.of(
            check,
            after,
            before if is_lossy or backend != "cpu" else after,  # The baseline is as fast as itself.
            float_layers=len(configuration.float_layers),
            merge_tokens=self._tokens_a_block(schedule),
            merge_from=min(schedule, default=0),
            merge_schedule=configuration.merging.as_option if configuration.merging else None,
        )

    def _tokens_a_block(self, schedule: dict[int, int]) -> int:
        if not schedule:
            return 0
        blocks = require_blocks(self.model)
        return math.ceil((blocks[0].tokens - min(schedule.values())) / (len(blocks) - min(schedule)))
