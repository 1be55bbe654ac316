"""Token reuse on real clips, from the file to the answer, beside other tools that run on every frame."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle
from operator import truediv
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import openvino

import vitexport
from benchmarking import rivals
from benchmarking.targets import Target
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.openvino import core
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.reuse import open_reuse
from vitexport.backends.runner import Feeds, RunSpec
from vitexport.bundle import FP32, Bundle, open_bundle
from vitexport.data.stretches import list_videos
from vitexport.media.video.reading import Index
from vitexport.predict.predictor import Predictor
from vitexport.stages.calibration import read_calibration
from vitexport.tasks import task_of
from vitexport.tasks.average_precision import in_common
from vitexport.tasks.rows import joined
from vitexport.verify.reuse import drift_between
from vitexport.verify.timing import time_interleaved

_PROMPTS = ["a person", "a car", "a bottle", "a book", "a chair"]
_MODELS: dict[str, tuple[str, str, dict[str, Any], tuple[float, ...], float]] = {
    "vit": ("ViT-B's embeddings", "vit_base_patch16_224", {"features": True}, (0.97,), 2.5),
    "owl": ("OWL-ViT", "hf:google/owlvit-base-patch32", {"prompts": _PROMPTS}, (0.97, 0.85), 4),
}
"""A title, the model and its options, the budgets, and the target at the first of those."""
_EVERY = 7
"""One frame in so many is compared. What costs the same on every frame is run only on those."""


@dataclass
class _Row:
    model: Predictor
    reuses: bool = False
    budget: float | None = None
    outputs: list[np.ndarray] = field(default_factory=list)
    """For each clip."""
    seconds: dict[str, float] = field(default_factory=dict)
    work: list[float] = field(default_factory=list)

    def play(self, clip: Path, frames: int, every: int = _EVERY) -> None:
        """Through `stream`, whose outputs are noted on their way to being decoded."""
        rows, task = [], type(self.model.task)
        decode = task.decode

        def noting(self: Any, outputs: Any, *more: Any) -> Any:
            rows.append(joined(each[None] for each in outputs.values()))
            return decode(self, outputs, *more)

        task.decode = noting
        start = time.perf_counter()
        found = list(self.model.stream(clip, every=1 if self.reuses else every, reuse=self.reuses))
        self.seconds[clip.name] = (time.perf_counter() - start) * frames / len(found)
        task.decode = decode
        self.outputs.append(np.concatenate(rows[:: _EVERY if self.reuses else 1]))
        self.work += [each.work for each in found if each.work is not None]


class _Rival(CpuRunner):
    def __init__(self, bundle: Bundle, run: Callable[[Feeds], Any]) -> None:
        self.graph, self.spec, self.what, self._run = bundle.manifest.graph, RunSpec(FP32), "", run

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        return dict(zip((each.name for each in self.graph.outputs), self._run(feeds), strict=True))


def targets(folder: Path, videos: Path, threads: int) -> Iterator[Target]:
    for name, (title, model, options, budgets, target) in _MODELS.items():
        bundles = {}
        for budget in budgets:
            if not (place := folder / f"{name}-{budget}").exists():
                made = {"int8": True, "reuse": True, "calib": videos, "min_agreement": budget}
                vitexport.export(model, output=place, **made, **options)
            bundles[budget] = open_bundle(place)
        others = _rivals(bundles[budgets[0]], folder / name, videos, threads)
        rows = {"vitexport FP32, on every frame": _Row(vitexport.load(place, threads=threads)), **others}
        rows["vitexport INT8, on every frame"] = _Row(
            vitexport.load(place, precision="int8", threads=threads)
        )
        for budget, bundle in bundles.items():
            precision = "int8" if "int8-cpu.onnx" in bundle.manifest.reuse else "fp32"
            loaded = vitexport.load(bundle, precision=precision, threads=threads)
            loaded.session()  # It loads the graphs.
            rows[f"{precision.upper()} with reuse, at a budget of {budget}"] = _Row(loaded, True, budget)
        speeds = _race(title, bundles[budgets[0]], rows, list(others), videos)
        yield f"{title} with reuse at 97%, against the fastest other tool", speeds[budgets[0]], ">=", target
        slowest = _slowest_frame(bundles[budgets[-1]], threads)
        yield f"{title}: a frame in which all changes, against the plain model", slowest, "<=", 1.15
        for row in rows.values():
            row.model.close()


def _slowest_frame(bundle: Bundle, threads: int) -> float:
    """In the narrowest precision that has reuse, where its costs show most."""
    precision = "int8" if "int8-cpu.onnx" in bundle.manifest.reuse else "fp32"
    with vitexport.load(bundle, precision=precision, threads=threads) as model:
        (pipeline,), photos = model.pipelines, cycle(bundle.references()[0])
        state = pipeline.new_state(open_reuse(bundle, pipeline.runners[0]))
        assert state
        plain, whole = time_interleaved(
            [lambda: pipeline.run(next(photos)[None]), lambda: state.run(next(photos), 0)], 20
        )
    return median(map(truediv, whole, plain))


def _rivals(bundle: Bundle, folder: Path, videos: Path, threads: int) -> dict[str, _Row]:
    """They start from vitexport's own FP32 file, and get its decoding, which can only help them."""
    folder.mkdir(exist_ok=True)
    plain, dynamic, nncf = bundle.file("fp32.onnx"), folder / "dynamic.onnx", folder / "nncf.xml"
    if not dynamic.exists():
        rivals.quantize_dynamic(plain, dynamic)
    if not nncf.exists():
        rivals.quantize_nncf(plain, nncf, list(read_calibration(bundle, videos).calibration), tuned=True)
    session = rivals.session(dynamic, threads)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = core(openvino).compile_model(str(nncf), "CPU", settings)
    runs: dict[str, Callable[[Feeds], Any]] = {
        "`quantize_dynamic`": lambda feeds: session.run(None, feeds),
        "NNCF, tuned, in OpenVINO": lambda feeds: compiled(dict(feeds)).to_tuple(),
    }
    pipelines = {
        name: Pipeline(bundle.manifest, RunSpec(FP32), [_Rival(bundle, it)]) for name, it in runs.items()
    }
    return {name: _Row(Predictor([each])) for name, each in pipelines.items()}


