"""`tune` on a finished bundle: all that it can run on this machine is checked and timed, in turns."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from vitexport.backends.choice import NotRun, open_each, open_pipeline
from vitexport.backends.gpu import Gpu
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.library import library_for_building
from vitexport.backends.tensorrt.manifest import Fastest
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle import INT8, Bundle, Check, Size, Variant, editing, read_bundle, step_of
from vitexport.errors import GateError, InputError, call, warn
from vitexport.names import FASTEST, Backend
from vitexport.stages.conversion import Conversion
from vitexport.stages.engine import EngineJob
from vitexport.stages.frontier import Point, ranked
from vitexport.stages.precision import provide_precision
from vitexport.verify.checks import check_on_references
from vitexport.verify.timing import one_run, rounds_within, time_interleaved, warm_up

_SECONDS_OF_TIMING = 5


Result = tuple[Bundle, list[Point], Point]
"""The bundle with its new default, all that ran, and the winner."""


def race_engines(bundle: Bundle, gpu: Gpu, sizes: Sequence[Size | None]) -> Result:
    """Each of those sizes gets its engines, and the first is timed."""
    specs = [RunSpec(each, "tensorrt", size=sizes[0]) for each in _build_engines(bundle, gpu, sizes)]
    points, winner = _race(read_bundle(bundle), specs)
    times = {each.name: round(each.p50_ms, 3) for each in points}
    with editing(bundle) as draft:
        draft.write_json(
            FASTEST, Fastest(precision=winner.precision, form=winner.form, gpu=gpu, milliseconds=times)
        )
        return draft.commit(), points, winner


def race_on_cpu(
    bundle: Bundle, backends: Sequence[Backend], threads: int | None, size: Size | None
) -> Result:
    specs = (
        RunSpec(Variant(each), on, threads, size=size)
        for each in bundle.manifest.precisions
        for on in backends
    )
    points, winner = _race(bundle, [each for each in specs if not each.is_widened])
    with editing(bundle) as draft:
        draft.update(tuning=winner.as_tuning(threads))
        draft.add_step(step_of("tune", backend=backends[0] if len(backends) == 1 else None, threads=threads))
        return draft.commit(), points, winner


def _build_engines(bundle: Bundle, gpu: Gpu, sizes: Sequence[Size | None]) -> list[Variant]:
    """Each is kept as soon as it is verified, and one that is there already is not built again."""
    library, manifest = library_for_building(), bundle.manifest
    own = [each for each in manifest.precisions if not (each == "fp8" and library.target(gpu).lacks_fp8)]
    # Beside a narrower precision, FP32 cannot win, and it takes the longest to build.
    variants, built = [*map(Variant, own[1:] or own), *manifest.candidates], []
    for variant in variants:
        try:
            if missing := [it for it in sizes if not _loads(bundle, RunSpec(variant, "tensorrt", size=it))]:
                with editing(bundle) as draft:
                    if not variant.form:
                        provide_precision(draft, variant.precision, Conversion())
                    job = EngineJob(draft, library, gpu, variant, retry=not variant.form)
                    job.add(Settings().fitted(library, gpu), missing)
                    draft.commit()
            built.append(variant)
        except GateError as error:
            if variant == variants[-1] and not built:
                raise
            warn(f"{variant.name} is left out. {error.cause}")
    return built


def _loads(bundle: Bundle, spec: RunSpec) -> bool:
    with suppress(InputError), open_pipeline(bundle, spec):
        return True
    return False


def _race(bundle: Bundle, models: Sequence[RunSpec]) -> tuple[list[Point], Point]:
    """As a camera runs: at the smallest batch, and streaming if it can. The speed-ups are over the first."""
    specs = [replace(each, pipeline=bundle.manifest.pipelines[-1][0]) for each in models]
    with ExitStack() as cleanup:
        not_run: list[NotRun] = []
        pipelines = [cleanup.enter_context(each) for each in open_each(bundle, specs, not_run)]
        for each in not_run:
            warn(f"{each.precision} in {each.backend} is left out. {each.error}")
        checks = [check_on_references(bundle, each) for each in pipelines]
        calls = [one_run(bundle, each) for each in pipelines]
        if specs[0].on_gpu:
            warm_up(calls)
        times = time_interleaved(calls, rounds_within(calls, _SECONDS_OF_TIMING))
    points = [_point(bundle, *each, times[0]) for each in zip(pipelines, checks, times, strict=True)]
    if not (order := ranked(points)):
        raise GateError(
            "Nothing in this bundle holds its gate here.", f"See why with {call('check', 'BUNDLE')}."
        )
    return points, order[0]


def _point(bundle: Bundle, pipeline: Pipeline, check: Check, times: list[float], first: list[float]) -> Point:
    variant, merging = pipeline.spec.variant, pipeline.merging
    made = bundle.manifest.calibration_of(Variant(variant.precision))
    pruning, int8 = bundle.manifest.pruning_of(variant), bundle.manifest.quantization
    is_for_cpu = variant == INT8 and not pipeline.spec.on_gpu
    return Point.of(
        check,
        times,
        first,
        float_layers=len(made.float_layers) if made else 0,
        merge_tokens=merging.tokens if merging else 0,
        merge_from=min(merging.schedule, default=merging.first_block) if merging else 0,
        merge_schedule=merging.as_option or None if merging else None,
        bfloat16=pipeline.runners[0].bfloat16,
        cpu_only_layers=len(int8.cpu_only_layers) if int8 and is_for_cpu else 0,
        pruning=str(pruning) if pruning else None,
    )
