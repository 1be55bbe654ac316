"""Speed and accuracy at batch 1, beside other tools. Exits with 1 if a target is missed.

All rows are timed in one interleaved run, and only ratios between them mean anything.
"""

import argparse
import json
import math
import multiprocessing
import platform
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from benchmarking import (
    cameras,
    counting,
    decoding,
    entries,
    frames,
    limits,
    mediamtx,
    prompts,
    reuse,
    rivals,
    serving,
    tuned,
    video,
    whole_path,
)
from benchmarking.entries import DYNAMIC, FP32, INT8, ORT, PLAIN, T2T, VIT
from benchmarking.plot import plot
from benchmarking.race import Result, race
from benchmarking.targets import Target, show_targets
from vitexport.bundle.reading import open_bundle

TITLES = {T2T: "T2T-ViT-14", VIT: "ViT-B"}
_TINY = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def _shared_or_built_in(name: str) -> Path:
    checkout = Path(__file__).parents[2]
    shared = checkout.parent / "shared/images" / name
    return shared if shared.is_dir() else checkout / "calibration"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--calib", type=Path, default=_shared_or_built_in("calibration"), help="calibration images"
    )
    parser.add_argument(
        "--data", type=Path, default=_shared_or_built_in("eval"), help="other ImageNet images, for accuracy"
    )
    parser.add_argument(
        "--videos",
        type=Path,
        default=Path(__file__).parents[3] / "shared/video",
        help="clips from fixed cameras",
    )
    parts = ["reuse", "frames", "images", "tune", "detector", "decoding"]
    parts += ["video", "prompts", "counting", "serving", "limits"]
    parser.add_argument("--only", choices=parts, help="by default, all")
    coco = Path(__file__).parents[3] / "shared/coco"
    parser.add_argument("--coco", type=Path, default=coco, help="with images/train and instances_val.json")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=60)
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the models here, and use those that it has"
    )
    options = parser.parse_args()
    for name in ("calib", "data"):
        if not getattr(options, name).is_dir():
            parser.error(f"{getattr(options, name)} is not a folder: pass --{name} DIR")
    if options.only in (None, "reuse", "frames") and not options.videos.is_dir():
        parser.error(f"{options.videos} is not a folder: pass --videos DIR")
    if min(options.threads, options.runs) < 1 or not options.plot.absolute().parent.is_dir():
        parser.error("--threads and --runs must be 1 or more, and --plot must be in a folder that exists")
    if options.only in (None, "detector") and not (options.coco / "instances_val.json").is_file():
        parser.error(f"{options.coco} has no instances_val.json: pass --coco DIR")
    if options.only in (None, "limits") and not shutil.which("mediamtx"):
        parser.error(f"{mediamtx.HOW_TO_GET_IT} Or choose another part with --only.")
    if options.only not in ("counting", "limits") and options.calib.resolve() == options.data.resolve():
        print("Accuracy is measured on the calibration images, which flatters it. Pass --data DIR.")
    return options


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    vnni = f", {'without' if rivals.saturates() else 'with'} VNNI" if is_x86 else ""
    return f"{name[1] if name else platform.machine()}{vnni}{' and AMX' * ('amx_int8' in info)}"


def quantize(folder: Path, calib: Path) -> list[float]:
    """Its seconds and peak GB, which are kept with the files."""
    cost = folder / "quantize.json"
    if not cost.exists():
        cost.write_text(json.dumps(whole_path.measured("quantize", folder / "bundle", "--calib", calib)))
    return json.loads(cost.read_text())


def fastest(results: list[Result], model: str, name: str, agreement: float = 0) -> float:
    """The milliseconds of the fastest entry whose name starts so, among those that agree so often."""
    fitting = (each for each in results if each.entry.model == model and each.entry.name.startswith(name))
    return min(
        (each.ms for each in fitting if each.agreement is None or each.agreement >= agreement),
        default=math.inf,
    )


def plain_ms(results: list[Result], model: str) -> float:
    return next(
        each.ms
        for each in results
        if (each.entry.model, each.entry.name, each.entry.runtime) == (model, PLAIN, ORT)
    )


def show_results(results: list[Result]) -> None:
    print("\n| Model | Made by | Runs in | ms | Speed | Agrees | Top-1 |\n|---|---|---|--:|--:|--:|--:|")
    for result in results:
        entry = result.entry
        name = (
            f"**{entry.name}**{entry.detail}"
            if entry.is_ours
            else f"*{entry.name}*"
            if entry.limit_scale
            else entry.name
        )
        shares = " | ".join(
            "" if share is None else f"{share:.1%}" for share in (result.agreement, result.top1)
        )
        speed = plain_ms(results, entry.model) / result.ms
        row = [TITLES[entry.model], name, entry.runtime, f"{result.ms:.1f}", f"{speed:.2f}x", shares]
        print(f"| {' | '.join(row)} |", flush=True)


