"""Running a reference and every stage on the same images, here or in a cluster's worker."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vitexport import extras
from vitexport.backends.choice import NotRun, open_each, open_runner
from vitexport.backends.runner import Ran, Runner, RunSpec
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check, Size
from vitexport.data.datasets import Sample
from vitexport.data.fingerprints import fingerprint
from vitexport.errors import InputError, warn
from vitexport.media.preprocess import sample_of
from vitexport.media.sources import read_clip
from vitexport.verify import checks
from vitexport.verify.reference import open_reference


@dataclass(frozen=True)
class Compared:
    """One image's outputs."""

    sample: Sample
    fingerprint: str
    wanted: Floats
    outputs: list[Floats]
    """Of each stage."""
    size: Size
    truth: Any
    """For the task's scorer, if the image is labelled."""


class _Read(NamedTuple):
    sample: Sample
    fingerprint: str
    pixels: Pixels
    size: Size
    truth: Any


@dataclass(frozen=True)
class Setup:
    reference: str
    stages: list[Ran]
    not_run: list[NotRun]
    stored: dict[int, Check]
    """For the stage that is itself the reference, by its place: its check on the stored images."""


class Comparer:
    def __init__(self, bundle: Bundle, specs: list[RunSpec], cleanup: ExitStack, *, pytorch: bool) -> None:
        self._manifest = bundle.manifest
        not_run: list[NotRun] = []
        opened = open_each(bundle, specs, not_run, open_faithful)
        self._runners = [cleanup.enter_context(runner) for runner in opened]
        self._reference = reference = open_reference(bundle, self._runners, cleanup, pytorch=pytorch)
        stored = {
            place: reference.on_stored_images
            for place, runner in enumerate(self._runners)
            if runner is reference.runner
        }
        self.setup = Setup(
            reference.name, [Ran(each.spec, each.how) for each in self._runners], not_run, stored
        )

    def compare(self, samples: Iterable[Sample]) -> Iterator[Compared | InputError]:
        """For each sample, its outputs or why it cannot be read. Of a video, the middle clip is taken."""
        read = map(self._read, samples)
        while group := list(islice(read, self._manifest.input.batches[-1])):
            yield from (each for each in group if isinstance(each, InputError))
            if good := [each for each in group if not isinstance(each, InputError)]:
                batch = np.stack([each.pixels for each in good])
                wanted = self._reference.run(batch)
                outputs = [
                    wanted if each is self._reference.runner else each.run(batch) for each in self._runners
                ]
                for row, (sample, known_by, _, size, truth) in enumerate(good):
                    yield Compared(
                        sample, known_by, wanted[row], [each[row] for each in outputs], size, truth
                    )

    def _read(self, sample: Sample) -> _Read | InputError:
        recipe = self._manifest.preprocessing
        try:
            clip = read_clip(sample.path, recipe)
            size = clip[0].height, clip[0].width
            return _Read(sample, fingerprint(clip), sample_of(clip, recipe), size, sample.truth(size))
        except InputError as error:
            return error


def open_faithful(bundle: Bundle, spec: RunSpec) -> Runner:
    """With FP16 really rounded, which a CPU would skip."""
    if spec.is_widened and spec.backend == "cpu":
        if extras.has_onnx_tooling():
            return checks.rounding_runner(bundle, spec)
        name = spec.variant.onnx
        warn(f"Without the [export] extra the CPU widens {name} to FP32, so its rounding is not checked.")
    return open_runner(bundle, spec)
