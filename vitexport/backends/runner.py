"""What every back end offers: one graph, with named tensors in and out.

Each name in `Backend` is a module of this package, whose `RUNNER` is its class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from vitexport.bundle import Array, Bundle, Graph, Manifest, Size, Variant
from vitexport.errors import InputError, opt
from vitexport.names import MANIFEST, Backend, PipelineName, Precision

C = TypeVar("C", bound="Closable")


class Tensor(Protocol):
    """A numpy array, or one that a back end has left on its device. `np.asarray` copies that to the host."""

    def __len__(self) -> int: ...
    def __array__(self) -> Array: ...


Feeds = Mapping[str, Tensor]


@dataclass(frozen=True)
class RunSpec:
    """What runs, and on what."""

    variant: Variant
    backend: Backend = "cpu"
    threads: int | None = None
    pipeline: PipelineName = "whole"
    size: Size | None = None
    """Which of a bundle's several input sizes."""

    def __post_init__(self) -> None:
        require_threads(self.threads)

    @property
    def precision(self) -> Precision:
        return self.variant.precision

    @property
    def streaming(self) -> bool:
        return self.pipeline == "streaming"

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

    def graphs(self, manifest: Manifest) -> list[Graph]:
        return manifest.graphs_of(self.pipeline, self.size)

    def onnx(self, graph: Graph) -> str:
        """The file that runs, or that the engine was built from."""
        return graph.onnx(self.variant, for_cpu=self.backend != "tensorrt")


def specs_of(
    manifest: Manifest, variant: Variant, backend: Backend = "cpu", threads: int | None = None
) -> list[RunSpec]:
    """One for each of the bundle's pipelines, which between them run every graph."""
    return [RunSpec(variant, backend, threads, *each) for each in manifest.pipelines]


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
    bfloat16 = False
    """Whether it computes in that whatever is not INT8."""
    note = ""
    """How the run differs from what the file says, in words."""

    def __init__(self, graph: Graph, spec: RunSpec, path: Path) -> None:
        """`path` is the file to run. A subclass loads it."""
        self.graph, self.spec, self.what = graph, spec, path.name
        self.source = path.name
        """The ONNX file that runs, or that the engine was built from."""
        if spec.is_widened:
            self.note = " (widened to FP32)"

    @classmethod
    def open(cls, bundle: Bundle, graph: Graph, spec: RunSpec) -> "Runner":
        return cls(graph, spec, bundle.file(spec.onnx(graph)))

    @cached_property
    def fix_if_it_drifts(self) -> str | None:
        """Kernels that the bundle's gates did not run on are checked as they load. None for the others."""
        return use_the_cpu()

    @abstractmethod
    def infer(self, feeds: Feeds) -> dict[str, Any]:
        """Every input of one batch to every output. Several threads may call it.

        An output that is `on_device` may be any `Tensor`. The others are numpy's arrays.
        """

    def start(self, feeds: Feeds) -> Callable[[], dict[str, Any]]:
        """For a back end that `overlaps`. What it returns waits for the outputs."""
        raise NotImplementedError

    def concatenate(self, parts: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        """Tensors end to end as one of that shape, wherever this back end has left them."""
        return np.concatenate([np.asarray(each).ravel() for each in parts]).reshape(shape)

    def close(self) -> None:
        """For a subclass that holds more than memory."""

    def _require_shapes(self, shapes: Mapping[str, Sequence[int | None]]) -> None:
        """Those of the file's inputs and outputs, with None for a side that is free."""
        ends = (*self.graph.inputs, *self.graph.outputs)
        wanted = {each.name: [None if each.max_batch else each.shape[0], *each.shape[1:]] for each in ends}
        if shapes != wanted:
            raise InputError(
                f"The bundle is damaged: {MANIFEST} does not describe {self.what}.", "Export it again."
            )


def closed() -> InputError:
    return InputError("This model has been closed.", "Load it again.")


def require_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise InputError(
            f"{threads} threads cannot be used.", "Pass 1 to 1024, or leave it out for one a core."
        )
