"""The reference for the user's images: PyTorch's model if it can be had again, or else the exact file."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from vitexport import extras
from vitexport.backends.choice import open_pipeline
from vitexport.backends.gpu import find_gpu
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.backends.tensorrt.manifest import has_engine
from vitexport.bundle import FP32, Bundle, Check, Floats, Manifest, Pixels, Size
from vitexport.errors import GateError, InputError, MachineError, VitexportError, warn
from vitexport.extras import require
from vitexport.names import Backend
from vitexport.tasks import task_of
from vitexport.verify import checks

if TYPE_CHECKING:
    from vitexport.models.torch_model import TorchModel

_IMAGES_TO_RECOGNISE = 2


@dataclass
class Reference:
    bundle: Bundle
    name: str
    run: Callable[[Pixels], Floats]
    pipeline: Pipeline | None = None
    """The exact file's, where that is the reference."""

    @cached_property
    def on_built_in_photos(self) -> Check:
        assert self.pipeline is not None
        return checks.check_on_references(self.bundle, self.pipeline)


def open_reference(
    bundle: Bundle, pipelines: Sequence[Pipeline], cleanup: ExitStack, *, pytorch: bool
) -> Reference:
    """For the size of those pipelines, which are open already, and may include the exact file's."""
    reason, first = None, pipelines[0]
    if pytorch:
        try:
            model = torch_model_of(bundle, cleanup, first.spec.size)
            return Reference(bundle, bundle.manifest.original, partial(_run, first.manifest, model))
        except VitexportError as error:
            reason = error.cause.rstrip(".")
    size, graph = first.spec.size, first.manifest.graph
    spec = RunSpec(bundle.manifest.exact, _exact_backend(bundle, size), first.spec.threads, size=size)
    name = graph.engine(spec.variant) if spec.on_gpu else graph.onnx(spec.variant)
    if reason:
        original = "original file" if bundle.manifest.weights.origin == "onnx" else "PyTorch model"
        warn(f"The images are compared with {name}, since the {original} is not at hand: {reason}.")
    found = (each for each in pipelines if each.spec == spec)
    exact = next(found, None) or cleanup.enter_context(open_pipeline(bundle, spec))
    reference = Reference(bundle, name, partial(checks.rows, exact), exact)
    if not (stored := reference.on_built_in_photos).passed:
        rebuild = f"Rebuild it: {bundle.call_to_build('fp32', size=size)}"
        fix = rebuild if spec.on_gpu else "Upgrade ONNX Runtime."
        raise GateError(f"{name} drifts from {stored.reference} here: {stored.basis}.", fix)
    return reference


def _exact_backend(bundle: Bundle, size: Size | None) -> Backend:
    """On a board without ONNX Runtime, the FP32 engine is the reference."""
    try:
        require("onnxruntime", extra="cpu")
    except MachineError as error:
        if bundle.manifest.exact != FP32 or not find_gpu():
            raise
        if not has_engine(bundle, FP32, size):
            raise MachineError(
                "Your images need an FP32 model to be compared with, and ONNX Runtime is not here.",
                f"Build that engine with: {bundle.call_to_build('fp32', size=size)}. "
                "Or: pip install 'vitexport[cpu]'",
            ) from error
        return "tensorrt"
    return "cpu"


def torch_model_of(bundle: Bundle, cleanup: ExitStack, size: Size | None = None) -> "TorchModel":
    """It is the bundle's model only if it gives the stored outputs again."""
    if not extras.has_exporter():
        raise InputError("the [export] extra is not installed", "Install it.")
    from vitexport.models.loading import reopen
    from vitexport.verify.pytorch import is_close

    model, sized = reopen(bundle.manifest, cleanup, size), bundle.manifest.at(size)
    inputs, stored = (part[:_IMAGES_TO_RECOGNISE] for part in bundle.references(size))
    if not is_close(task_of(sized).flat.thin(_run(sized, model, inputs)), stored):
        raise InputError(f"{bundle.manifest.model} no longer gives the stored outputs", "Export it again.")
    return model


def _run(manifest: Manifest, model: "TorchModel", batch: Pixels) -> Floats:
    from vitexport.verify.pytorch import run_in_pytorch

    return run_in_pytorch(model, batch, manifest.preprocessing, manifest.input.shape[0])
