"""What tracking, a line, a zone and a broker add to a frame of 20 objects, in CPU time and in memory.

The model's outputs are those of simulated traffic, so that nothing but their way to a result is timed.
"""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import vitexport
from benchmarking.memory import resident_bytes
from benchmarking.targets import Target
from tests.support import traffic
from tests.support.broker import Broker

_FRAMES, _ROUNDS, _ROUND, _RATE = 100_000, 20, 250, 25
_LINE, _ZONE = "middle=96,0,96,108", "block=60,0,130,0,130,108,60,108"
_FRAME = np.zeros((108, 192, 3), np.uint8)
"""A tenth of the road's size, since preprocessing is the same with or without counting."""


def targets(folder: Path) -> list[Target]:
    from tests.support import dense

    stated = dense.AS_DETR | {"labels": traffic.LABELS, "size": dense.SIZE, "crop": "squash"}
    bundle = vitexport.export(dense.Detector(), output=folder / "counting", **stated)
    # In a new process, where no memory that the export has freed can hide a leak.
    with (
        TemporaryDirectory() as scratch,
        Broker(Path(scratch), subscribes=False) as broker,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(_measure, (bundle.path, broker.url))


def _measure(bundle: Path, broker: str) -> list[Target]:
    with vitexport.load(bundle, threads=1) as model:
        options = {"classes": "car,truck", "line": _LINE, "zone": _ZONE, "mqtt": broker}
        plain, counting = _pusher(model), _pusher(model, **options)
        rounds = [[_milliseconds(each) for each in (plain, counting)] for _ in range(_ROUNDS)]
        before = _megabytes()
        for _ in range(_FRAMES):
            last = counting()
        growth = _megabytes() - before
    added, without = median(both - alone for alone, both in rounds), median(alone for alone, _ in rounds)
    print(f"A frame takes {without:.2f} ms of CPU time, and {added:.2f} ms more with counting.")
    wanted = traffic.Road().crossings(last.time)
    print(
        f"{last.detections.tracks.max():,} tracks gave {last.counts['middle']}. The truth is {wanted}.",
        flush=True,
    )
    errors = sum(abs(last.counts["middle"][way] - wanted[way]) for way in wanted)
    return [
        ("Counting 20 objects, added ms of CPU time a frame", added, "<=", 2),
        (f"Counting, MB of growth over {_FRAMES:,} frames from {before:.0f} MB", growth, "<=", 2),
        ("Counting, share of crossings that are wrong", errors / sum(wanted.values()), "<=", 0.01),
    ]


def _pusher(model: vitexport.Predictor, **options: str) -> Callable[[], vitexport.Prediction]:
    session, road, indices = model.session(**options), traffic.Road(), count()

    def push() -> vitexport.Prediction:
        rows = road.rows(now := next(indices) / _RATE)
        logits, boxes = np.zeros((1, 24, 4), np.float32), np.zeros((1, 24, 4), np.float32)
        logits[0, np.arange(len(rows)), rows[:, 4].astype(int)] = np.log(3 * rows[:, 5] / (1 - rows[:, 5]))
        logits[0, len(rows) :, 3] = 9
        boxes[0, : len(rows)] = rows[:, :4] / (traffic.SIZE[::-1] * 2)
        model.pipelines[0].runners[0].infer = lambda _: {"logits": logits, "boxes": boxes}
        model.line(prediction := session.push(_FRAME, now))
        return prediction

    return push


def _milliseconds(push: Callable[[], object]) -> float:
    """Of all the process's threads, so the broker's client is in it."""
    start = time.process_time()
    for _ in range(_ROUND):
        push()
    return 1000 * (time.process_time() - start) / _ROUND


def _megabytes() -> float:
    gc.collect()
    return resident_bytes(os.getpid(), "VmRSS") / 1e6
