"""What every back end offers: a preprocessed batch in, float32 outputs out.

Each name in `Backend` is a module of this package, whose `RUNNER` is its class.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import MANIFEST, Backend, Precision
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.variants import Variant
from vitexport.errors import InputError, opt

C = TypeVar("C", bound="Closable")


@dataclass(frozen=True)
class RunSpec:
    """What runs, and on what."""

    variant: Variant
    backend: Backend = "cpu"
    threads: int | None = None

    def __post_init__(self) -> None:
        require_threads(self.threads)

    @property
    def precision(self) -> Precision:
        return self.variant.precision

    @property
    def parts(self) -> list["RunSpec"]:
        return [replace(self, variant=part) for part in self.variant.parts]

    @property
    def runner_class(self) -> type["Runner"]:
        return import_module(f"{__package__}.{self.backend}").RUNNER

    @property
    def on_gpu(self) -> bool:
        return self.runner_class.on_gpu

    @property
    def is_widened(self) -> bool:
        """A CPU computes FP16 and FP8 in FP32 again, so their times say nothing."""
        return self.precision in ("fp16", "fp8") and not self.on_gpu


@dataclass(frozen=True)
class Ran:
    """All that a verdict needs to know of a runner, which may be on another machine."""

    spec: RunSpec
    how: str


def use_the_cpu() -> str:
    return f"Use {opt.backend('cpu')}."


class Closable(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Runner(Closable):
    on_gpu = False
    overlaps = False
    """Whether `start` returns while its batch still runs."""
    where: str
    """The library and the device, in words."""

    def __init__(self, manifest: Manifest, spec: RunSpec, path: Path) -> None:
        """`path` is the file to run. A subclass loads it."""
        self.spec, self.what = spec, path.name + " (widened to FP32)" * spec.is_widened
        self.input, self.outputs = manifest.tensors(spec.variant)
        self.merging = manifest.merging_of(spec.variant)
        self._closed = False

    @classmethod
    def open(cls, bundle: Bundle, spec: RunSpec) -> "Runner":
        return cls(bundle.manifest, spec, bundle.file(spec.variant.cpu_onnx))

    @cached_property
    def fix_if_it_drifts(self) -> str | None:
        """Kernels that the bundle's gates did not run on are checked as they load. None for the others."""
        return use_the_cpu()

    @property
    def how(self) -> str:
        """What really runs, in words."""
        return f"{self.what}, in {self.where}" + (f", merging {self.merging}" if self.merging else "")

    @property
    def parts(self) -> list["Runner"]:
        return [self]

    def run(self, batch: ArrayLike) -> Floats:
        """Any number of samples, whatever batch size the model was exported with, to a row for each."""
        samples, smallest, largest = self._accept(batch), self.input.shape[0], self.input.batches[-1]
        width = sum(math.prod(each.shape[1:]) for each in self.outputs)
        outputs = np.empty((len(samples), width), np.float32)
        for start in range(0, len(samples), largest):
            part = np.ascontiguousarray(samples[start : start + largest], self.input.dtype)
            outputs[start : start + largest] = self._infer(filled(part, smallest))[: len(part)]
        return outputs

    def start(self, batch: Pixels) -> Callable[[], Floats]:
        """Up to the largest batch. What it returns waits for the outputs."""
        outputs = self.run(batch)
        return lambda: outputs

    def close(self) -> None:
        self._closed = True

    def _accept(self, batch: ArrayLike) -> Pixels:
        samples, sample_shape = np.asarray(batch), list(self.input.shape[1:])
        takes_bytes = self.input.dtype == "uint8"
        if self._closed:
            raise InputError("This model has been closed.", "Load it again.")
        right_type = samples.dtype == np.uint8 if takes_bytes else samples.dtype.kind == "f"
        if list(samples.shape[1:]) != sample_shape or not right_type:
            raise InputError(
                f"The model takes {'uint8' if takes_bytes else 'float'} batches "
                f"of shape (N, {', '.join(map(str, sample_shape))}), "
                f"not {samples.dtype} of shape {samples.shape}.",
                "Stack the results of preprocess(), or pass images to predict().",
            )
        return samples

    def _require_shapes(self, shapes: list[list[int | None]]) -> None:
        """Those of the file's input and outputs, with None for a side that is free."""
        batch = None if self.input.max_batch else self.input.shape[0]
        if shapes != [[batch, *each.shape[1:]] for each in (self.input, *self.outputs)]:
            raise InputError(
                f"The bundle is damaged: {MANIFEST} does not describe {self.what}.", "Export it again."
            )

    @abstractmethod
    def _infer(self, batch: Pixels) -> Floats:
        """A batch of a size that the model takes, to its `joined` outputs. Several threads may call it."""


def filled(batch: Pixels, size: int) -> Pixels:
    """A batch that is too small repeats its own samples."""
    return batch if len(batch) >= size else np.resize(batch, (size, *batch.shape[1:]))


def require_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(
            f"{threads} threads cannot be used.", "Pass 1 to 1024, or leave it out for one a core."
        )