def speed_targets(results: list[Result]) -> Iterator[Target]:
    dynamic = {each.entry.model: each.ms for each in results if each.entry.name == DYNAMIC}
    yield (
        "T2T-ViT-14 FP32 against the plain export",
        plain_ms(results, T2T) / fastest(results, T2T, FP32),
        ">=",
        1.25,
    )
    yield "T2T-ViT-14 INT8 against `quantize_dynamic`", dynamic[T2T] / fastest(results, T2T, INT8), ">=", 1.3
    yield (
        "ViT-B INT8 at 98% agreement, against `quantize_dynamic`",
        dynamic[VIT] / fastest(results, VIT, INT8, 0.98),
        ">=",
        1.2,
    )
    ours = fastest(results, VIT, "vitexport", 0.97)
    others = (each for each in results if not each.entry.is_ours and (each.agreement or 0) >= 0.97)
    yield (
        "ViT-B at 97% agreement, against the fastest other tool",
        min(each.ms for each in others) / ours,
        ">=",
        1.75 if rivals.saturates() else 1.55,
    )


def whole_path_targets(root: Path, options: argparse.Namespace) -> Iterator[Target]:
    for model, title in TITLES.items():
        share = whole_path.predict_share(root / model / "bundle", options.data, options.threads)
        yield f"{title} INT8 `predict` over the folder, against the bare model's rate", share, ">=", 0.85
    yield "`vitexport --help`, against `import typer`", whole_path.help_cost(), "<=", 5
    for kind in ("images", "frames"):
        seconds, memory = whole_path.growth(
            root / T2T / "bundle", options.data, options.threads, video=kind == "frames"
        )
        yield f"Time for ten times the {kind}", seconds, "<=", 11
        yield f"Peak memory for ten times the {kind}", memory, "<=", 1.05


def image_targets(root: Path, options: argparse.Namespace, setting: str) -> list[Target]:
    """Also prints the race, and plots it."""
    # In a process of its own, so that the memory and the threads that this takes are gone by the race.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.starmap(
            entries.make_files, [(name, root / name, options.calib, options.threads) for name in TITLES]
        )
    _, (seconds, gigabytes) = (quantize(root / name, options.calib) for name in TITLES)
    targets = list(whole_path_targets(root, options))
    racing = [entry for name in TITLES for entry in entries.open_entries(name, root / name, options.threads)]
    results = race(racing, open_bundle(root / VIT / "bundle"), options.data, options.runs)

    print(f"\nMedians of {options.runs} runs:")
    show_results(results)
    plot([each for each in results if each.entry.model == VIT], f"ViT-B on {setting}", options.plot)
    print(f"\nWrote {options.plot}", flush=True)
    return [
        *speed_targets(results),
        *tuned.against_nncf(results),
        *targets,
        ("Quantizing ViT-B, in FP32 inferences", 1000 * seconds / fastest(results, VIT, FP32), "<=", 2000),
        ("Quantizing ViT-B, peak GB", gigabytes, "<=", 3),
    ]


def serving_targets(root: Path, options: argparse.Namespace) -> Iterator[Target]:
    """ViT-Tiny is the hardest case: the less the model takes, the more the rest shows."""
    small = root / "tiny/bundle"
    if not small.exists():
        whole_path.measured("onnx", _TINY, "--batch", "1:8", "--int8", "--calib", options.calib, "-o", small)
    for name in TITLES:
        entries.own_bundle(name, root / name)
        quantize(root / name, options.calib)
    for title, bundle in (
        *((title, root / name / "bundle") for name, title in TITLES.items()),
        ("ViT-Tiny", small),
    ):
        yield from serving.rate(title, bundle, options.data, options.threads)
    yield from serving.memory(small, options.data, options.threads)
    yield from cameras.targets(small, options.threads, 10, keeps_up=True)
    yield from cameras.targets(small, options.threads, 30, keeps_up=False)


def main() -> None:
    options = parse_options()
    warnings.simplefilter("ignore")
    setting = f"{describe_cpu()}; {options.threads} threads"
    print(setting, flush=True)
    targets = []
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as place:
        if options.only in (None, "reuse"):
            targets += reuse.targets(Path(place), options.videos, options.threads)
        if options.only in (None, "frames"):
            targets += frames.targets(Path(place), _TINY, options.videos)
        if options.only in (None, "images"):
            targets += image_targets(Path(place), options, setting)
        if options.only == "tune":  # The images' race has its rows too.
            show_results(results := tuned.classifier(Path(place, VIT), options))
            targets += tuned.against_nncf(results)
        if options.only in (None, "detector"):
            targets += tuned.detector(Path(place, "detr"), options)
        if options.only in (None, "decoding"):
            bundles = {title: entries.own_bundle(name, Path(place, name)) for name, title in TITLES.items()}
            targets += decoding.targets(bundles, options.data)
        if options.only in (None, "video"):
            targets += video.targets(Path(place), options.threads)
        if options.only in (None, "prompts"):
            targets += prompts.targets(Path(place, "sam"), options.threads)
        if options.only in (None, "counting"):
            targets += counting.targets(Path(place))
        if options.only in (None, "serving"):
            targets += serving_targets(Path(place), options)
        if options.only in (None, "limits"):
            targets += limits.targets(Path(place, "limits"), _TINY, options.threads)
    sys.exit(0 if show_targets(targets) else 1)


if __name__ == "__main__":
    main()
