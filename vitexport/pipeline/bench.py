"""`vitexport.bench`."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

import numpy as np

from vitexport import progress
from vitexport.bundle.names import BackendOption, Precision
from vitexport.bundle.reading import StrPath, open_bundle
from vitexport.bundle.records import Manifest, Preprocessing
from vitexport.errors import InputError
from vitexport.evaluate.timing import percentile, time_interleaved
from vitexport.media.calibration import built_in_photos
from vitexport.media.datasets import list_pictures
from vitexport.media.folders import warn_unreadable
from vitexport.media.images import Picture, read_image
from vitexport.media.preprocess import preprocess
from vitexport.pipeline.peak_memory import peak_megabytes
from vitexport.runtime.choice import choose, open_runner
from vitexport.runtime.predictor import Predictor
from vitexport.runtime.runner import Runner


@dataclass(frozen=True)
class Timing:
    precision: Precision
    backend: str
    how: str
    p50_ms: float
    """Inference alone, as are the other percentiles and `images_per_second`."""
    images_per_second: float
    speedup: float
    """Over the first stage."""
    p95_ms: float
    p99_ms: float
    predict_images_per_second: float
    """From files to labels, with decoding and resizing beside inference."""
    peak_memory_mb: float | None


@dataclass(frozen=True)
class BenchReport:
    batch: int
    runs: int
    threads: int | None
    stages: list[Timing]
    random_weights: bool
    decode_ms: float
    """The median for one picture on one thread, as is `preprocess_ms`."""
    preprocess_ms: float


def bench(
    bundle: StrPath,
    *,
    precision: Precision | None = None,
    backend: BackendOption = "auto",
    threads: int | None = None,
    runs: int = 30,
    batch: int | None = None,
    data: StrPath | None = None,
) -> BenchReport:
    """Time each precision in turn, from the host's input to the host's logits, and then from files.

    `batch` is a size that the bundle takes; by default, its smallest. `data` is a folder or list of pictures
    to decode; by default, the built-in photos.
    """
    if runs < 1:
        raise InputError(f"{runs} runs measure nothing.", "Ask for 1 or more.")
    opened = open_bundle(bundle)
    # A CPU widens FP16 again, so that time says nothing unless it is asked for.
    stages = [
        stage
        for stage in choose(opened, precision, backend)
        if precision or stage[0] != "fp16" or stage[1] == "tensorrt"
    ]
    sizes = opened.manifest.input.batches
    if batch is not None and batch not in sizes:
        takes = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        raise InputError(f"{opened.path} takes batches of {takes}.", f"Export it with --batch {batch}.")
    batch = batch or sizes[0]
    paths = built_in_photos() if data is None else [each.path for each in list_pictures(Path(data))]
    readable, decode_ms, preprocess_ms = _time_reading(paths, runs, opened.manifest.preprocessing)

    samples = np.resize(opened.references()[0], (batch, *opened.manifest.input.shape[1:]))
    files: list[Picture] = list(islice(cycle(readable), runs * batch))
    with ExitStack() as cleanup:
        runners = [cleanup.enter_context(open_runner(opened, *stage, threads)) for stage in stages]
        times = time_interleaved([partial(runner.run, samples) for runner in runners], runs)
        rates = [
            _predict_rate(opened.manifest, each, files) for each in progress.track(runners, "Predicting")
        ]
    timings = [
        Timing(
            runner.precision,
            runner.backend,
            runner.how,
            p50_ms=median(each),
            images_per_second=1000 * batch / fmean(each),
            speedup=median(times[0]) / median(each),
            p95_ms=percentile(each, 95),
            p99_ms=percentile(each, 99),
            predict_images_per_second=rate,
            peak_memory_mb=peak_megabytes(opened, runner.precision, runner.backend, threads, batch),
        )
        for runner, each, rate in zip(progress.track(runners, "Measuring memory"), times, rates, strict=True)
    ]
    return BenchReport(
        batch, runs, threads, timings, opened.manifest.random_weights, decode_ms, preprocess_ms
    )


def _time_reading(paths: list[Path], most: int, recipe: Preprocessing) -> tuple[list[Path], float, float]:
    """The readable ones of an even spread, and the median milliseconds to decode and to preprocess one."""
    decoding, preprocessing, readable, unreadable = [], [], [], []
    for path in progress.track(paths[:: max(len(paths) // most, 1)][:most], "Decoding"):
        start = time.perf_counter()
        try:
            image = read_image(path)
        except InputError as error:
            unreadable.append(error.cause)
            continue
        decoded = time.perf_counter()
        preprocess(image, recipe)
        preprocessing.append(time.perf_counter() - decoded)
        decoding.append(decoded - start)
        readable.append(path)
    if not readable:
        raise InputError(
            f"None of the pictures can be read. {unreadable[0]}", "Name a folder of JPEG or PNG files."
        )
    warn_unreadable(unreadable)
    return readable, 1000 * median(decoding), 1000 * median(preprocessing)


def _predict_rate(manifest: Manifest, runner: Runner, files: list[Picture]) -> float:
    start = time.perf_counter()
    Predictor(manifest, runner).predict(files)
    return len(files) / (time.perf_counter() - start)
