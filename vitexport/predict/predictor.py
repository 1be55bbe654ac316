"""Images, video and cameras in, predictions out."""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, overload
from weakref import WeakSet

import numpy as np
from PIL import Image

from vitexport.backends.board import find_jetson
from vitexport.backends.pipeline import Batch, Pipeline
from vitexport.backends.reuse import ReuseGraphs
from vitexport.backends.runner import Closable, RunSpec, closed
from vitexport.backends.tensorrt.frames import FrameEngines
from vitexport.backends.text import TextEncoder
from vitexport.bundle import Bundle, Pixels, Size, StrPath, format_size, nearest
from vitexport.data.text import read_prompts
from vitexport.errors import InputError, as_input_error, opt, require_count, warn
from vitexport.media.bands import as_rgb
from vitexport.media.clips import Views
from vitexport.media.frames import Fast, Frame
from vitexport.media.images import ImageLike
from vitexport.media.live.cameras import is_live, parse_cameras
from vitexport.media.sources import Reader
from vitexport.names import DEFAULT_TIMEOUT, INPUT, OUTPUT, Anchor, Decode
from vitexport.predict import annotating
from vitexport.predict.analytics import Analytics
from vitexport.predict.files import from_files
from vitexport.predict.lazy import Lazy
from vitexport.predict.live import from_cameras
from vitexport.predict.mqtt import Publisher, publishing
from vitexport.predict.run import Run
from vitexport.predict.saving import columns_of, require_savable, saving, without_own
from vitexport.predict.scheduler import Scheduler
from vitexport.predict.second_model import SecondModel
from vitexport.predict.sessions import FrameLike, Session, frames_among, from_frames
from vitexport.tasks import task_of
from vitexport.tasks.classes import Classes
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.prompting import Numbers, Prompt
from vitexport.tasks.regions import Regions
from vitexport.tasks.task import Task

if TYPE_CHECKING:
    from typing_extensions import Unpack


Then: TypeAlias = "StrPath | Predictor"
"""A second model: its bundle, or a predictor that the caller has loaded and will close."""
Prompts = StrPath | Sequence[str]
GivenViews = str | int | tuple[int, int] | None
OpenReuse = Callable[[Pipeline], ReuseGraphs | None]
OpenFrames = Callable[[Pipeline, Size], FrameEngines | None]

_MOST_APART = 1_000_000


class _Options(TypedDict, total=False):
    top: int
    bgr: bool
    views: GivenViews
    decode: Decode
    threshold: float | None
    points: Iterable[Numbers] | None
    not_points: Iterable[Numbers] | None
    box: Numbers | None
    prompts: Prompts | None
    classes: Classes | None
    zone: Regions | None
    anchor: Anchor
    then: "Then | None"


class Loaded(Closable):
    """What any predictor says about its model. `precision`, `backend` and `how` are what really runs."""

    def __init__(self, task: Task, spec: RunSpec, how: str) -> None:
        self.precision, self.backend, self.how = spec.precision, spec.backend, how
        self.task, manifest = task, task.manifest
        self.labels, self.embedding_size = task.labels, manifest.embedding_size
        self.random_weights, self.untrained = manifest.random_weights, manifest.untrained
        self.frames = manifest.preprocessing.frames
        """In a clip. None for an image model."""
        self.caveats = {"random_weights": self.random_weights or None, "untrained": self.untrained or None}
        """What each line of JSON adds to its prediction."""

    def line(self, prediction: Prediction) -> dict[str, Any]:
        """Of `predict --json`, before it is made `plain`."""
        return prediction.json_fields() | self.caveats


