"""Fast decoding: its CPU time against the release from before it, and how often it changes a prediction."""

import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import vitexport
from benchmarking.targets import Target
from vitexport.bundle.reading import open_bundle
from vitexport.data.folders import find_files
from vitexport.media.images import read_image

RELEASE = "e148a84"
_CHECKOUT = Path(__file__).parents[2]
_ROUNDS = 25
_GRAIN = 3
"""Grey levels. It makes an enlarged photo's file about as large as a phone's."""
_INPUTS = {"720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160), "JPEG": (4000, 3000)}
_TIMER = """
import sys, time
from pathlib import Path
import av
from vitexport.media import frames
from vitexport.media.images import read_image
from vitexport.media.preprocess import Preprocessing, preprocess

is_release = not hasattr(frames, "VideoFrame")
preprocessing = Preprocessing.model_validate_json(sys.argv[1])
for path in map(Path, map(str.strip, sys.stdin)):
    if path.stem != "JPEG":
        frame = av.VideoFrame.from_image(read_image(path)).reformat(format="yuv420p")
    start = time.process_time()
    if path.stem == "JPEG":
        image = read_image(path) if is_release else read_image(path, shrink_for=preprocessing)
    elif is_release:
        image = frames.Frame.decoded(frame, 0, 1).image
    else:
        image = frames.VideoFrame(frame).shrunk_for(preprocessing)
    preprocess(image, preprocessing)
    print(1000 * (time.process_time() - start), flush=True)
"""


def targets(bundles: dict[str, Path], images: Path) -> Iterator[Target]:
    """The last bundle is ViT-B's."""
    with tempfile.TemporaryDirectory() as scratch:
        release = _unpack_release(Path(scratch, "release"))
        photo = read_image(find_files(images)[0])
        inputs = {name: _write(photo, size, Path(scratch, f"{name}.jpg")) for name, size in _INPUTS.items()}
        print(f"\n| CPU time to a tensor | Preprocessing | {RELEASE}, ms | Fast, ms | Speed |")
        print("|---|---|--:|--:|--:|")
        for title, bundle in bundles.items():
            speeds = dict(_race(title, bundle, release, inputs))
            yield f"A 1080p frame to {title}'s tensor, against {RELEASE}", speeds["1080p"], ">=", 6
            yield f"A 12-megapixel JPEG to {title}'s tensor, against {RELEASE}", speeds["JPEG"], ">=", 3.5
    report = vitexport.check(bundle, data=images, precision="fp32", backend="cpu", decode="fast")
    for medium, check in report.fast_decoding.items():
        yield (
            f"{title}'s agreement of fast with exact decoding, on {medium}",
            check.top1_agreement,
            ">=",
            0.98,
        )


def _unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "vitexport"], cwd=_CHECKOUT, capture_output=True)
    if archive.returncode:
        sys.exit(f"This needs a clone with the commit {RELEASE}: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def _write(photo: Image.Image, size: tuple[int, int], target: Path) -> Path:
    grain = np.random.default_rng(0).normal(0, _GRAIN, (*size[::-1], 1))
    Image.fromarray((np.asarray(photo.resize(size)) + grain).clip(0, 255).astype(np.uint8)).save(
        target, quality=90
    )
    return target


def _race(title: str, bundle: Path, release: Path, inputs: dict[str, Path]) -> Iterator[tuple[str, float]]:
    """A process for each version, which take turns. Each imports the package in its own folder."""
    command = [sys.executable, "-c", _TIMER, open_bundle(bundle).manifest.preprocessing.model_dump_json()]
    with ExitStack() as cleanup:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        timers = [
            cleanup.enter_context(subprocess.Popen(command, cwd=each, **pipes))
            for each in (release, _CHECKOUT)
        ]
        for name, path in inputs.items():
            before, after = zip(
                *([_time(each, path) for each in timers] for _ in range(_ROUNDS)), strict=True
            )
            speed = median(map(truediv, before, after))
            print(
                f"| {name} | {title}'s | {median(before):.1f} | {median(after):.1f} | {speed:.1f}x |",
                flush=True,
            )
            yield name, speed


def _time(timer: subprocess.Popen, path: Path) -> float:
    print(path, file=timer.stdin)
    return float(timer.stdout.readline())