def _race(
    title: str, bundle: Bundle, rows: dict[str, _Row], others: list[str], videos: Path
) -> dict[float, float]:
    """The rows take turns, clip by clip. It returns the speed at each budget."""
    frames = {clip: Index(clip).count for clip in list_videos(videos)}
    for row in rows.values():
        row.model.run(bundle.references()[0][:2])
    for clip, count in frames.items():
        for row in rows.values():
            row.play(clip, count)
    exact, total = next(iter(rows.values())), sum(frames.values())
    seconds = {name: sum(row.seconds.values()) for name, row in rows.items()}
    fastest = min(others, key=seconds.__getitem__)
    print(f"\n| {title} | ms | Speed | By clip | Work | Agreement |\n|---|--:|--:|---|--:|---|")

    def show(name: str, spent: float, by_clip: str, work: float, outputs: list[np.ndarray]) -> None:
        times = f"{1000 * spent / total:.1f} | {seconds[fastest] / spent:.2f}x | {by_clip}"
        print(f"| {name} | {times} | {work:.0%} | {_agreement(bundle, exact, outputs)} |", flush=True)

    for name, row in rows.items():
        by_clip = ", ".join(f"{rows[fastest].seconds[clip] / it:.1f}" for clip, it in row.seconds.items())
        show(name, seconds[name], by_clip, fmean(row.work or [1]), row.outputs)
    for name, row in rows.items():
        if row.reuses:
            whole = f"vitexport {(precision := row.model.precision.upper())}, on every frame"
            part = min(seconds[name] / seconds[whole], 1)
            held = [_skipping(row.model, clip, part) for clip in frames]
            show(f"{precision}, skipping frames at the same cost", seconds[name], "", part, held)
    print(f"The clips are {', '.join(each.name for each in frames)}.")
    return {row.budget: seconds[fastest] / seconds[name] for name, row in rows.items() if row.budget}


def _skipping(model: Predictor, clip: Path, part: float) -> np.ndarray:
    """For each frame that is compared, the outputs of the last one that ran, if that `part` of them do."""
    reader, rows = model.configure().reader, []
    for number, frame in enumerate(reader.frames(clip)):
        if number * part // 1 > (number - 1) * part // 1:
            last = frame
        if number % _EVERY == 0:
            pixels = last.pixels(reader.preprocessing, reader.fast)
            rows.append(joined(model.pipelines[0].run(pixels[None]).values()))
    return np.concatenate(rows)


def _agreement(bundle: Bundle, exact: _Row, outputs: list[np.ndarray]) -> str:
    """With FP32 on every frame, in the gate's terms. Boxes are also counted as a user would."""
    drift, task = (
        drift_between(bundle, exact.model.pipelines[0], outputs, exact.outputs),
        task_of(bundle.manifest),
    )
    error = f"relative error {drift.relative_error:.3f}"
    if not task.finds_objects:
        return f"cosine {drift.cosine:.4f}, {error}"
    kept = wanted = 0
    for ours, theirs in zip(np.concatenate(outputs), np.concatenate(exact.outputs), strict=True):
        clear = task.detections(task.flat.split(theirs), 1.5 * task.threshold)
        kept += in_common(task.detections(task.flat.split(ours), 0.75 * task.threshold), clear)
        wanted += len(clear)
    return f"mAP50 {drift.top1_agreement:.1%}, {error}, {kept} of {wanted} clear boxes"
