"""Images, video and cameras in, predictions out."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from numbers import Integral
from os import fspath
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
from vitexport.media.fast import Fast
from vitexport.media.images import ImageLike
from vitexport.media.live.cameras import is_live, parse_camera
from vitexport.media.preprocess import sample_of
from vitexport.media.samples import Footage, has_frames
from vitexport.predict import sources
from vitexport.predict.batching import Batcher
from vitexport.predict.jobs import Sampler
from vitexport.predict.saving import require_savable, saving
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
            Sampler(recipe, bgr=bgr, fast=Fast.choose(decode, self._manifest)).middle(picture), recipe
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
        """The prediction for a path, a Pillow image or an RGB array, or for each of a list.

        A video model takes a video's middle clip. With `views` such as "4x3", any model gives one
        prediction for all of it. `decode="auto"` shrinks large JPEGs and videos as they are decoded, if
        that passed the bundle's gate; "fast" always does, and shrinks arrays in the same way.
        `threshold` is the score that a detector's box needs.
        """
        batcher = Batcher(self._task.with_threshold(threshold), self._runner, top)
        sampler = Sampler(
            self._manifest.preprocessing,
            self._parse(views),
            bgr=bgr,
            fast=Fast.choose(decode, self._manifest),
        )
        if not isinstance(pictures, list | tuple):
            return next(batcher.run_batches([job()] for job in sampler.whole(pictures)))
        if self.frames and len(pictures) > 1 and not any(map(has_frames, pictures)):
            warn(
                f"These {len(pictures)} images each get a prediction of their own, as a still clip. "
                "To pass them as one clip, stack them: predict(np.stack(frames))."
            )
        return list(batcher.run_jobs(job for each in pictures for job in sampler.whole(each)))

    def stream(
        self,
        *paths: StrPath,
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
    ) -> Generator[Prediction, None, None]:
        """Each image, and each frame or clip of each video, in files and folders; or a camera's newest.

        A bad file does not stop it. Setting `stop` ends it early. `output` is a .npy file for the
        embeddings, which appears at the end, or a folder for masks, depths or raw outputs. The rest
        are the predict command's options.
        """
        batcher = Batcher(self._task.with_threshold(threshold), self._runner, top)
        self._require_fit(views, every, hop, duration)
        # An annotated copy needs the frames at their full size.
        fast = Fast.choose(decode, self._manifest, has_hardware=annotate is None and bool(find_jetson()))
        recipe, hop = self._manifest.preprocessing, hop or batcher.usual_hop
        sampler = Sampler(recipe, self._parse(views), every, hop, duration or math.inf, fast=fast)
        require_savable(output, self._task)
        if annotate is not None and not self._task.can_be_drawn:
            raise InputError(
                f"This model gives {self._task}, and no labels to draw.", "Leave out `annotate`."
            )
        names, target = [fspath(path) for path in paths], None if annotate is None else Path(annotate)
        if live := any(map(is_live, names)):
            _require_fit_for_live(names, sampler, timeout)
            camera = parse_camera(names[0])
            predictions = sources.from_camera(camera, sampler, batcher, target, stop or Event(), timeout)
        else:
            predictions = sources.through_files(names, sampler, batcher, target, stop or Event())
        with closing(predictions):
            yield from saving(predictions, output, self._task, stop, live)

    def close(self) -> None:
        self._runner.close()

    def __reduce__(self) -> tuple[Callable[[], "Predictor"], tuple[()]]:
        """A pickle holds the bundle's path and what runs, and no weights."""
        if self._reload is None:
            raise TypeError("Only a predictor from vitexport.load can be pickled.")
        return self._reload, ()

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


def _require_fit_for_live(names: Sequence[str], sampler: Sampler, timeout: float) -> None:
    if len(names) > 1:
        raise InputError("A live source has no end, so it must be the only input.", "Run a command for each.")
    if sampler.views:
        raise InputError("A live source has no end to spread views over.", "Leave out `views`.")
    if not timeout > 0:
        raise InputError(f"`timeout={timeout}` waits for nothing.", "Pass seconds above 0, or inf.")
