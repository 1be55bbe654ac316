"""One call's way from frames to samples, and from the model's outputs to predictions."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from vitexport.backends.pipeline import Pipeline, State
from vitexport.backends.reuse import ReuseGraphs
from vitexport.backends.tensorrt.cuda import DeviceArray
from vitexport.backends.tensorrt.frames import FrameEngines
from vitexport.bundle import Floats, Pixels, Preprocessing, Size, Tensors, nearest
from vitexport.errors import GateError, InputError, VitexportError, opt, warn
from vitexport.media.bands import Picture
from vitexport.media.clips import Views, Window, note_if_short, spread
from vitexport.media.frames import Frame, VideoFrame
from vitexport.media.preprocess import preprocess_clip
from vitexport.media.sources import Reader, Video
from vitexport.media.video.reading import Report
from vitexport.names import FEATURES, INPUT, OUTPUT
from vitexport.predict.ahead import working_ahead
from vitexport.predict.analytics import Analytics, Scene
from vitexport.predict.scheduler import Sample, Scheduler
from vitexport.redaction import without_url_passwords
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.prompting import Prompt
from vitexport.tasks.task import Task

Job = Callable[..., Sample]
"""It decodes and preprocesses one sample, on any thread. Keywords are fields for its prediction."""


@dataclass(frozen=True)
class Run:
    """A predictor with the options of one call."""

    scheduler: Scheduler
    reader: Reader
    tasks: Mapping[Size, Task]
    pipeline_at: Callable[[Size], Pipeline]
    """It raises an InputError for a size that cannot run here."""
    views: Views | None = None
    every: int = 1
    hop: int = 1
    duration: float = math.inf
    top: int = 5
    prompt: Prompt = field(default_factory=Prompt)
    head: Floats | None = None
    """For a zero-shot model's new prompts: what its features are multiplied by."""
    analytics: Analytics = field(default_factory=Analytics)
    reuse_at: Callable[[Size], ReuseGraphs | None] | None = None
    """By the input size."""
    engines_for: Callable[[Size], FrameEngines | None] | None = None
    """By the frame's size."""

    @property
    def task(self) -> Task:
        """For all but decoding, since the sizes' tasks differ in nothing else."""
        return next(iter(self.tasks.values()))

    def asking(self, top: int, threshold: float | None) -> "Run":
        if top < 1:
            raise InputError(f"The top {top} classes are none.", "Ask for 1 or more.")
        if (top, threshold) == (self.top, None):
            return self
        tasks = {size: task.with_threshold(threshold) for size, task in self.tasks.items()}
        analytics = replace(self.analytics, then=self.analytics.then and self.analytics.then.with_top(top))
        return replace(self, tasks=tasks, top=top, analytics=analytics)

    def pointed_at(self, prompt: Prompt) -> "Run":
        """An empty prompt leaves its own."""
        self.task.require_takes(prompt)
        return replace(self, prompt=prompt) if prompt else self

    def require_prompt(self) -> "Run":
        if self.task.needs_prompt and not self.prompt:
            raise InputError(
                "This model segments the object that it is pointed at.",
                f"Pass {opt.points} for a point on it, or {opt.box} for a box round it.",
            )
        return self

    def open(self, given: object) -> Frame | Video:
        """What is to get one prediction."""
        takes_videos = bool(self.views or self.reader.preprocessing.frames)
        if isinstance(opened := self.reader.open(given, takes_arrays=takes_videos), Frame) or takes_videos:
            return opened
        raise InputError(
            f"{opened.content} is a video, and this model takes images.",
            "stream() predicts for each frame, and predict(views=8) once for all.",
        )

    def whole(self, opened: Frame | Video) -> Iterator[Job]:
        return Stream(self, Prediction(opened.source, [])).whole(opened)

    def now(self, samples: Iterable[Sample]) -> Prediction:
        """For one sample or its views, on the caller's thread alone."""
        return next(self._predictions(self.scheduler.run([each].copy for each in samples)))

    def in_order(self, jobs: Generator[Job, None, None]) -> Generator[Prediction, None, None]:
        """The next batch is read while this one runs, and on a GPU it is uploaded too."""
        with working_ahead(jobs, self.scheduler.batch) as samples:
            yield from self.in_batches(samples)

    def in_batches(self, samples: Iterator[Sample]) -> Iterator[Prediction]:
        turns = (batch.copy for batch in iter(lambda: list(islice(samples, self.scheduler.batch)), []))
        return self._predictions(self.scheduler.run(turns, has_more=lambda: True))

    def scene(self, camera: int | None = None, *, is_still: bool = False) -> Scene | None:
        return Scene(self.analytics, self.task, camera, is_still=is_still) if self.analytics else None

    def decode(self, sample: Sample, views: Sequence[Tensors] = ()) -> Prediction:
        """From its own output, which must be done, or from those of its views."""
        if sample.prediction.error:
            return sample.prediction
        assert sample.pipeline
        outputs = _mean(views) if views else sample.output.result()
        if not all(np.isfinite(each).all() for each in outputs.values()):
            precision = self.scheduler.spec.precision
            raise GateError(f"The {precision} model gave NaN or infinity.", f"Use {opt.precision('fp32')}.")
        if self.head is not None:
            outputs = {**outputs, OUTPUT: outputs[FEATURES] @ self.head}
        tasks = self._tasks_for_tracking if (scene := sample.scene) and scene.tracker else self.tasks
        task = tasks[sample.pipeline.manifest.preprocessing.size]
        prediction = task.decode(outputs, sample.prediction, self.top)
        if scene:
            prediction = scene.update(prediction, sample.frame)
        if sample.arrival is None:
            return prediction
        latency = time.perf_counter() - sample.arrival
        return replace(prediction, timestamp=time.time() - latency, latency_ms=1000 * latency)

    def failed(self, into: Prediction, error: VitexportError) -> Sample:
        """It takes the place of a result. A camera's says when."""
        now = None if into.camera is None else time.time()
        source = into.source and without_url_passwords(into.source)
        known = replace(into, source=source, error=str(error), timestamp=now)
        (sample := Sample(prediction=known)).output.set_exception(error)
        return sample

    def guarded(self, into: Prediction, job: Job, **known: Any) -> Sample:
        """A bad file or frame is only its own error."""
        try:
            return job(**known)
        except InputError as error:
            return self.failed(into, error)

    def on_gpu(self, frame: VideoFrame) -> DeviceArray | None:
        """Preprocessed there, if it has an engine for such frames."""
        engines = self.engines_for(frame.size) if self.engines_for else None
        return engines.preprocess(frame) if engines else None

    def shortening(self, size: Size, frame: Size) -> Pipeline:
        """The pipeline at an input size, for frames that were preprocessed on the GPU."""
        pipeline, engines = self.pipeline_at(size), self.engines_for and self.engines_for(frame)
        if engines and self.head is None and frame not in self._shortening:
            tasks = self._tasks_for_tracking if self.analytics and self.task.finds_objects else self.tasks
            self._shortening.setdefault(frame, engines.shortening(pipeline, tasks[size]))
        return self._shortening.get(frame, pipeline)

    @cached_property
    def _shortening(self) -> dict[Size, Pipeline]:
        """One for all streams, so that their frames may share a batch."""
        return {}

    @cached_property
    def _tasks_for_tracking(self) -> Mapping[Size, Task]:
        return {size: task.for_tracking() for size, task in self.tasks.items()}

    def _predictions(self, samples: Iterable[Sample]) -> Iterator[Prediction]:
        views = []
        for sample in samples:
            if sample.is_view:
                views.append(sample.output.result())
            else:
                yield self.decode(sample, views)
                views = []


