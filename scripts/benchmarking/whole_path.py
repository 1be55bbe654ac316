"""Beyond the model: predict's rate, start-up, and how time and memory grow with the input."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import av

import vitexport
from vitexport.data.folders import find_files
from vitexport.media.images import read_image
from vitexport.verify.timing import time_interleaved

_CHUNKS = 5
_FEW = 40
_MEASURED = """
import atexit, sys
from vitexport.cli.app import main
from vitexport.verify.timing import own_peak_bytes
atexit.register(lambda: print(own_peak_bytes()))
main(sys.argv[1:])
"""


def measured(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and its peak memory in GB."""
    start = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-c", _MEASURED, *map(str, arguments)], capture_output=True, text=True
    )
    if child.returncode:
        sys.exit(child.stderr)
    return time.perf_counter() - start, int(child.stdout.split()[-1]) / 1e9


def predict_share(bundle: Path, images: Path, threads: int) -> float:
    """INT8 `predict` over the folder, as a share of the bare model's rate. The two take turns."""
    paths, bare, whole = find_files(images), 0.0, 0.0
    with vitexport.load(bundle, precision="int8", backend="cpu", threads=threads) as model:
        batch = model.preprocess(paths[0])[None]
        model.run(batch)
        for part in (paths[first::_CHUNKS] for first in range(min(_CHUNKS, len(paths)))):
            start = time.perf_counter()
            for _ in part:
                model.run(batch)
            middle = time.perf_counter()
            list(model.stream(*part))
            bare, whole = bare + middle - start, whole + time.perf_counter() - middle
    return bare / whole


def help_cost() -> float:
    commands = (
        [Path(sys.executable).with_name("vitexport"), "--help"],
        [sys.executable, "-c", "import typer"],
    )
    calls = [partial(subprocess.run, command, capture_output=True, check=True) for command in commands]
    ours, typers = map(median, time_interleaved(calls, 15))
    return ours / typers


def growth(bundle: Path, images: Path, threads: int, *, video: bool) -> tuple[float, float]:
    """How many times the seconds and the memory the `predict` command takes for ten times the input."""
    paths, figures = find_files(images)[:_FEW], []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (_FEW, 10 * _FEW):
            write = _write_clip if video else _write_folder
            source = write(Path(scratch, str(count)), list(islice(cycle(paths), count)))
            figures.append(
                measured("predict", bundle, source, "--precision", "int8", "--threads", threads, "--json")
            )
    (few_seconds, few_memory), (seconds, memory) = figures
    return seconds / few_seconds, memory / few_memory


def _write_folder(target: Path, paths: list[Path]) -> Path:
    target.mkdir()
    for number, path in enumerate(paths):
        (target / f"{number}{path.suffix}").symlink_to(path.absolute())
    return target


def _write_clip(target: Path, paths: list[Path]) -> Path:
    with av.open(target := target.with_suffix(".mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=1280, height=720)
        for path in paths:
            container.mux(stream.encode(av.VideoFrame.from_image(read_image(path).resize((1280, 720)))))
        container.mux(stream.encode())
    return target
