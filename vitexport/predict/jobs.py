"""Cutting inputs into samples. Each sample's decoding and resizing is a job, which any thread may do."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile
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
from vitexport.media.encoded import Encoded, file_of, source_of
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
    arrival: float | None = None
    """Of a live frame, by `perf_counter`."""


Job = Callable[[], Pending]


class SharedFrame:
    """A frame that is preprocessed once, by the first of its clips to need it."""

    def __init__(
        self, read: Callable[[], Picture], recipe: Preprocessing, time: float, arrival: float
    ) -> None:
        self.time, self.arrival = time, arrival
        self._recipe, self._lock = recipe, Lock()
        self._content: Callable[[], Picture] | Pixels = read
        self.size: Size | None = None
        """Upright, once it has been preprocessed."""

    def pixels(self) -> Pixels:
        with self._lock:
            if callable(self._content):
                image = self._content()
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

    def whole(self, footage: Footage, report: reading.Report = warn) -> Iterator[Job]:
        """One prediction for it: from its middle clip, or from all its views."""
        prediction = Prediction(source_of(footage), [])
        if self.views:
            for clip in samples.clips_of(
                footage,
                self.recipe,
                self.views.clips,
                every=self.every,
                bgr=self.bgr,
                fast=self.fast,
                report=report,
            ):
                for place in clips.spread(self.views.crops):
                    yield partial(self._prepare, prediction, clip, place)
            yield partial(Pending, prediction)
        elif file_of(footage):
            yield lambda: self._prepare(prediction, self.middle(footage))
        else:
            # Not left to the job: an image may be listed twice, and Pillow cannot load it from two threads.
            yield partial(self._prepare, prediction, self.middle(footage))

    def middle(self, footage: Footage) -> list[Picture]:
        if self.recipe.frames:
            return next(samples.clips_of(footage, self.recipe, 1, bgr=self.bgr, fast=self.fast))
        if (file := file_of(footage)) and reading.is_video(file):
            raise InputError(
                f"{file} is a video, and this model takes images.",
                "stream() predicts for each frame, and predict(views=8) once for all.",
            )
        return [read_for(self.recipe, self.fast, self.bgr, footage)]  # type: ignore[arg-type]

    def prepare(self, file: Encoded) -> Pending:
        """As `whole` does without views, but an image model takes the file for an image unasked."""
        prediction, length = Prediction(file.source, []), self.recipe.frames
        if not (length and reading.is_video(file)):
            return self._prepare(prediction, [read_for(self.recipe, self.fast, False, file)] * (length or 1))

        def preprocessed(frame: Frame) -> SharedFrame:
            """At once: a clip of 4K frames would take more than a gigabyte."""
            (shared := self.shared(frame)).pixels()
            return shared

        clip = next(samples.clips_in(file, self.recipe, 1, preprocessed))
        return Pending(prediction, [frame.pixels() for frame in clip], size=clip[0].size)

    def files(self, paths: Iterable[str]) -> Generator[Job, None, None]:
        """Whatever is in these files and folders. An unreadable one gives a prediction with an error.

        So does a damaged video, after the frames that it still has.
        """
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
            losses: list[str] = []
            try:
                is_sliding = reading.is_video(Path(source)) and not self.views
                for job in (self._sliding if is_sliding else self.whole)(source, losses.append):
                    yield partial(_guarded, source, job)
                if losses:
                    raise InputError(" ".join(dict.fromkeys(losses)), "Copy it again, if a whole one exists.")
            except InputError as error:
                yield partial(failed, source, error)

    @property
    def stride(self) -> int:
        """One in so many frames is used."""
        return self.every * self.recipe.frame_stride

    def shared(self, frame: Frame) -> SharedFrame:
        read = partial(frame.shrunk_for, self.recipe if self.fast.frames else None)
        return SharedFrame(read, self.recipe, frame.time, frame.arrival)

    def windows(self, frames: Iterator[Frame]) -> Iterator[list[SharedFrame]]:
        taken = map(self.shared, islice(frames, 0, None, self.stride))
        return clips.sliding(taken, self.recipe.frames or 1, self.hop)

    def prepare_window(
        self, into: Prediction, window: list[SharedFrame], *, is_live: bool = False
    ) -> Pending:
        samples.note_if_short(into.source or "The video", len(set(window)), self.recipe)
        into = replace(into, time=window[0].time, end=window[-1].time if self.recipe.frames else None)
        frames = [frame.pixels() for frame in window]
        return Pending(into, frames, size=window[0].size, arrival=window[-1].arrival if is_live else None)

    def feed(
        self, camera: Camera, group: Callable[[Iterator[Frame]], Iterator[T]], timeout: float, batch: int
    ) -> Feed[T]:
        require_rgb(camera.name, self.recipe)
        hardware = self.fast.in_hardware
        return Feed(camera, group, timeout, self.duration, self.recipe, batch=batch, in_hardware=hardware)

    def frames_of(self, video: Path, report: reading.Report = warn) -> Generator[Frame, None, None]:
        require_rgb(video, self.recipe)
        if self.fast.in_hardware:
            return jetson.read_file(video, self.recipe, report)
        return reading.read_frames(video, report=report, bit_depth=self.recipe.bit_depth)

    def _sliding(self, source: str, report: reading.Report) -> Iterator[Job]:
        with closing(self.frames_of(Path(source), report)) as frames:
            for window in self.windows(takewhile(lambda frame: frame.time < self.duration, frames)):
                yield partial(self.prepare_window, Prediction(source, []), window)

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


def failed(source: str | None, error: InputError) -> Pending:
    return Pending(Prediction(source and without_url_passwords(source), [], error=str(error)))


def _guarded(source: str, job: Job) -> Pending:
    try:
        return job()
    except InputError as error:
        return failed(source, error)