def _mean(views: Sequence[Tensors]) -> Tensors:
    return {name: np.mean([each[name] for each in views], axis=0) for name in views[0]}


class Stream:
    """One image, video, session or connection to a camera, with what its samples share."""

    def __init__(
        self, run: Run, into: Prediction, scene: Scene | None = None, *, is_live: bool = False
    ) -> None:
        """A camera brings its own `scene`, which outlives the connection."""
        self._run, self._into, self._scene, self._is_live = run, into, scene, is_live
        self._keeps_frames = run.analytics.then is not None
        self._sizes, self._fast = run.reader.sizes, run.reader.fast
        length, stride = self._sizes[0].frames or 1, self._sizes[0].frame_stride * run.every
        self._window: Window[Frame] = Window(length, run.hop, stride)
        self._state: dict[tuple[Pipeline, bool], State | None] = {}
        self._start: float | None = None

    def whole(self, opened: Frame | Video, report: Report = warn) -> Iterator[Job]:
        """For one prediction: its middle clip, or each of its views and then the sample that gathers them."""
        if not (views := self._run.views):
            yield partial(self.middle, opened)
            return
        reader, every = self._run.reader, self._run.every
        for images in reader.clips(opened, spread(views.clips), self._read, every, report):
            gathering = self._sample(self._sizes[0])
            yield from (partial(self._view, images, place) for place in spread(views.crops))
        yield lambda: gathering

    def middle(self, opened: Frame | Video) -> Sample:
        clip = next(self._run.reader.clips(opened, [0.5], self._preprocess))
        self._enter_scene(clip[0], is_still=True)
        return self._of_clip(clip, self._choose(clip[0]))

    def push(self, frame: Frame) -> Job | None:
        """A job, if that frame ends a clip."""
        return self._job(self._window.push(frame))

    def last(self) -> Job | None:
        return self._job(self._window.last())

    def sliding(self, frames: Iterable[Frame]) -> Iterator[Job]:
        yield from filter(None, map(self.push, frames))
        yield from filter(None, [self.last()])

    def borrow(self, given: object, time: float | None, bgr: bool) -> Frame:
        """A caller's frame, to be pushed next. It is preprocessed at once, so its buffer may be reused."""
        frame = self._run.reader.frame(given, bgr)
        self._start = self._start or frame.arrival
        if time is not None or math.isnan(frame.time):
            frame.time = frame.arrival - self._start if time is None else float(time)
        return self._preprocess(frame) if self._window.uses_next else frame

    def _choose(self, frame: Frame) -> Preprocessing:
        """Clips share their frames, and views are averaged, so all of those go by the first frame."""
        chosen = self._sizes[0] if len(self._sizes) == 1 else nearest(self._sizes, frame.size)
        if chosen.frames or self._run.views:
            self._sizes = [chosen]
        return chosen

    def _preprocess(self, frame: Frame) -> Frame:
        self._pixels(frame, self._choose(frame))
        return frame

    def _pixels(self, frame: Frame, preprocessing: Preprocessing) -> Pixels:
        run = self._run
        return frame.pixels(
            preprocessing,
            self._fast,
            run.prompt.box,
            keeps=self._keeps_frames,
            on_gpu=run.engines_for and run.on_gpu,
        )

    def _enter_scene(self, frame: Frame, *, is_still: bool = False) -> None:
        """Not in a job, so that a video whose lines do not fit gets one error, and not one for each frame."""
        self._scene = self._scene or self._run.scene(is_still=is_still)
        for region in self._scene.regions if self._scene else ():
            region.require_inside(frame.size, self._into.source or frame.source)

    def _job(self, clip: list[Frame] | None) -> Job | None:
        if clip is None:
            return None
        note_if_short(self._into.source or "The video", len(set(clip)), len(clip))
        self._enter_scene(clip[0])
        preprocessing, source = self._choose(clip[0]), self._into.source or clip[-1].source
        end = clip[-1].time if preprocessing.frames else None
        reuses = clip[-1].source is None  # A file is a photo, even in an iterator of frames.
        return partial(self._of_clip, clip, preprocessing, reuses, source=source, time=clip[0].time, end=end)

    def _read(self, frame: Frame) -> Picture:
        return frame.read(self._choose(frame), self._fast)

    def _view(self, images: list[Picture], place: float) -> Sample:
        sample = self._sample(self._sizes[0], preprocess_clip(images, self._sizes[0], place))
        return replace(sample, is_view=True)

    def _of_clip(
        self, clip: list[Frame], preprocessing: Preprocessing, reuses: bool = False, **known: Any
    ) -> Sample:
        prompt, task = self._run.prompt, self._run.tasks[preprocessing.size]
        if prompt:
            prompt.require_inside(clip[0].size)
        frames = [self._pixels(frame, preprocessing) for frame in clip]
        known |= {"size": clip[0].size, "prompt": prompt} if task.is_spatial else {}
        sample = self._sample(preprocessing, frames, reuses, **known)
        if task.takes and (others := task.feeds(prompt, clip[0].size)):
            sample.input = {INPUT: sample.input, **others}
        sample.arrival = clip[-1].arrival if self._is_live else None
        sample.scene, sample.frame = self._scene, clip[0] if self._keeps_frames else None
        return sample

    def _sample(
        self, preprocessing: Preprocessing, frames: Sequence[Pixels] = (), reuses: bool = False, **known: Any
    ) -> Sample:
        """A clip stays a list, by whose members a model knows the frames that it has seen."""
        pipeline = self._run.pipeline_at(preprocessing.size)
        if "size" in known and isinstance(frames[0], DeviceArray):
            pipeline = self._run.shortening(preprocessing.size, known["size"])
        reuse = self._run.reuse_at(preprocessing.size) if reuses and self._run.reuse_at else None
        state = self._state.setdefault((pipeline, bool(reuse)), pipeline.new_state(reuse))
        given = None if not frames else frames if preprocessing.frames else frames[0]
        return Sample(pipeline, given, replace(self._into, **known) if known else self._into, state)
