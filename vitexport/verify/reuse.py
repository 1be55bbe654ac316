"""The checks of token reuse: frame by frame on videos, and that a back end runs its graphs rightly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from vitexport import progress
from vitexport.backends.pipeline import Pipeline, pipeline_class
from vitexport.backends.reuse import ReuseGraphs, open_reuse, update
from vitexport.backends.runner import Feeds, Runner
from vitexport.bundle import Bundle, Check, Floats, Size
from vitexport.data.stretches import Stretch
from vitexport.errors import InputError, warn
from vitexport.predict.predictor import Predictor
from vitexport.predict.run import Stream
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.rows import joined
from vitexport.verify import checks
from vitexport.verify.drift import Drift


class Played(NamedTuple):
    stretches: Sequence[Stretch]
    rows: list[Floats]
    """For each stretch, the outputs of each of its frames or clips."""
    work: float


def play(pipeline: Pipeline, stretches: Sequence[Stretch], graphs: ReuseGraphs | None = None) -> Played:
    """Each stretch goes the way that `predict` takes a video."""
    run = replace(Predictor([pipeline]).configure(), reuse_at=lambda _: graphs)
    rows, work = [], []
    for stretch in progress.track(stretches, f"Running {pipeline.spec.precision} on the videos"):
        jobs = Stream(run, Prediction(None, [])).sliding(stretch.frames())
        found = []
        for sample in run.scheduler.run([job()].copy for job in jobs):
            found.append(run.task.flat.thin(joined(each[None] for each in sample.output.result().values())))
            work.append(1.0 if sample.prediction.work is None else sample.prediction.work)
        rows.append(np.concatenate(found))
    return Played(stretches, rows, fmean(work))


def drift_between(bundle: Bundle, pipeline: Pipeline, got: list[Floats], wanted: list[Floats]) -> Drift:
    """The frames of a stretch are much alike, so it counts as one image.

    A pass rests on the number of stretches, and in the scale of the error each built-in photo weighs as one.
    """
    photos, frames = bundle.references(pipeline.spec.size)[1], sum(map(len, wanted)) // len(wanted)
    drift = checks.new_drift(pipeline.manifest, photos.repeat(frames, axis=0))
    for ours, theirs in zip(got, wanted, strict=True):
        drift.add(ours, theirs)
    drift.rest_on(len(wanted))
    return drift


class _Rewriting(Runner):
    """It runs each graph of token reuse on one image, after erasing the state that the graph must write.

    Sound ones then give what the whole model does.
    """

    def __init__(self, plain: Runner, graphs: ReuseGraphs, size: Size) -> None:
        self._patches = math.prod(np.floor_divide(size, graphs.settings.patch))
        self.graph, self.spec, self.where, self.note = plain.graph, plain.spec, plain.where, plain.note
        self.what, self._graphs = ", ".join(each.what for each in graphs.runners), graphs

    def infer(self, feeds: Feeds) -> dict[str, Any]:
        *some, whole = self._graphs.runners
        outputs, settings = whole.infer(feeds), self._graphs.settings
        total = self._patches
        for runner, count in zip(some, settings.patches, strict=True):
            patches = np.linspace(0, total - 1, count).astype(np.int64)
            for each in (each for each in runner.graph.outputs if each.updates):
                outputs[each.name] = state = np.array(outputs[each.name])
                state[0, patches - total] = 0
            outputs = update(runner, feeds, patches, outputs)
        return {each.name: outputs[each.name] for each in self.graph.outputs}


def check_graphs(bundle: Bundle, pipeline: Pipeline, graphs: ReuseGraphs) -> Check:
    """On the built-in photos, by the gate of the files that they were made from."""
    runners = [
        _Rewriting(pipeline.runners[0], graphs, pipeline.manifest.preprocessing.size),
        *pipeline.runners[1:],
    ]
    own = pipeline_class(bundle.manifest, pipeline.spec.pipeline)(bundle.manifest, pipeline.spec, runners)
    return checks.check_on_references(bundle, own)


def open_checked(bundle: Bundle, pipeline: Pipeline) -> ReuseGraphs | None:
    """Kernels that no gate has run on are checked as they load."""
    try:
        graphs = open_reuse(bundle, pipeline.runners[0])
    except InputError as error:
        if pipeline.spec.backend != "tensorrt":
            raise
        warn(f"Every frame runs whole. {error}")
        return None
    if graphs and graphs.runners and (fix := graphs.runners[0].fix_if_it_drifts):
        checks.enforce(check_graphs(bundle, pipeline, graphs), fix)
    return graphs
