"""Cutting inputs into samples. Each sample's decoding and resizing is a job, which any thread may do."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from os import PathLike, fspath
from pathlib import Path
from threading import Lock
from typing import TypeVar

from vitexport import progress
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.reading import Pixels
from vitexport.bundle.records import Size
from vitexport.data.folders import ALL_KINDS, find_files
from vitexport.errors import InputError, warn
from vitexport.media import clips, jetson, samples
from vitexport.media.bands import Picture
from vitexport.media.clips import Views
from vitexport.media.fast import EXACT, Fast, original_size
from vitexport.media.frames import Frame
from vitexport.media.images import read_for
from vitexport.media.live.cameras import Camera
from vitexport.media.live.feed import Feed
from vitexport.media.preprocess import preprocess, preprocess_clip, require_rgb
from vitexport.media.samples import Footage
from vitexport.media.video import reading
from vitexport.redaction import without_url_passwords
from vitexport.tasks.prediction import Prediction

T = TypeVar("T")


@dataclass(frozen=True)
class Pending:
    """A sample, with what is known of it before the model runs."""

    prediction: Prediction
    frames: Sequence[Pixels] = ()
    """None for an error, or for the prediction that closes a run of views."""
    is_view: bool = False
    size: Size | None = None
    """The upright image's."""


Job = Callable[[], Pending]


class SharedFrame:
    """A frame that is preprocessed once, by the first of its clips to need it."""

    def __init__(self, frame: Frame, recipe: Preprocessing, fast: Fast) -> None:
        self.time, self.arrival = frame.time, frame.arrival
        self._recipe, self._shrink_for, self._lock = recipe, recipe if fast.frames else None, Lock()
        self._content: Frame | Pixels = frame
        self.size: Size | None = None
        """Upright, once it has been preprocessed."""

    def pixels(self) -> Pixels:
        with self._lock:
            if isinstance(self._content, Frame):
                image = self._content.shrunk_for(self._shrink_for)
                self._content, self.size = preprocess(image, self._recipe), original_size(image)
            return self._content


@dataclass(frozen=True)
class Sampler:
    recipe: Preprocessing
    views: Views | None = None
    every: int = 1
    hop: int = 1
    duration: float = math.inf
    bgr: bool = False
    fast: Fast = EXACT

    def whole(self, footage: Footage) -> Iterator[Job]:
        """One prediction for it: from its middle clip, or from all its views."""
        prediction = Prediction(fspath(footage) if isinstance(footage, str | PathLike) else None, [])
        if self.views:
            for clip in samples.clips_of(
                footage, self.recipe, self.views.clips, every=self.every, bgr=self.bgr, fast=self.fast
            ):
                for place in clips.spread(self.views.crops):
                    yield partial(self._prepare, prediction, clip, place)
            yield partial(Pending, prediction)
        elif prediction.source is not None:
            yield lambda: self._prepare(prediction, self.middle(footage))
        else:
            # Not left to the job: an image may be listed twice, and Pillow cannot load it from two threads.
            yield partial(self._prepare, prediction, self.middle(footage))

    def middle(self, footage: Footage) -> list[Picture]:
        if self.recipe.frames:
            return next(samples.clips_of(footage, self.recipe, 1, bgr=self.bgr, fast=self.fast))
        if isinstance(footage, str | PathLike) and reading.is_video(Path(footage)):
            raise InputError(
                f"{fspath(footage)} is a video, and this model takes images.",
                "stream() predicts for each frame, and predict(views=8) once for all.",
            )
        return [read_for(self.recipe, self.fast, self.bgr, footage)]  # type: ignore[arg-type]

    def files(self, paths: Iterable[str]) -> Generator[Job, None, None]:
        """Whatever is in these files and folders. An unreadable one gives a prediction with an error."""
        found = files_in(paths)
        if (
            self.recipe.frames
            and len(found) > 1
            and not any(fault or samples.has_frames(name) for name, fault in found)
        ):
            warn(
                "Each of these images gets a prediction of its own, as a still clip. If they are one clip's "
                "frames, join them first: ffmpeg -i %04d.jpg clip.mp4"
            )
        for source, fault in progress.track(found, "Predicting"):
            if fault:
                yield partial(failed, source, fault)
                continue
            try:
                is_sliding = reading.is_video(Path(source)) and not self.views
                for job in self._sliding(source) if is_sliding else self.whole(source):
                    yield partial(_guarded, source, job)
            except InputError as error:
                yield partial(failed, source, error)

    def windows(self, frames: Iterator[Frame]) -> Iterator[list[SharedFrame]]:
        taken = islice(frames, 0, None, self.every * self.recipe.frame_stride)
        return clips.sliding(
            (SharedFrame(each, self.recipe, self.fast) for each in taken), self.recipe.frames or 1, self.hop
        )

    def prepare_window(self, source: str, window: list[SharedFrame], dropped: int | None = None) -> Pending:
        samples.note_if_short(source, len(set(window)), self.recipe)
        end = window[-1].time if self.recipe.frames else None
        prediction = Prediction(source, [], window[0].time, end=end, dropped=dropped)
        return Pending(prediction, [frame.pixels() for frame in window], size=window[0].size)

    def prepare_newest(self, camera: str, windows: list[list[SharedFrame]], dropped: int) -> list[Pending]:
        return [self.prepare_window(camera, each, 0 if at else dropped) for at, each in enumerate(windows)]

    def feed(
        self, camera: Camera, group: Callable[[Iterator[Frame]], Iterator[T]], timeout: float, batch: int
    ) -> Feed[T]:
        require_rgb(camera.name, self.recipe)
        hardware = self.fast.in_hardware
        return Feed(camera, group, timeout, self.duration, self.recipe, batch=batch, in_hardware=hardware)

    def frames_of(self, video: Path) -> Generator[Frame, None, None]:
        require_rgb(video, self.recipe)
        if self.fast.in_hardware:
            return jetson.read_file(video, self.recipe)
        return reading.read_frames(video, bit_depth=self.recipe.bit_depth)

    def _sliding(self, source: str) -> Iterator[Job]:
        with closing(self.frames_of(Path(source))) as frames:
            for window in self.windows(takewhile(lambda frame: frame.time < self.duration, frames)):
                yield partial(self.prepare_window, source, window)

    def _prepare(self, prediction: Prediction, clip: list[Picture], place: float = 0.5) -> Pending:
        frames = preprocess_clip(clip, self.recipe, place)
        return Pending(prediction, frames, self.views is not None, original_size(clip[0]))


def files_in(paths: Iterable[str]) -> list[tuple[str, InputError | None]]:
    """With each folder replaced by its files. One that has none stays, with the error that says so."""
    found: list[tuple[str, InputError | None]] = []
    for path in paths:
        try:
            files = map(str, find_files(Path(path), ALL_KINDS)) if Path(path).is_dir() else [path]
            found += [(file, None) for file in files]
        except InputError as error:
            found.append((path, error))
    return found


def failed(source: str, error: InputError) -> Pending:
    return Pending(Prediction(without_url_passwords(source), [], error=str(error)))


def _guarded(source: str, job: Job) -> Pending:
    try:
        return job()
    except InputError as error:
        return failed(source, error)