class Predictor(Loaded):
    """A model that is loaded in this process. Threads may share one."""

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        bundle: Bundle | None = None,
        reload: Callable[[], "Predictor"] | None = None,
        open_text: Callable[[], TextEncoder] | None = None,
        open_second: Callable[[StrPath], "Predictor"] | None = None,
        open_reuse: OpenReuse | None = None,
        open_frames: OpenFrames | None = None,
    ) -> None:
        """A pipeline for each input size that runs here. An image may go to another of the `bundle`'s."""
        self._pipelines = {each.manifest.preprocessing.size: each for each in pipelines}
        self._scheduler, self._bundle, self._reload = Scheduler(pipelines[0]), bundle, reload
        manifest, self._is_jetson = (bundle or pipelines[0]).manifest, bool(find_jetson())
        self._tasks = {each.preprocessing.size: task_of(each) for each in map(manifest.at, manifest.sizes)}
        self._sizes = [each.manifest.preprocessing for each in self._tasks.values()]
        self._open_text, self._opening, self._text = open_text, Lock(), list[TextEncoder]()
        self._open_second, self._seconds = open_second, dict[Path, Predictor]()
        # These hold no reference to the predictor, so that dropping it frees the GPU's memory at once.
        loaded, sizes = self._pipelines, self._sizes

        def for_frames(frame: Size) -> FrameEngines | None:
            pipeline = loaded.get(nearest(sizes, frame).size)
            return open_frames(pipeline, frame) if open_frames and pipeline else None

        self._reuse, self._frames = Lazy(open_reuse and (lambda it: open_reuse(loaded[it]))), Lazy(for_frames)
        self._publishers = WeakSet[Publisher]()
        self._with_features = {size: each.alone(each.runners[0]) for size, each in self._pipelines.items()}
        super().__init__(task_of(manifest), pipelines[0].spec, "; ".join(each.how for each in pipelines))

    @property
    def pipelines(self) -> list[Pipeline]:
        """Internal: those that are loaded."""
        return list(self._pipelines.values())

    def preprocess(
        self, picture: ImageLike | Sequence[ImageLike], *, bgr: bool = False, decode: Decode = "exact"
    ) -> Pixels:
        """One sample, with no batch axis. `bgr` declares an array to be in OpenCV's order."""
        run = self.configure(bgr=bgr, decode=decode)
        (job,) = run.whole(run.open(picture))
        given = job().input
        return np.asarray(given[INPUT] if isinstance(given, Mapping) else given)

    def run(self, batch: Batch) -> Any:
        """The logits or embeddings for a batch of preprocessed samples. Named outputs come in a dict.

        A model's inputs may also be given by name, in a dict. Of several sizes, the samples' own runs.
        """
        with as_input_error("These samples are not one batch", "Pass samples of one size."):
            shape = np.shape(batch.get(INPUT, ()) if isinstance(batch, Mapping) else batch)[1:]
        size = next((each.size for each in self._sizes if each.sample_shape == shape), None)
        outputs = (self._pipeline_at(size) if size else self.pipelines[0]).run(batch)
        return outputs if self.task.manifest.outputs else outputs[OUTPUT]

    @overload
    def predict(self, pictures: ImageLike, **options: "Unpack[_Options]") -> Prediction: ...
    @overload
    def predict(self, pictures: list[ImageLike], **options: "Unpack[_Options]") -> list[Prediction]: ...
    def predict(
        self,
        pictures: ImageLike | list[ImageLike],
        *,
        top: int = 5,
        bgr: bool = False,
        views: GivenViews = None,
        decode: Decode = "auto",
        threshold: float | None = None,
        points: Iterable[Numbers] | None = None,
        not_points: Iterable[Numbers] | None = None,
        box: Numbers | None = None,
        prompts: Prompts | None = None,
        classes: Classes | None = None,
        zone: Regions | None = None,
        anchor: Anchor = "middle",
        then: "Then | None" = None,
    ) -> Prediction | list[Prediction]:
        """The prediction for a path, a file's bytes, an open file, a Pillow image or an RGB array.

        A list gives a list. A video model takes a video's middle clip. With `views` such as "4x3", any model
        gives one prediction for all of it. `decode="auto"` shrinks large JPEGs and videos as they are
        decoded, if that passed the bundle's gate; "fast" always does, and shrinks arrays in the same way.
        `threshold` is the score that a class or a box needs. SAM takes `points` on an object, `not_points`
        off it, each a list of (x, y), and a `box` (x0, y0, x1, y1) round it. ViTPose takes a `box`.
        `prompts`, a list or a file of texts, are new classes for CLIP, SigLIP or OWL-ViT. `classes` keeps
        only those that it names. After a detector, each `zone` counts the objects in it, and `then` is a
        second model for each box.
        """
        run = self.configure(top=top, threshold=threshold, views=views, decode=decode, bgr=bgr)
        run = self.prompted(run, points, not_points, box, prompts).require_prompt()
        run = self.analysing(run, classes, False, None, zone, anchor, then)
        if not isinstance(pictures, list | tuple):
            return run.now(job() for job in run.whole(run.open(pictures)))
        lazily = map(run.open, pictures)
        opened = list(lazily) if self.frames else lazily
        if self.frames and len(pictures) > 1 and all(isinstance(each, Frame) for each in opened):
            warn(
                f"These {len(pictures)} images each get a prediction of their own, as a still clip. "
                "To pass them as one clip, stack them: predict(np.stack(frames))."
            )
        return list(run.in_order(job for each in opened for job in run.whole(each)))

    def stream(
        self,
        *paths: StrPath | Iterable[FrameLike],
        top: int = 5,
        output: StrPath | None = None,
        views: GivenViews = None,
        every: int = 1,
        hop: int | None = None,
        annotate: StrPath | None = None,
        duration: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        stop: Event | None = None,
        decode: Decode = "auto",
        threshold: float | None = None,
        csv: StrPath | None = None,
        bgr: bool = False,
        overwrite: bool = False,
        points: Iterable[Numbers] | None = None,
        not_points: Iterable[Numbers] | None = None,
        box: Numbers | None = None,
        prompts: Prompts | None = None,
        classes: Classes | None = None,
        track: bool = False,
        line: Regions | None = None,
        zone: Regions | None = None,
        anchor: Anchor = "middle",
        then: "Then | None" = None,
        mqtt: str | None = None,
        reuse: bool = True,
    ) -> Generator[Prediction, None, None]:
        """Each image, frame or clip of files and folders, or of one iterator of frames; or cameras' newest.

        A bad file or frame does not stop it. Setting `stop` ends it early. `output` is a .npy file for the
        embeddings, or a folder for masks, depths or raw outputs. `bgr` is for an iterator's arrays. The rest
        are the predict command's options.
        """
        run = self.configure(top, threshold, decode, every, hop, views, duration, bgr)
        run = self.prompted(run, points, not_points, box, prompts).require_prompt()
        require_savable(output, self.task)
        if annotate is not None:
            self._require_drawing(f"Leave out {opt.annotate}.")
        if len(paths) == 1 and isinstance(listed := paths[0], list | tuple):
            paths = tuple(listed) if all(isinstance(each, str | PathLike) for each in listed) else paths
        names = [fspath(path) for path in paths if isinstance(path, str | PathLike)]
        target, stop = None if annotate is None else Path(annotate), stop or Event()
        has_cameras, has_iterator = any(map(is_live, names)), len(names) < len(paths)
        run = self.analysing(run, classes, track, line, zone, anchor, then, len(names) * has_cameras)
        run = self.reusing(run, is_live=has_cameras or has_iterator) if reuse else run
        if has_iterator:
            predictions = from_frames(frames_among(paths, run, target), run, stop)
        elif has_cameras and run.views:
            raise InputError("A live source has no end to spread views over.", f"Leave out {opt.views}.")
        elif has_cameras:
            live = parse_cameras(names, timeout), run, stop, timeout
            predictions = annotating.on_cameras(*live, target, overwrite) if target else from_cameras(*live)
        else:
            files = without_own(names, output, annotate, csv), run, stop
            predictions = annotating.on_files(*files, target, overwrite) if target else from_files(*files)
        is_live_run, columns = has_cameras or has_iterator, columns_of(run.analytics, then)
        kind = {"has_cameras": has_cameras, "is_live": is_live_run}
        with closing(predictions):
            saved = saving(predictions, self.task, output, csv, overwrite, stop, columns, **kind)
            yield from publishing(saved, mqtt, run.analytics, is_live=is_live_run)

    def session(
        self,
        *,
        top: int = 5,
        threshold: float | None = None,
        every: int = 1,
        hop: int | None = None,
        decode: Decode = "auto",
        points: Iterable[Numbers] | None = None,
        not_points: Iterable[Numbers] | None = None,
        box: Numbers | None = None,
        prompts: Prompts | None = None,
        classes: Classes | None = None,
        track: bool = False,
        line: Regions | None = None,
        zone: Regions | None = None,
        anchor: Anchor = "middle",
        then: "Then | None" = None,
        mqtt: str | None = None,
        reuse: bool = True,
    ) -> Session:
        """For frames that you capture yourself. The options are those of `stream`."""
        run = self.configure(top, threshold, decode, every, hop)
        run = self.prompted(run, points, not_points, box, prompts).require_prompt()
        run = self.analysing(run, classes, track, line, zone, anchor, then)
        run = self.reusing(run, is_live=True) if reuse else run
        if publisher := Publisher.open(mqtt, run.analytics):
            self._publishers.add(publisher)
        return Session(run, publisher)

    def draw(self, image: FrameLike, prediction: Prediction, *, bgr: bool = False) -> Image.Image:
        """An upright copy of the image, with the prediction drawn on as `annotate` draws it."""
        self._require_drawing("Use the prediction's values instead.")
        if not isinstance(prediction, Prediction) or prediction.error:
            raise InputError(
                "There is no result to draw.", "Pass an image, then a prediction without an error."
            )
        picture = as_rgb(Reader(self._sizes).frame(image, bgr).read())
        return self.task.draw(prediction, picture.copy())

    def close(self) -> None:
        models = (*self._seconds.values(), *self.pipelines, *self._with_features.values(), *self._text)
        for each in (*self._publishers, *models, self._reuse, self._frames):
            each.close()
        self._open_text = self._open_second = None

    def __reduce__(self) -> tuple[Callable[[], "Predictor"], tuple[()]]:
        """A pickle holds the bundle's path and what runs, and no weights."""
        if self._reload is None:
            raise TypeError("Only a predictor from vitexport.load can be pickled.")
        return self._reload, ()

    def configure(
        self,
        top: int = 5,
        threshold: float | None = None,
        decode: Decode = "auto",
        every: int = 1,
        hop: int | None = None,
        views: GivenViews = None,
        duration: float | None = None,
        bgr: bool = False,
    ) -> Run:
        """Internal: the options of `stream`, checked."""
        self._require_fit(views, every, hop, duration)
        fast = Fast.choose(decode, self.task.manifest, has_hardware=self._is_jetson)
        reader, parsed = Reader(self._sizes, fast, bgr=bgr), None if views is None else Views.parse(views)
        sampling = parsed, every, hop or self.pipelines[0].usual_hop, duration or math.inf
        run = Run(self._scheduler, reader, self._tasks, self._pipeline_at, *sampling).asking(top, threshold)
        return (
            replace(run, engines_for=self._frames)
            if self.backend == "tensorrt" and decode != "exact"
            else run
        )

    def prompted(
        self,
        run: Run,
        points: Iterable[Numbers] | None = None,
        not_points: Iterable[Numbers] | None = None,
        box: Numbers | None = None,
        prompts: Prompts | None = None,
    ) -> Run:
        """Internal: with those options of `stream`, checked. Without them the run keeps its own."""
        run = run.pointed_at(Prompt.parse(points, not_points, box))
        if prompts is None:
            return run
        texts = read_prompts(prompts)
        with self._opening:  # The text tower is loaded only once it is needed.
            if self._open_text is None:
                raise closed()
            self._text[:] = self._text or [self._open_text()]
        return replace(
            run,
            tasks={size: each.with_classes(texts) for size, each in run.tasks.items()},
            pipeline_at=lambda size: self._with_features.get(size) or self._pipeline_at(size),
            head=self._text[0].head(texts),
        )

    def analysing(
        self,
        run: Run,
        classes: Classes | None,
        track: bool,
        line: Regions | None,
        zone: Regions | None,
        anchor: Anchor,
        then: "Then | None",
        cameras: int = 0,
    ) -> Run:
        """Internal: with those options of `stream`, checked for so many cameras."""
        if classes is not None:
            wanted = run.task.named(classes)
            run = replace(run, tasks={size: each.keeping(wanted) for size, each in run.tasks.items()})
        analytics = Analytics.parse(run.task, track, line, zone, anchor, then, cameras)
        if then is not None:
            analytics = replace(analytics, then=SecondModel(self.second(then), run.top, run.task))
        return replace(run, analytics=analytics)

    def reusing(self, run: Run, *, is_live: bool) -> Run:
        """Internal: with token reuse. Its graphs are loaded for the first video, or before a live source."""
        for size in self._pipelines if is_live else ():
            self._reuse(size)
        return replace(run, reuse_at=self._reuse)

    def second(self, then: Then) -> "Predictor":
        """Internal: a bundle is loaded once, and closed with this predictor."""
        if isinstance(then, Predictor):
            return then
        with self._opening:
            if self._open_second is None:
                raise closed()
            if (path := Path(then).absolute()) not in self._seconds:
                self._seconds[path] = self._open_second(then)
            return self._seconds[path]

    def _require_drawing(self, fix: str) -> None:
        if not self.task.can_be_drawn:
            raise InputError(f"This model gives {self.task}, and no labels to draw.", fix)

    def _pipeline_at(self, size: Size) -> Pipeline:
        if size in self._pipelines:
            return self._pipelines[size]
        assert self._bundle
        variant = self._scheduler.spec.variant
        raise InputError(
            f"An image of these proportions goes to the size {format_size(size)}, "
            f"which has no {variant.name} engine.",
            f"Build it with: {self._bundle.call_to_build(variant.precision, variant.form, size)}",
        )

    def _require_fit(self, views: GivenViews, every: int, hop: int | None, duration: float | None) -> None:
        if views is not None and self.task.is_spatial:
            raise InputError(f"Views cannot be averaged for {self.task}.", f"Leave out {opt.views}.")
        require_count(opt.every, every, _MOST_APART)
        if hop is not None:
            require_count(opt.hop, hop, _MOST_APART)
        if duration is not None and not duration > 0:
            raise InputError(
                f"{opt.duration(duration)} leaves nothing.", "Pass the seconds to read, above 0."
            )
        if hop and not self.frames:
            raise InputError(
                f"{opt.hop} is between clips, and this model takes images.", f"Use {opt.every('N')}."
            )
        if views is not None and (hop or duration):
            raise InputError(
                f"{opt.views} spreads its clips over the whole video.",
                f"Leave out {opt.hop} and {opt.duration}.",
            )
