"""`vitexport.info`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitexport import progress
from vitexport.backends.gpu import find_gpu
from vitexport.backends.tensorrt.frame_graphs import FrameGraphs
from vitexport.backends.tensorrt.frames import built_frames
from vitexport.backends.tensorrt.manifest import fastest_engine, whole_engine
from vitexport.bundle import (
    A_FILE,
    A_MODULE,
    FP16,
    Bundle,
    Check,
    Graph,
    Manifest,
    Step,
    StrPath,
    Variant,
    format_size,
    open_bundle,
    step_of,
)
from vitexport.errors import InputError, MachineError
from vitexport.names import Outcome, Precision
from vitexport.results import Result


@dataclass(frozen=True)
class FileInfo(Result):
    name: str
    size: int
    """In bytes, with any external weights that it does not share."""
    verdict: Outcome | None
    """When it was made. None if it was not checked, or its release recorded none."""
    check: Check | None
    error: str | None
    """Why it is no longer the file that was checked."""


@dataclass(frozen=True)
class EngineInfo(FileInfo):
    precision: Precision
    built_with: str | None = None
    runs_here: bool = False
    """Whether this machine has a GPU and a TensorRT that it suits."""
    is_fastest: bool = False
    """By `tune`."""


@dataclass(frozen=True)
class BundleInfo(Result):
    bundle: Path
    manifest: Manifest
    files: list[FileInfo]
    engines: list[EngineInfo]
    steps: list[Step]
    """The calls that make it again, in order."""
    caveats: list[str]
    """About those."""

    @property
    def intact(self) -> bool:
        return not any(each.error for each in (*self.files, *self.engines))

    def json_fields(self) -> dict[str, Any]:
        manifest = self.manifest
        about = {"model": manifest.model, "task": manifest.task, "random_weights": manifest.random_weights}
        return about | {"intact": self.intact} | vars(self)


def info(bundle: StrPath) -> BundleInfo:
    """What a bundle is, and how it was made. Every file is compared with its hash, and nothing is run."""
    opened = open_bundle(bundle)
    manifest = opened.manifest
    names = manifest.shown_files
    files = [
        FileInfo(name, manifest.size_of(name), check.verdict if check else None, check, opened.damage(name))
        for name in progress.track(names, "Comparing hashes")
        for check in [manifest.files[name].check]
    ]
    built = [
        (each, graph)
        for graph, each in [*manifest.possible_engines, *_frame_engines(opened)]
        if opened.locate(graph.engine(each)).is_file()
    ]
    fastest = fastest_engine(opened) if built else None
    found = [_engine(opened, graph, it, it == fastest and manifest.takes_image(graph)) for it, graph in built]
    steps = [*manifest.steps, *(step for _, step in found if step)]
    steps += [step_of("tune", backend="tensorrt")] * any(engine.is_fastest for engine, _ in found)
    engines = [engine for engine, _ in found]
    return BundleInfo(opened.path, manifest, files, engines, steps, list(_caveats(manifest.steps)))


def _frame_engines(bundle: Bundle) -> Iterator[tuple[Graph, Variant]]:
    for frame in built_frames(bundle):
        with suppress(InputError):  # They are left from an export of another kind of model.
            yield from ((each, FP16) for each in FrameGraphs(bundle.manifest, frame).graphs)


def _engine(
    bundle: Bundle, graph: Graph, variant: Variant, is_fastest: bool
) -> tuple[EngineInfo, Step | None]:
    """With the step that builds it, unless another engine's step does."""
    name, size = graph.engine(variant), bundle.locate(graph.engine(variant)).stat().st_size
    try:
        _, built = whole_engine(bundle, graph, variant)
    except InputError as error:
        return EngineInfo(name, size, None, None, str(error), variant.precision), None
    runs_here = False
    with suppress(MachineError):
        runs_here = (gpu := find_gpu()) is not None and built.fits(built.library_here(), gpu)
    settings, verdict = built.settings, built.check.verdict if built.check else None
    own = built.check, None, variant.precision, built.maker, runs_here, is_fastest
    own_frames = (it for it in built_frames(bundle) if bundle.manifest.nearest(it).graph.size == graph.size)
    frames = [f"{width}x{height}" for height, width in own_frames]
    step = step_of(
        "build_engine",
        precision=variant.precision,
        size=graph.size and format_size(graph.size),
        frame=frames or None,
        weak_typing=settings.weak_typing,
        workspace=settings.workspace_mb,
        optimization_level=settings.optimization_level,
    )
    is_replayed = bundle.manifest.takes_image(graph) and not variant.form
    return EngineInfo(name, size, verdict, *own), step if is_replayed else None


def _caveats(steps: Sequence[Step]) -> Iterator[str]:
    if not steps or (first := steps[0]).model is None:
        yield "This bundle does not record the command that exported it."
        return
    if first.model == A_MODULE:
        yield f"It was exported from a module. In place of {A_MODULE}, name a function that builds that."
    for name, value in first.options.items():
        if value == A_MODULE:
            yield f"In place of {A_MODULE} as the {name}, name the transform that was passed from Python."
        if value == A_FILE:
            yield f"In place of {A_FILE}, name a file with the {name} that bundle.json lists."
