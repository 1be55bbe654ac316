"""One interleaved timing of all entries, and their accuracy."""

import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarking.entries import VIT, Entry
from vitexport.bundle.reading import Bundle
from vitexport.data.datasets import read_dataset
from vitexport.media.images import read_image
from vitexport.media.preprocess import preprocess

_WARM_UP_ROUNDS = 3
_SETTLE_SECONDS = 0.02
"""PyTorch's and OpenVINO's idle threads spin for a moment, on the cores that the next entry needs."""


@dataclass(frozen=True)
class Result:
    entry: Entry
    ms: float
    agreement: float | None = None
    top1: float | None = None


def race(entries: list[Entry], bundle: Bundle, images: Path, rounds: int) -> list[Result]:
    """`bundle` is ViT-B's, whose PyTorch entry comes first among that model's."""
    milliseconds = time_in_turns(entries, np.ascontiguousarray(bundle.references()[0][:1]), rounds)
    samples = read_dataset(images, bundle.manifest)
    inputs = [preprocess(read_image(each.path), bundle.manifest.preprocessing)[None] for each in samples]
    labels, wanted, results = [each.label for each in samples], None, []
    for entry, ms in zip(entries, milliseconds, strict=True):
        if entry.model != VIT or entry.limit_scale:
            results.append(Result(entry, ms * (entry.limit_scale or 1)))
            continue
        answers = np.array([entry.run(batch).argmax() for batch in inputs])
        wanted = answers if wanted is None else wanted
        top1 = None if labels[0] is None else float(np.mean(answers == labels))
        results.append(Result(entry, ms, float(np.mean(answers == wanted)), top1))
    return results


def time_in_turns(entries: list[Entry], batch: np.ndarray, rounds: int) -> list[float]:
    """Each one's median, in milliseconds."""
    times: list[list[float]] = [[] for _ in entries]
    random = np.random.default_rng(0)
    for _ in range(_WARM_UP_ROUNDS + rounds):
        for index in random.permutation(len(entries)):
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            entries[index].run(batch)
            times[index].append(1000 * (time.perf_counter() - start))
    return [median(each[_WARM_UP_ROUNDS:]) for each in times]
