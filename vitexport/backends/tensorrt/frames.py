"""The engines for one size of frame, with which the host only decodes it and reads a short result."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from vitexport.backends.pipeline import Pipeline, State
from vitexport.backends.reuse import ReuseGraphs
from vitexport.backends.runner import Closable, Feeds, Runner, RunSpec
from vitexport.backends.tensorrt.cuda import DeviceArray
from vitexport.backends.tensorrt.frame_graphs import CELLS, CHROMA, COLOURS, LUMA, FrameGraphs
from vitexport.backends.tensorrt.run import TensorRtRunner
from vitexport.bundle import FP16, Array, Bundle, Size
from vitexport.media.frames import VideoFrame
from vitexport.names import INPUT
from vitexport.tasks.task import Task


def built_frames(bundle: Bundle) -> list[Size]:
    """The sizes of frame that it has engines for."""
    names = (each.name for each in bundle.path.glob("engines/*.engine"))
    found = filter(None, (re.fullmatch(r"fp16-frame-(\d+)x(\d+)\.engine", name) for name in names))
    return sorted((int(each[2]), int(each[1])) for each in found)


@dataclass(frozen=True, eq=False)
class FrameEngines(Closable):
    """They serve the model's engines of every precision."""

    before: Runner
    after: Runner | None = None

    @classmethod
    def open(cls, bundle: Bundle, frame: Size) -> "FrameEngines":
        spec, graphs = RunSpec(FP16, "tensorrt"), FrameGraphs(bundle.manifest, frame).graphs
        with ExitStack() as cleanup:
            runners = [cleanup.enter_context(TensorRtRunner.open(bundle, each, spec)) for each in graphs]
            cleanup.pop_all()
        return cls(*runners)

    @property
    def runners(self) -> list[Runner]:
        return [self.before, *filter(None, [self.after])]

    def preprocess(self, frame: VideoFrame) -> DeviceArray:
        planes = zip((LUMA, CHROMA, COLOURS), frame.as_nv12(), strict=True)
        outputs = self.before.infer({name: each[None] for name, each in planes})
        cells = outputs[CELLS][0] if CELLS in outputs else None
        return replace(outputs[INPUT], shape=outputs[INPUT].shape[1:], cells=cells)

    def shortening(self, pipeline: Pipeline, task: Task) -> Pipeline:
        return _Shortening(pipeline, self.after, task) if self.after else pipeline

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


class _Shortening(Pipeline):
    """It shares another's runner, and copies all its outputs only if the short ones will not do."""

    def __init__(self, whole: Pipeline, after: Runner, task: Task) -> None:
        super().__init__(whole.manifest, whole.spec, _keeping_outputs(whole.runners))
        self._after, self._task, self.overlaps = after, task, False

    def new_state(self, reuse: ReuseGraphs | None = None) -> State | None:
        return super().new_state(reuse and replace(reuse, runners=_keeping_outputs(reuse.runners)))

    def _first(self, outputs: Feeds, count: int) -> dict[str, Array]:
        found = self._after.infer({each.name: outputs[each.name] for each in self._after.graph.inputs})
        short = {name: each[:count] for name, each in found.items()}
        return short if self._task.suffices(short) else super()._first(outputs, count)


def _keeping_outputs(runners: Sequence[Runner]) -> list[Runner]:
    return [each.keeping_outputs() for each in runners if isinstance(each, TensorRtRunner)]
