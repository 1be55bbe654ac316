"""The host's CPU time for a 1080p frame with `trt --frame`, beside decoding alone. The GPU is a fake."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from statistics import median
from threading import Event
from unittest.mock import patch

import av

import vitexport
from benchmarking.targets import Target
from tests.support import fakes
from vitexport.data.stretches import list_videos
from vitexport.predict.files import from_files

_FRAMES, _ROUNDS, _BIT_RATE = 300, 9, 8_000_000


def targets(folder: Path, name: str, videos: Path) -> Iterator[Target]:
    clip = _at_1080p(max(list_videos(videos), key=lambda each: each.stat().st_size), folder / "1080p.mp4")
    if not (bundle := folder / "frames").exists():
        vitexport.export(name, output=bundle, fp16=True)
    with patch.dict(sys.modules, fakes.modules(gpu := fakes.Gpu())):
        vitexport.build_engine(bundle, frame="1920x1080")
        with vitexport.load(bundle) as model:
            list(model.stream(clip, duration=0.1))
            on_the_cpu = replace(model.configure(decode="fast"), engines_for=None)
            runs: dict[str, Callable[[], Iterator[object]]] = {
                "Decoding alone": lambda: _decoded(clip),
                "With the frame's engine": lambda: model.stream(clip),
                "With fast decoding on the CPU": lambda: from_files([str(clip)], on_the_cpu, Event()),
            }
            # The GPU's copies and kernels cost the host nothing, and nor must the fake's checks.
            with patch.multiple(gpu, enqueue=lambda *_: None, view=lambda *_: None):
                times = [[_cpu_ms(each) for each in runs.values()] for _ in range(_ROUNDS)]
    print("\n| CPU time for a frame | ms | Against decoding |\n|---|--:|--:|")
    ratios = [median(each[place] / each[0] for each in times) for place in range(len(runs))]
    for name, each, ratio in zip(runs, zip(*times, strict=True), ratios, strict=True):
        print(f"| {name} | {median(each):.2f} | {ratio:.2f}x |", flush=True)
    yield "The host's CPU time for a 1080p frame, against decoding it", ratios[1], "<=", 1.2


def _at_1080p(source: Path, target: Path) -> Path:
    """In H.264, at a security camera's bit rate."""
    with av.open(str(source)) as given, av.open(str(target), "w") as made:
        stream = made.add_stream("libx264", rate=30, width=1920, height=1080, bit_rate=_BIT_RATE)
        stream.options = {"preset": "veryfast", "bf": "0"}
        for number, frame in zip(range(_FRAMES), given.decode(video=0), strict=False):
            large = frame.reformat(1920, 1080, interpolation="BICUBIC")
            large.pts, large.time_base, large.pict_type = number, Fraction(1, 30), 0
            made.mux(stream.encode(large))
        made.mux(stream.encode())
    return target


def _decoded(clip: Path) -> Iterator[object]:
    with av.open(str(clip)) as container:
        yield from container.decode(video=0)


def _cpu_ms(run: Callable[[], Iterator[object]]) -> float:
    """For each frame, over all threads."""
    start = time.process_time()
    frames = sum(1 for _ in run())
    return 1000 * (time.process_time() - start) / frames
