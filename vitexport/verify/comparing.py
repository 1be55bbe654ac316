"""Running a reference and every stage on the same images, here or in a cluster's worker."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vitexport import extras
from vitexport.backends.choice import NotRun, open_each, open_pipeline
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Check, Floats, Pixels, Size
from vitexport.data.datasets import Sample
from vitexport.data.fingerprints import fingerprint
from vitexport.errors import InputError, warn
from vitexport.media.preprocess import sample_of
from vitexport.media.sources import read_clip
from vitexport.verify import checks
from vitexport.verify.checks import RunInfo
from vitexport.verify.reference import open_reference


@dataclass(frozen=True)
class Compared:
    """One image's outputs."""

    sample: Sample
    fingerprint: str
    wanted: Floats
    outputs: dict[int, Floats]
    """By their places, of the stages that have the input size which the image goes to."""
    size: Size
    input_size: Size | None
    truth: Any
    """For the task's scorer, if the image is labelled."""


class _Read(NamedTuple):
    sample: Sample
    fingerprint: str
    pixels: Pixels
    size: Size
    input_size: Size | None
    truth: Any


@dataclass(frozen=True)
class Setup:
    reference: str
    stages: list[RunInfo]
    not_run: list[NotRun]
    stored: dict[int, Check]
    """For each stage that is itself the reference, by its place: its check on the built-in photos."""


class Comparer:
    def __init__(self, bundle: Bundle, specs: list[RunSpec], cleanup: ExitStack, *, pytorch: bool) -> None:
        self._manifest = bundle.manifest
        not_run: list[NotRun] = []
        stages = [cleanup.enter_context(each) for each in open_each(bundle, specs, not_run, open_faithful)]
        self._stages: dict[Size | None, dict[int, Pipeline]] = {}
        for place, each in enumerate(stages):
            self._stages.setdefault(each.spec.size, {})[place] = each
        self._references = {
            size: open_reference(bundle, list(own.values()), cleanup, pytorch=pytorch)
            for size, own in self._stages.items()
        }
        references = [self._references[each.spec.size] for each in stages]
        self.setup = Setup(
            " and ".join(dict.fromkeys(each.name for each in references)),
            [RunInfo(each.spec, each.how) for each in stages],
            not_run,
            {
                at: each.on_built_in_photos
                for at, each in enumerate(references)
                if each.pipeline is stages[at]
            },
        )

    def compare(self, samples: Iterable[Sample]) -> Iterator[Compared | InputError]:
        """For each sample, its outputs or why it has none. Of a video, the middle clip is taken."""
        read = map(self._read, samples)
        while group := list(islice(read, self._manifest.input.batches[-1])):
            yield from (each for each in group if isinstance(each, InputError))
            for size, stages in self._stages.items():
                if good := [each for each in group if isinstance(each, _Read) and each.input_size == size]:
                    batch, reference = np.stack([each.pixels for each in good]), self._references[size]
                    wanted = reference.run(batch)
                    outputs = {
                        place: wanted if each is reference.pipeline else checks.rows(each, batch)
                        for place, each in stages.items()
                    }
                    for row, (sample, known_by, _, own_size, _, truth) in enumerate(good):
                        own = {place: each[row] for place, each in outputs.items()}
                        yield Compared(sample, known_by, wanted[row], own, own_size, size, truth)

    def _read(self, sample: Sample) -> _Read | InputError:
        try:
            clip = read_clip(sample.path, self._manifest.preprocessing)
            size = clip[0].height, clip[0].width
            sized = self._manifest.nearest(size)
            if sized.graph.size not in self._stages:
                raise InputError(
                    f"{sample.path} goes to the size {sized.graph.name}, which does not run here.",
                    "Build its engine too.",
                )
            pixels = sample_of(clip, sized.preprocessing)
            return _Read(sample, fingerprint(clip), pixels, size, sized.graph.size, sample.truth(size))
        except InputError as error:
            return error


def open_faithful(bundle: Bundle, spec: RunSpec) -> Pipeline:
    """With FP16 really rounded, which a CPU would skip."""
    if spec.is_widened and spec.backend == "cpu":
        if extras.has_onnx_tooling():
            return checks.open_rounding(bundle, spec)
        name = spec.onnx(spec.graphs(bundle.manifest)[0])
        warn(f"Without the [export] extra the CPU widens {name} to FP32, so its rounding is not checked.")
    return open_pipeline(bundle, spec)
