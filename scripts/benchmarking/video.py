"""ViViT-B at 32 frames, with random weights: what streaming gains, and what long inputs cost in memory."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

import vitexport
from benchmarking.targets import Target
from benchmarking.whole_path import measured
from vitexport.data.calibration import built_in_photos
from vitexport.media.images import read_image

_ATTENTION_GB = round(12 * 12 * 3137**2 * 4 / 1e9, 1)
"""Of all layers and heads, in FP32."""
_FRAME_RATE = 25
_RUNS = 9
_SMALL_MODEL = """
from torch import nn

features = nn.Conv3d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()
model = nn.Sequential(*features, nn.Linear(8, 5))
"""


def targets(root: Path, threads: int) -> Iterator[Target]:
    yield from _streaming(root / "encoder", threads)
    yield from _many_tokens(root / "unfactorised", threads)
    yield _long_video(root, threads)


def _streaming(folder: Path, threads: int) -> Iterator[Target]:
    measured("onnx", "vivit_b_16x2_fe", "--random-weights", "-o", folder)
    whole, window = vitexport.bench(folder, backend="cpu", threads=threads, runs=_RUNS).stages
    print(f"A whole clip takes {whole.p50_ms:.0f} ms, and a new window {window.p50_ms:.0f} ms.", flush=True)
    yield "A streamed window, against the whole clip", window.speedup, ">=", 10

    video = _write_video(folder / "clip.mp4", seconds=3)
    logits = []
    for streaming in (False, True):
        with vitexport.load(folder, backend="cpu", threads=threads, streaming=streaming) as model:
            logits.append(model.run(model.preprocess(video)[None]))
    yield "Largest difference between their logits", float(np.abs(np.subtract(*logits)).max()), "<=", 1e-4


def _many_tokens(folder: Path, threads: int) -> Iterator[Target]:
    _, gigabytes = measured("onnx", "vivit_b_16x2", "--random-weights", "--fp16", "-o", folder)
    yield "Exporting 3,137 tokens with FP16, peak GB", gigabytes, "<=", _ATTENTION_GB
    video = _write_video(folder / "clip.mp4", seconds=3)
    _, gigabytes = measured("predict", folder, video, "--views", 1, "--threads", threads)
    yield "Predicting 3,137 tokens, peak GB", gigabytes, "<=", _ATTENTION_GB


def _long_video(root: Path, threads: int) -> Target:
    """The model is small, so that its own memory hides no growth."""
    (root / "small.py").write_text(_SMALL_MODEL)
    folder = root / "small"
    options = ("--frames", 32, "--size", 64, "--preprocessing", "imagenet")
    measured("onnx", f"{root / 'small.py'}:model", *options, "-o", folder)
    minute, hour = (
        measured("predict", folder, _write_video(folder / "long.mp4", seconds), "--threads", threads)[1]
        for seconds in (60, 3600)
    )
    return "Peak memory for an hour of video, against a minute", hour / minute, "<=", 1.05


def _write_video(target: Path, seconds: int) -> Path:
    stills = [np.asarray(read_image(photo).resize((320, 240))) for photo in built_in_photos()]
    held = [still for still in stills for _ in range(5)]
    with av.open(target, "w") as container:
        stream = container.add_stream("mpeg4", rate=_FRAME_RATE, width=320, height=240)
        for still in islice(cycle(held), seconds * _FRAME_RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(still, format="rgb24")))
        container.mux(stream.encode())
    return target
