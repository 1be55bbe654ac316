"""`vitexport.bench`."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from os import fspath
from pathlib import Path
from statistics import fmean, median

from vitexport import progress
from vitexport.api.load import for_videos
from vitexport.backends.board import Conditions, find_jetson, read_conditions
from vitexport.backends.choice import NotRun, choose, open_each
from vitexport.backends.gpu import find_gpu
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.reuse import MOST_FRAMES
from vitexport.backends.tensorrt.frames import FrameEngines
from vitexport.backends.tensorrt.manifest import built_engines
from vitexport.bundle import Bundle, Form, Preprocessing, Size, StrPath, open_bundle
from vitexport.data.calibration import built_in_photos
from vitexport.data.datasets import list_images
from vitexport.data.folders import readable
from vitexport.errors import InputError, MachineError, opt, warn
from vitexport.extras import quiet
from vitexport.media.frames import Fast
from vitexport.media.live.cameras import is_live
from vitexport.media.preprocess import preprocess_clip
from vitexport.media.sources import read_clip
from vitexport.media.video.reading import is_video
from vitexport.names import BackendOption, Decode, Precision
from vitexport.predict.lazy import Lazy
from vitexport.predict.predictor import Predictor
from vitexport.results import Result
from vitexport.verify import timing
from vitexport.verify.timing import Contest
from vitexport.verify.whole_path import WholePath, time_whole_path


@dataclass(frozen=True)
class Timing(Result):
    precision: Precision
    backend: str
    how: str
    p50_ms: float
    """Inference alone, as are the other percentiles and `images_per_second`."""
    images_per_second: float
    speedup: float
    """Over the first of the same input size."""
    p95_ms: float
    p99_ms: float
    predict_images_per_second: float | None
    """From files to labels, with decoding and resizing beside inference."""
    peak_memory_mb: float | None
    streaming: bool = False
    """The times are then of one new window, whose other time steps are cached."""
    form: Form | None = None
    whole_path: WholePath | None = None
    """Of the video or camera that was given as `input`."""
    size: Size | None = None
    """Which of a bundle's several input sizes ran."""
    next_prompt_ms: float | None = None
    """Of SAM: the median for another prompt on an image that it has encoded."""
    with_reuse: WholePath | None = None
    """The same video or camera with token reuse, which `whole_path` is without."""


@dataclass(frozen=True)
class BenchReport(Result):
    batch: int
    runs: int
    threads: int | None
    stages: list[Timing]
    random_weights: bool
    decode_ms: float
    """The median for one image on one thread, as is `preprocess_ms`."""
    preprocess_ms: float
    frames: int | None = None
    """For a video model, whose figures are all by the clip."""
    gpu: str | None = None
    conditions: Conditions | None = None
    """The GPU's, as the timing ended."""
    int8_against_fp16: Contest | None = None
    """Where both have an engine."""
    not_run: list[NotRun] = field(default_factory=list)


def bench(
    bundle: StrPath,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    runs: int = 30,
    batch: int | None = None,
    data: StrPath | None = None,
    input: StrPath | None = None,
    decode: Decode = "auto",
) -> BenchReport:
    """Time each precision in turn, from the host's input to the host's output, and then from files.

    `batch` is a size that the bundle takes; by default, its smallest. `data` is a folder or list of images
    to decode; by default, the built-in photos. `input` is a video or a camera to time from frame to result.
    """
    source = None if input is None else fspath(input)
    if source is not None and not (is_live(source) or (Path(source).is_file() and is_video(Path(source)))):
        raise InputError(f"{source} is not a video or a camera.", f"For images, use {opt.data('DIR')}.")
    if runs < 1:
        raise InputError(f"{runs} runs measure nothing.", "Ask for 1 or more.")
    opened = open_bundle(bundle)
    fast = Fast.choose(decode, opened.manifest, has_hardware=bool(find_jetson()))
    specs = [each for each in choose(opened, precision, backend, threads) if precision or not each.is_widened]
    on_gpu = specs[0].on_gpu
    if specs[0].backend == "tensorrt" and precision is None:
        _note_missing_engines(opened)
    sizes = opened.manifest.input.batches
    if batch is not None and batch not in sizes:
        takes = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        wider = f"{min(batch, sizes[0])}:{max(batch, sizes[-1])}"
        raise InputError(f"{opened.path} takes batches of {takes}.", f"Export it with {opt.batch(wider)}.")
    batch = batch or sizes[0]
    preprocessing = opened.manifest.preprocessing
    listed = list_images(Path(data), bool(preprocessing.frames), split="val") if data is not None else ()
    paths = [each.path for each in listed] or built_in_photos()
    good, decode_ms, preprocess_ms = _time_reading(paths, runs, preprocessing, fast)

    files = list(islice(cycle(good), runs * batch))
    with ExitStack() as cleanup:
        not_run: list[NotRun] = []
        pipelines = [cleanup.enter_context(each) for each in open_each(opened, specs, not_run)]
        calls = [timing.one_run(opened, pipeline, batch) for pipeline in pipelines]
        if on_gpu:
            timing.warm_up(calls)
        times = timing.time_interleaved(calls, runs)
        again = {
            each: timing.next_prompt_ms(opened, each, runs) for each in pipelines if each.manifest.probes
        }
        conditions = read_conditions() if on_gpu else None
        rates = [_predict_rate(each, files, decode) for each in progress.track(pipelines, "Predicting")]
        whole = {each: _whole_paths(opened, each, source, decode, runs) for each in pipelines}
    timings, engines, firsts = [], {}, dict[Size | None, float]()
    for pipeline, each, rate in zip(progress.track(pipelines, "Measuring memory"), times, rates, strict=True):
        spec, streaming, p50 = pipeline.spec, pipeline.spec.streaming, median(each)
        timings.append(
            Timing(
                spec.precision,
                spec.backend,
                pipeline.how,
                p50_ms=p50,
                images_per_second=1000 * (1 if streaming else batch) / fmean(each),
                speedup=firsts.setdefault(spec.size, p50) / p50 / (batch if streaming else 1),
                p95_ms=timing.percentile(each, 95),
                p99_ms=timing.percentile(each, 99),
                predict_images_per_second=rate,
                peak_memory_mb=timing.peak_megabytes(opened, spec, batch),
                streaming=streaming,
                form=spec.variant.form,
                whole_path=whole[pipeline][0],
                with_reuse=whole[pipeline][1],
                size=spec.size,
                next_prompt_ms=again.get(pipeline),
            )
        )
        if spec.backend == "tensorrt" and not streaming and spec.size == specs[0].size:
            engines[spec.variant.name] = each
    has_both = {"int8", "fp16"} <= set(engines)
    return BenchReport(
        batch,
        runs,
        threads,
        timings,
        opened.manifest.random_weights,
        decode_ms,
        preprocess_ms,
        preprocessing.frames,
        gpu=_gpu_name() if on_gpu else None,
        conditions=conditions,
        int8_against_fp16=timing.contest(engines["int8"], engines["fp16"]) if has_both else None,
        not_run=not_run,
    )


