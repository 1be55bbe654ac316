"""`vitexport.check_pack`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vitexport.backends.choice import open_pipeline
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.library import load_library
from vitexport.backends.tensorrt.run import TensorRtRunner, require_gpu
from vitexport.bundle import Check, Manifest, StrPath
from vitexport.errors import InputError, opt
from vitexport.names import Outcome, PackTarget
from vitexport.results import Result
from vitexport.serving import deepstream
from vitexport.serving.contents import read_pack
from vitexport.serving.triton import TritonRunner
from vitexport.targets import STANDARD
from vitexport.verify.checks import check_on_references
from vitexport.verify.verdicts import worst_of


@dataclass(frozen=True)
class PackReport(Result):
    path: Path
    target: PackTarget
    checks: dict[str, Check]
    """By the name of each engine, or of Triton's model."""
    verdict: Outcome
    """The worst of theirs."""

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.checks.values())


def check_pack(pack: StrPath, *, url: str | None = None) -> PackReport:
    """Compare what a pack serves with PyTorch's stored outputs. A failed gate is reported, not raised.

    For DeepStream that is each engine in the folder, so call it after nvinfer's first start. For Triton it is
    the model in the running server at `url`, together with any other graph of its pipeline.
    """
    packed, bundle = read_pack(folder := Path(pack))
    graph = packed.served
    spec = RunSpec(
        packed.variant, "tensorrt" if packed.for_tensorrt else "cpu", None, graph.pipeline, graph.size
    )
    if packed.target == "deepstream":
        if url is not None:
            raise InputError("A DeepStream pack is checked on this machine's GPU.", f"Leave out {opt.url}.")
        pipelines = _engines(folder, packed.manifest.at(graph.size), spec)
    elif url is None:
        raise InputError(
            "A Triton pack is checked in the running server.", f"Add {opt.url('localhost:8000')}."
        )
    else:
        stem = folder.resolve().name.removesuffix(graph.suffix)
        pipelines = iter(
            [
                open_pipeline(
                    bundle, spec, lambda _, each, spec: TritonRunner(each, spec, url, stem + each.suffix)
                )
            ]
        )
    checks = {}
    for pipeline in pipelines:
        with pipeline:
            checks[" and ".join(each.what for each in pipeline.runners)] = check_on_references(
                bundle, pipeline
            )
    return PackReport(folder, packed.target, checks, worst_of([each.verdict for each in checks.values()]))


def _engines(folder: Path, manifest: Manifest, spec: RunSpec) -> Iterator[Pipeline]:
    if not (paths := sorted(folder.glob("*.engine"))):
        raise InputError(
            f"{folder} has no engine yet.",
            "Start the pipeline once, with this folder writable, so that nvinfer builds and saves one.",
        )
    gpu, library = require_gpu("Run this where DeepStream runs."), load_library(STANDARD)
    for path in paths:

        def refusal(problem: str, path: Path = path) -> InputError:
            return InputError(f"{path} {problem}.", "Run this with the GPU and the TensorRT that built it.")

        graph = deepstream.graph_of(path, manifest.graph)
        runner = TensorRtRunner(graph, spec, path, library, gpu, refusal)
        yield Pipeline(manifest.model_copy(update={"graphs": (graph,)}), spec, [runner])
