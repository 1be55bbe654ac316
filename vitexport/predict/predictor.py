"""Images, video and cameras in, predictions out."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from os import PathLike, fspath
from pathlib import Path
from threading import Event
from typing import Any, overload

from numpy.typing import ArrayLike

from vitexport.backends.board import find_jetson
from vitexport.backends.runner import Closable, Runner, RunSpec
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import DEFAULT_TIMEOUT, Decode
from vitexport.bundle.reading import Pixels, StrPath
from vitexport.errors import InputError, warn
from vitexport.media.clips import Views
from vitexport.media.encoded import in_memory
from vitexport.media.fast import Fast
from vitexport.media.images import ImageLike
from vitexport.media.live.cameras import is_live
from vitexport.media.preprocess import sample_of
from vitexport.media.samples import Footage, has_frames
from vitexport.predict import live
from vitexport.predict.batching import Batcher
from vitexport.predict.files import through_files
from vitexport.predict.jobs import Sampler
from vitexport.predict.saving import require_savable, saving, without_own
from vitexport.predict.session import FrameLike, Session, through_frames
from vitexport.predict.table import tabulating
from vitexport.tasks import task_of
from vitexport.tasks.prediction import Prediction

GivenViews = str | int | tuple[int, int] | None

_MOST_FRAMES_APART = 1_000_000


class Loaded(Closable):
    """What any predictor says about its model. `precision`, `backend` and `how` are what really runs."""

    def __init__(self, manifest: Manifest, spec: RunSpec, how: str) -> None:
        self.precision, self.backend, self.how = spec.precision, spec.backend, how
        self._task = task_of(manifest)
        self.labels, self.embedding_size = self._task.labels, manifest.embedding_size
        self.random_weights, self.untrained = manifest.random_weights, manifest.untrained
        self.frames = manifest.preprocessing.frames
        """In a clip. None for an image model."""
        self._caveats = {"random_weights": self.random_weights or None, "untrained": self.untrained or None}
        """What each line of JSON adds to its prediction."""

    def _line(self, prediction: Prediction) -> dict[str, Any]:
        """Of `predict --json`, before it is made `plain`."""
        return prediction._as_json() | self._caveats


class Predictor(Loaded):
    """A model that is loaded in this process. Threads may share one."""

    def __init__(
        self, manifest: Manifest, runner: Runner, reload: Callable[[], "Predictor"] | None = None
    ) -> None:
        super().__init__(manifest, runner.spec, runner.how)
        self._manifest, self._runner, self._reload = manifest, runner, reload

    def preprocess(self, picture: Footage, *, bgr: bool = False, decode: Decode = "exact") -> Pixels:
        """One sample, with no batch axis. `bgr` declares an array to be in OpenCV's order."""
        recipe = self._manifest.preprocessing
        return sample_of(
            Sampler(recipe, bgr=bgr, fast=Fast.choose(decode, self._manifest)).middle(in_memory(picture)),
            recipe,
        )

    def run(self, batch: ArrayLike) -> Any:
        """The logits or embeddings for a batch of preprocessed samples. Named outputs come in a dict."""
        rows = self._runner.run(batch)
        return self._task.layout.split(rows) if self._manifest.outputs else rows

    @overload
    def predict(
        self,
        pictures: ImageLike,
        *,
        top: int = 5,
        bgr: bool = False,
        views: GivenViews = None,
        decode: Decode = "auto",
        threshold: float | None = None,
    ) -> Prediction: ...
    @overload
    def predict(
        self,
        pictures: list[ImageLike],
        *,
        top: int = 5,
        bgr: bool = False,
        views: GivenViews = None,
        decode: Decode = "auto",
        threshold: float | None = None,
    ) -> list[Prediction]: ...
    def predict(
        self,
        pictures: ImageLike | list[ImageLike],
        *,
        top: int = 5,
        bgr: bool = False,
        views: GivenViews = None,
        decode: Decode = "auto",
        threshold: float | None = None,
    ) -> Prediction | list[Prediction]:
        """The prediction for a path, a file's bytes, an open file, a Pillow image or an RGB array.

        A list gives a list. A video model takes a video's middle clip. With `views` such as "4x3", any model
        gives one prediction for all of it. `decode="auto"` shrinks large JPEGs and videos as they are
        decoded, if that passed the bundle's gate; "fast" always does, and shrinks arrays in the same way.
        `threshold` is the score that a class or a box needs.
        """
        batcher = self._batcher(top, threshold)
        sampler = Sampler(
            self._manifest.preprocessing,
            self._parse(views),
            bgr=bgr,
            fast=Fast.choose(decode, self._manifest),
        )
        pictures = in_memory(pictures)
        if not isinstance(pictures, list):
            return next(batcher.run_batches([job()] for job in sampler.whole(pictures)))
        if self.frames and len(pictures) > 1 and not any(map(has_frames, pictures)):
            warn(
                f"These {len(pictures)} images each get a prediction of their own, as a still clip. "
                "To pass them as one clip, stack them: predict(np.stack(frames))."
            )
        return list(batcher.run_jobs(job for each in pictures for job in sampler.whole(each)))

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
    ) -> Generator[Prediction, None, None]:
        """Each image, frame or clip of files and folders, or of one iterator of frames; or cameras' newest.

        A bad file or frame does not stop it. Setting `stop` ends it early. `output` is a .npy file for the
        embeddings, or a folder for masks, depths or raw outputs. `bgr` is for an iterator's arrays. The rest
        are the predict command's options.
        """
        batcher = self._batcher(top, threshold)
        # An annotated copy needs the frames at their full size.
        sampler = self._sampler(batcher, decode, every, hop, views, duration, in_full=annotate is not None)
        require_savable(output, self._task)
        if annotate is not None and not self._task.can_be_drawn:
            raise InputError(
                f"This model gives {self._task}, and no labels to draw.", "Leave out `annotate`."
            )
        if len(paths) == 1 and _is_list_of_paths(paths[0]):
            paths = tuple(paths[0])  # type: ignore[arg-type]
        names = [fspath(path) for path in paths if isinstance(path, str | PathLike)]
        target, stop = None if annotate is None else Path(annotate), stop or Event()
        has_cameras, has_iterator = any(map(is_live, names)), len(names) < len(paths)
        if has_iterator:
            frames = _frames_among(paths, sampler, target)
            predictions = through_frames(frames, replace(sampler, bgr=bgr), batcher, stop)
        elif not has_cameras:
            files = without_own(names, output, annotate, csv)
            predictions = through_files(files, sampler, batcher, target, overwrite, stop)
        elif sampler.views:
            raise InputError("A live source has no end to spread views over.", "Leave out `views`.")
        else:
            running = live.parse_cameras(names, timeout), sampler, batcher, stop, timeout
            predictions = (
                live.recording_cameras(*running, target, overwrite) if target else live.from_cameras(*running)
            )
        saved = saving(predictions, output, self._task, stop, has_cameras or has_iterator, overwrite)
        with closing(predictions), closing(saved):
            yield from tabulating(saved, csv, self._task, stop, has_cameras, overwrite)

    def session(
        self,
        *,
        top: int = 5,
        threshold: float | None = None,
        every: int = 1,
        hop: int | None = None,
        decode: Decode = "auto",
    ) -> Session:
        """For frames that you capture yourself. The options are those of `stream`."""
        batcher = self._batcher(top, threshold)
        return Session(self._sampler(batcher, decode, every, hop), batcher)

    def close(self) -> None:
        self._runner.close()

    def __reduce__(self) -> tuple[Callable[[], "Predictor"], tuple[()]]:
        """A pickle holds the bundle's path and what runs, and no weights."""
        if self._reload is None:
            raise TypeError("Only a predictor from vitexport.load can be pickled.")
        return self._reload, ()

    def _batcher(self, top: int, threshold: float | None) -> Batcher:
        return Batcher(self._task.with_threshold(threshold), self._runner, top)

    def _sampler(
        self,
        batcher: Batcher,
        decode: Decode,
        every: int = 1,
        hop: int | None = None,
        views: GivenViews = None,
        duration: float | None = None,
        *,
        in_full: bool = False,
    ) -> Sampler:
        self._require_fit(views, every, hop, duration)
        fast = Fast.choose(decode, self._manifest, has_hardware=not in_full and bool(find_jetson()))
        recipe, hop = self._manifest.preprocessing, hop or batcher.usual_hop
        return Sampler(recipe, self._parse(views), every, hop, duration or math.inf, fast=fast)

    def _parse(self, views: GivenViews) -> Views | None:
        if views is not None and self._task.is_spatial:
            raise InputError(f"Views cannot be averaged for {self._task}.", "Leave out `views`.")
        return None if views is None else Views.parse(views)

    def _require_fit(self, views: GivenViews, every: int, hop: int | None, duration: float | None) -> None:
        for option, count in (("every", every), ("hop", 1 if hop is None else hop)):
            if not (isinstance(count, Integral) and 1 <= count <= _MOST_FRAMES_APART):
                raise InputError(
                    f"`{option}={count}` is out of range.", f"It is from 1 to {_MOST_FRAMES_APART:,}."
                )
        if duration is not None and not duration > 0:
            raise InputError(f"`duration={duration}` leaves nothing.", "Pass the seconds to read, above 0.")
        if hop and not self.frames:
            raise InputError("`hop` is between clips, and this model takes images.", "Use `every=N`.")
        if views is not None and (hop or duration):
            raise InputError(
                "`views` spreads its clips over the whole video.", "Leave out `hop` and `duration`."
            )


def _is_list_of_paths(given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(each, str | PathLike) for each in given)


def _frames_among(given: Sequence[Any], sampler: Sampler, annotate: Path | None) -> Iterable[FrameLike]:
    frames = given[0]
    if len(given) > 1:
        raise InputError(
            "stream() takes paths, cameras, or one iterator of frames.",
            "Give each iterator a stream of its own.",
        )
    is_one = isinstance(frames, bytes | bytearray | memoryview) or hasattr(frames, "read")
    if is_one or getattr(frames, "ndim", 4) != 4 or not isinstance(frames, Iterable):
        raise InputError(
            f"This {type(frames).__name__} is not a path, a camera or an iterator of frames.",
            "For one image or one file's bytes, call predict().",
        )
    if sampler.views or annotate:
        raise InputError("`views` and `annotate` are for files and cameras.", "Leave them out.")
    return frames
