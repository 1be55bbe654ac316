"""What every back end offers: a preprocessed batch in, float32 logits out."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from vitexport.bundle.names import Precision
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Manifest
from vitexport.errors import InputError

Backend = Literal["cpu", "tensorrt"]
R = TypeVar("R", bound="Runner")


class Runner(ABC):
    backend: Backend

    def __init__(self, manifest: Manifest, precision: Precision, how: str) -> None:
        self.precision = precision
        self.how = how
        """What really runs, in words."""
        self.input_shape = manifest.input.shape
        self.classes = manifest.classes
        self._closed = False

    def run(self, batch: ArrayLike) -> Floats:
        """Any number of samples, whatever batch size the model was exported with."""
        samples = np.asarray(batch)
        size, *sample_shape = self.input_shape
        if self._closed:
            raise InputError("This model has been closed.", "Load it again.")
        if list(samples.shape[1:]) != sample_shape or samples.dtype.kind != "f":
            raise InputError(
                f"The model takes float batches of shape (N, {', '.join(map(str, sample_shape))}), "
                f"not {samples.dtype} of shape {samples.shape}.",
                "Stack the results of preprocess(), or pass pictures to predict().",
            )
        logits = np.empty((len(samples), self.classes), np.float32)
        for start in range(0, len(samples), size):
            part = np.ascontiguousarray(samples[start : start + size], np.float32)
            filled = part if len(part) == size else np.resize(part, self.input_shape)
            logits[start : start + size] = self._infer(filled)[: len(part)]
        return logits

    def close(self) -> None:
        self._closed = True

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    @abstractmethod
    def _infer(self, batch: Floats) -> Floats:
        """One batch of the model's own size. May be called from several threads."""
