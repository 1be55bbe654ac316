"""The reference for the user's images: PyTorch's model if it can be had again, or else the exact file."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from vitexport import extras
from vitexport.backends.choice import open_runner
from vitexport.backends.gpu import find_gpu
from vitexport.backends.runner import Runner, RunSpec
from vitexport.backends.tensorrt.manifest import built_engines
from vitexport.bundle.names import Backend
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check
from vitexport.errors import GateError, InputError, MachineError, VitexportError, warn
from vitexport.extras import require
from vitexport.verify import checks

if TYPE_CHECKING:
    from vitexport.models.torch_model import TorchModel

_IMAGES_TO_RECOGNISE = 2


@dataclass
class Reference:
    bundle: Bundle
    name: str
    run: Callable[[Pixels], Floats]
    runner: Runner | None = None
    """The exact file's, where that is the reference."""

    @cached_property
    def on_stored_images(self) -> Check:
        assert self.runner is not None
        return checks.check_on_references(self.bundle, self.runner)


def open_reference(
    bundle: Bundle, runners: Sequence[Runner], cleanup: ExitStack, *, pytorch: bool
) -> Reference:
    """`runners` are open already, and may include the exact file's."""
    reason = None
    if pytorch:
        try:
            return Reference(
                bundle, bundle.manifest.original, partial(_run, bundle, torch_model_of(bundle, cleanup))
            )
        except VitexportError as error:
            reason = error.cause.rstrip(".")
    spec = RunSpec(bundle.manifest.exact, _exact_backend(bundle), runners[0].spec.threads)
    name = spec.variant.engine if spec.on_gpu else spec.variant.onnx
    if reason:
        original = "original file" if bundle.manifest.weights.origin == "onnx" else "PyTorch model"
        warn(f"The images are compared with {name}, since the {original} is not at hand: {reason}.")
    exact = (each for each in runners if each.spec == spec)
    runner = next(exact, None) or cleanup.enter_context(open_runner(bundle, spec))
    reference = Reference(bundle, name, runner.run, runner)
    if not (stored := reference.on_stored_images).passed:
        fix = f"Rebuild it: {bundle.call_to_build('fp32')}" if spec.on_gpu else "Upgrade ONNX Runtime."
        raise GateError(f"{name} drifts from {stored.reference} here: {stored.basis}.", fix)
    return reference


def _exact_backend(bundle: Bundle) -> Backend:
    """On a board without ONNX Runtime, the FP32 engine is the reference."""
    try:
        require("onnxruntime", extra="cpu")
    except MachineError as error:
        if bundle.manifest.merging or not find_gpu():
            raise
        if not built_engines(bundle, "fp32"):
            raise MachineError(
                "Your images need an FP32 model to be compared with, and ONNX Runtime is not here.",
                f"Build that engine with: {bundle.call_to_build('fp32')}. Or: pip install 'vitexport[cpu]'",
            ) from error
        return "tensorrt"
    return "cpu"


def torch_model_of(bundle: Bundle, cleanup: ExitStack) -> "TorchModel":
    """It is the bundle's model only if it gives the stored outputs again."""
    if not extras.has_exporter():
        raise InputError("the [export] extra is not installed", "Install it.")
    from vitexport.models.loading import reopen
    from vitexport.verify.pytorch import is_close

    model = reopen(bundle.manifest, cleanup)
    inputs, stored = (part[:_IMAGES_TO_RECOGNISE] for part in bundle.references())
    if not is_close(bundle.manifest.layout.thin(_run(bundle, model, inputs)), stored):
        raise InputError(f"{bundle.manifest.model} no longer gives the stored outputs", "Export it again.")
    return model


def _run(bundle: Bundle, model: "TorchModel", batch: Pixels) -> Floats:
    from vitexport.verify.pytorch import run_in_pytorch

    return run_in_pytorch(model, batch, bundle.manifest.preprocessing, bundle.manifest.input.shape[0])
