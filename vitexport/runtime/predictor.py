"""Pictures and video in, labels or embeddings out."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from types import TracebackType
from typing import overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from vitexport import progress
from vitexport.bundle.reading import Floats, Pixels, StrPath
from vitexport.bundle.records import Manifest
from vitexport.errors import GateError, InputError
from vitexport.media import images, video
from vitexport.media.ahead import working_ahead
from vitexport.media.folders import find_files
from vitexport.media.images import Picture
from vitexport.media.npy import writing_rows
from vitexport.media.preprocess import preprocess
from vitexport.runtime.runner import Runner


@dataclass(frozen=True)
class Score:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    source: str | None
    top: list[Score]
    time: float | None = None
    """For a frame, seconds since its video began."""
    error: str | None = None
    """Only from `stream`: why the source could not be read. `top` is then empty."""
    embedding: Floats | None = field(default=None, compare=False, repr=False)
    """From a model without a classifier, in place of `top`."""
    row: int | None = None
    """Where `stream` has put the embedding in its `output`."""


_Pending = tuple[Prediction, Pixels | None]
"""What is known of a picture before the model runs, and its sample unless it is unreadable."""
_Job = Callable[[], _Pending]


class Predictor:
    """A loaded model. `precision`, `backend` and `how` say what really runs. Threads may share one."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self._preprocessing, self._runner = manifest.preprocessing, runner
        self.precision, self.backend, self.how = runner.precision, runner.backend, runner.how
        self.labels = manifest.labels or tuple(map(str, range(manifest.classes or 0)))
        self._scores = manifest.scores
        self.embedding_size = manifest.embedding_size
        self.random_weights = manifest.random_weights

    def preprocess(self, picture: Picture, *, bgr: bool = False) -> Pixels:
        """One sample, with no batch axis. `bgr` declares an array to be in OpenCV's order."""
        return preprocess(images.to_rgb(picture, bgr=bgr), self._preprocessing)

    def run(self, batch: ArrayLike) -> Floats:
        """The logits, or the embeddings, for a batch of preprocessed samples."""
        return self._runner.run(batch)

    @overload
    def predict(self, pictures: Picture, *, top: int = 5, bgr: bool = False) -> Prediction: ...
    @overload
    def predict(self, pictures: list[Picture], *, top: int = 5, bgr: bool = False) -> list[Prediction]: ...
    def predict(
        self, pictures: Picture | list[Picture], *, top: int = 5, bgr: bool = False
    ) -> Prediction | list[Prediction]:
        """The likeliest classes for a path, a Pillow image or an RGB array, or for each of a list."""
        _require_positive(top)
        if not isinstance(pictures, list | tuple):
            return next(self._in_batches(iter([self._job(pictures, bgr)()]), top))
        return list(self._run_jobs((self._job(each, bgr) for each in pictures), top))

    def stream(self, *paths: StrPath, top: int = 5, output: StrPath | None = None) -> Iterator[Prediction]:
        """Each picture, and each frame of each video, in files and folders. A bad file does not stop it.

        `output` is a .npy file for the embeddings, which appears when the stream has been read to its end.
        """
        _require_positive(top)
        predictions = self._run_jobs(self._file_jobs([fspath(path) for path in paths]), top)
        if output is None:
            yield from predictions
            return
        if self.embedding_size is None:
            raise InputError(
                "This model gives classes, not embeddings.", "Export it with --features, or drop -o."
            )
        with writing_rows(Path(output), self.embedding_size) as append:
            for each in predictions:
                yield each if each.embedding is None else replace(each, row=append(each.embedding))

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _job(self, picture: Picture, bgr: bool) -> _Job:
        if isinstance(picture, str | PathLike):
            return partial(self._prepare, Prediction(fspath(picture), []), picture)
        # Not left to the job: one image may be in a list twice, and Pillow cannot load it from two threads.
        image = images.to_rgb(picture, bgr=bgr)
        return partial(self._prepare, Prediction(None, []), image)

    def _file_jobs(self, paths: list[str]) -> Generator[_Job, None, None]:
        sources: list[str | Prediction] = []
        for path in paths:
            try:
                is_folder = Path(path).is_dir()
                sources += (
                    map(str, find_files(Path(path), images.SUFFIXES | video.SUFFIXES))
                    if is_folder
                    else [path]
                )
            except InputError as error:
                sources.append(Prediction(path, [], error=str(error)))
        for source in progress.track(sources, "Predicting"):
            if isinstance(source, Prediction):
                yield partial(_failed, source)
            elif Path(source).suffix.lower() in video.SUFFIXES:
                yield from self._frame_jobs(source)
            else:
                yield partial(self._prepare_file, source)

    def _frame_jobs(self, source: str) -> Iterator[_Job]:
        try:
            for frame in video.read_frames(Path(source)):
                yield partial(self._prepare, Prediction(source, [], frame.time), frame.image)
        except InputError as error:
            yield partial(_failed, Prediction(source, [], error=str(error)))

    def _prepare(self, prediction: Prediction, picture: StrPath | Image.Image) -> _Pending:
        image = picture if isinstance(picture, Image.Image) else images.read_image(Path(picture))
        return prediction, preprocess(image, self._preprocessing)

    def _prepare_file(self, source: str) -> _Pending:
        try:
            return self._prepare(Prediction(source, []), source)
        except InputError as error:
            return _failed(Prediction(source, [], error=str(error)))

    def _run_jobs(self, jobs: Generator[_Job, None, None], top: int) -> Iterator[Prediction]:
        """The next batch is read while this one runs."""
        with working_ahead(jobs, self._runner.input.batches[-1]) as pending:
            yield from self._in_batches(pending, top)

    def _in_batches(self, pending: Iterator[_Pending], top: int) -> Iterator[Prediction]:
        while group := list(islice(pending, self._runner.input.batches[-1])):
            samples = [sample for _, sample in group if sample is not None]
            outputs = iter(self.run(np.stack(samples)) if samples else ())
            for prediction, sample in group:
                yield prediction if sample is None else self._answer(prediction, next(outputs), top)

    def _answer(self, prediction: Prediction, output: Floats, top: int) -> Prediction:
        if not np.isfinite(output).all():
            raise GateError(f"The {self.precision} model gave NaN or infinity.", "Use --precision fp32.")
        if self.embedding_size:
            return replace(prediction, embedding=output)
        scores = _scores(output.astype(np.float64), self._scores)
        best = np.argsort(-output, kind="stable")[:top].tolist()
        return replace(
            prediction, top=[Score(index, self.labels[index], float(scores[index])) for index in best]
        )


def _failed(prediction: Prediction) -> _Pending:
    return prediction, None


def _scores(output: NDArray[np.float64], kind: str) -> NDArray[np.float64]:
    if kind == "given":
        return output
    return np.exp(output - (np.logaddexp(output, 0) if kind == "sigmoid" else np.logaddexp.reduce(output)))


def _require_positive(top: int) -> None:
    if top < 1:
        raise InputError(f"The top {top} classes are none.", "Ask for 1 or more.")
