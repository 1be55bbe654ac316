"""What `check --data` compares with: PyTorch's model if it can be had again, or else the exact file."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check
from vitexport.errors import GateError, InputError, VitexportError, warn
from vitexport.pipeline import tooling, verification
from vitexport.runtime.choice import open_exact
from vitexport.runtime.runner import Runner

_PICTURES_TO_RECOGNISE = 2


@dataclass
class Reference:
    bundle: Bundle
    name: str
    run: Callable[[Pixels], Floats]
    runner: Runner | None = None
    """The exact file's, where that is the reference."""

    @cached_property
    def on_stored_pictures(self) -> Check:
        assert self.runner is not None
        return verification.check_on_references(self.bundle, self.runner)


def open_reference(
    bundle: Bundle, runners: Sequence[Runner], cleanup: ExitStack, threads: int | None
) -> Reference:
    """`runners` are open already, and may include the exact file's."""
    name = bundle.manifest.exact_file
    try:
        return Reference(bundle, verification.PYTORCH, _pytorch(bundle, cleanup))
    except VitexportError as error:
        reason = error.cause.rstrip(".")
        warn(f"The pictures are compared with {name}, since the PyTorch model is not at hand: {reason}.")
    whole = (each for each in runners if not each.streams and not each.merging)
    exact = (each for each in whole if (each.precision, each.backend) == ("fp32", "cpu"))
    runner = next(exact, None) or cleanup.enter_context(open_exact(bundle, threads))
    reference = Reference(bundle, name, runner.run, runner)
    if not (stored := reference.on_stored_pictures).passed:
        raise GateError(
            f"{name} drifts from {stored.reference} here: {stored.basis}.", "Upgrade ONNX Runtime."
        )
    return reference


def _pytorch(bundle: Bundle, cleanup: ExitStack) -> Callable[[Pixels], Floats]:
    """It is the bundle's model only if it gives the stored outputs again."""
    if not tooling.has_exporter():
        raise InputError("the [export] extra is not installed", "Install it.")
    from vitexport.models.loading import reopen
    from vitexport.pipeline.pytorch_outputs import is_close, run_in_pytorch

    manifest = bundle.manifest
    model = reopen(manifest, cleanup)

    def run(batch: Pixels) -> Floats:
        return run_in_pytorch(model, batch, manifest.preprocessing, manifest.input.shape[0])

    inputs, stored = (part[:_PICTURES_TO_RECOGNISE] for part in bundle.references())
    if not is_close(run(inputs), stored):
        raise InputError(f"{manifest.model} no longer gives the stored outputs", "Export it again.")
    return run
