"""Pictures and video in, labels out."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from types import TracebackType
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from vitexport import progress
from vitexport.bundle.reading import Floats, StrPath
from vitexport.bundle.records import Manifest
from vitexport.errors import GateError, InputError
from vitexport.media import images, video
from vitexport.media.folders import find_files
from vitexport.media.images import Picture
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


class Predictor:
    """A loaded model. `precision`, `backend` and `how` say what really runs. Threads may share one."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self._preprocessing, self._runner = manifest.preprocessing, runner
        self.precision, self.backend, self.how = runner.precision, runner.backend, runner.how
        self.labels = manifest.labels or tuple(map(str, range(manifest.classes)))
        self.random_weights = manifest.random_weights

    def preprocess(self, picture: Picture) -> Floats:
        """One sample, with no batch axis."""
        return preprocess(images.to_rgb(picture), self._preprocessing)

    def run(self, batch: ArrayLike) -> Floats:
        """The logits for a batch of preprocessed samples."""
        return self._runner.run(batch)

    @overload
    def predict(self, pictures: Picture, *, top: int = 5) -> Prediction: ...
    @overload
    def predict(self, pictures: list[Picture], *, top: int = 5) -> list[Prediction]: ...
    def predict(self, pictures: Picture | list[Picture], *, top: int = 5) -> Prediction | list[Prediction]:
        """The likeliest classes for a path, a Pillow image or an RGB array, or for each of a list."""
        if isinstance(pictures, list | tuple):
            return [self.predict(picture, top=top) for picture in pictures]
        _require_positive(top)
        source = fspath(pictures) if isinstance(pictures, str | PathLike) else None
        return Prediction(source, self._classify(pictures, top))

    def stream(self, *paths: StrPath, top: int = 5) -> Iterator[Prediction]:
        """Each picture, and each frame of each video, in files and folders. A bad file does not stop it."""
        _require_positive(top)
        sources: list[str | Prediction] = []
        for path in [fspath(path) for path in paths]:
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
            yield from [source] if isinstance(source, Prediction) else self._read(source, top)

    def close(self) -> None:
        self._runner.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _read(self, source: str, top: int) -> Iterator[Prediction]:
        try:
            if Path(source).suffix.lower() in video.SUFFIXES:
                for frame in video.read_frames(Path(source)):
                    yield Prediction(source, self._classify(frame.image, top), frame.time)
            else:
                yield self.predict(source, top=top)
        except InputError as error:
            yield Prediction(source, [], error=str(error))

    def _classify(self, picture: Picture, top: int) -> list[Score]:
        logits = self.run(self.preprocess(picture)[None])[0].astype(np.float64)
        if not np.isfinite(logits).all():
            raise GateError(f"The {self.precision} model gave NaN or infinity.", "Use --precision fp32.")
        scores = np.exp(logits - logits.max())
        scores /= scores.sum()
        best = np.argsort(-logits, kind="stable")[:top].tolist()
        return [Score(index, self.labels[index], float(scores[index])) for index in best]


def _require_positive(top: int) -> None:
    if top < 1:
        raise InputError(f"The top {top} classes are none.", "Ask for 1 or more.")