def _note_missing_engines(bundle: Bundle) -> None:
    for precision in bundle.manifest.precisions[1:]:
        if precision != "fp8" and not built_engines(bundle, precision):
            warn(f"To time {precision} too, build its engine: {bundle.call_to_build(precision)}")


def _gpu_name() -> str | None:
    try:
        gpu = find_jetson() or find_gpu()
    except MachineError:  # ONNX Runtime needs no CUDA bindings.
        return None
    return str(gpu) if gpu else None


def _time_reading(
    paths: list[Path], most: int, preprocessing: Preprocessing, fast: Fast
) -> tuple[list[Path], float, float]:
    """The readable ones of an even spread, and the median milliseconds to decode and to preprocess one."""

    def timed(path: Path) -> tuple[float, float]:
        start = time.perf_counter()
        clip = read_clip(path, preprocessing, fast=fast)
        decoded = time.perf_counter()
        preprocess_clip(clip, preprocessing)
        return decoded - start, time.perf_counter() - decoded

    times = dict(readable(progress.track(paths[:: max(len(paths) // most, 1)][:most], "Decoding"), timed))
    decoding, resizing = zip(*times.values(), strict=True)
    return list(times), 1000 * median(decoding), 1000 * median(resizing)


def _predict_rate(pipeline: Pipeline, files: list[Path], decode: Decode) -> float | None:
    if pipeline.spec.streaming:
        return None
    start = time.perf_counter()
    with quiet():  # Still clips are as good as any for timing.
        views = 1 if any(map(is_video, files)) else None
        Predictor([pipeline]).predict(list(files), views=views, decode=decode, points=_points(pipeline))
    return len(files) / (time.perf_counter() - start)


def _points(pipeline: Pipeline) -> list[tuple[float, float]] | None:
    """For SAM, one that every image has."""
    return [(0.5, 0.5)] if pipeline.manifest.probes else None


def _whole_paths(
    bundle: Bundle, pipeline: Pipeline, source: str | None, decode: Decode, runs: int
) -> tuple[WholePath | None, WholePath | None]:
    """Without token reuse, and with it for long enough to take in a run of the whole model."""
    if source is None or (pipeline.manifest.streaming and not pipeline.spec.streaming):
        return None, None
    open_reuse, open_frames = for_videos(bundle)
    model, results = Predictor([pipeline]), runs * pipeline.input.batches[-1]
    run = model.prompted(model.configure(top=1, decode=decode), _points(pipeline))

    def open_engines(frame: Size) -> FrameEngines | None:
        """Every size is timed on the one source, and a frame's engines give only the nearest."""
        return (
            open_frames(pipeline, frame)
            if bundle.manifest.nearest(frame).graph == pipeline.manifest.graph
            else None
        )

    with Lazy(open_engines) as engines, Lazy(lambda _: open_reuse(pipeline)) as reuse:
        run = replace(run, engines_for=run.engines_for and engines)
        plain = time_whole_path(source, run, results)
        if not reuse(pipeline.manifest.preprocessing.size):
            return plain, None
        return plain, time_whole_path(source, replace(run, reuse_at=reuse), max(results, 2 * MOST_FRAMES))
