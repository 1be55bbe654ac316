"""The commands that write a pack, and check it where it is served."""

from dataclasses import dataclass
from pathlib import Path

from typer import Argument, Exit

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option
from vitexport.cli.summary import quoted
from vitexport.cli.terminal import complain, note, show, show_json, show_table
from vitexport.errors import GateError
from vitexport.names import BackendOption, PackTarget, Precision

_FIXES = {
    "deepstream": "Do not use that engine. On this machine, run vitexport trt on the bundle, which tries "
    "other settings until one is right, and pack again.",
    "triton": "Check that the server has loaded this pack, and undo any change to its config.pbtxt.",
}


@dataclass(frozen=True)
class Packing:
    output: Path | None = options.output("DIR", "Its parent folder. By default, triton or deepstream.")
    name: str | None = option("TEXT", "The model's name there. By default, the bundle's.")
    precision: Precision | None = option(None, "By default, the most exact, but DeepStream gets FP32 last.")
    backend: BackendOption = option(
        None, "auto takes a verified engine, or else the ONNX file.", default="auto"
    )
    size: list[str] | None = option("HxW", "Which of the bundle's several sizes.")
    graph: str | None = option("NAME", "A streaming encoder in place of the whole model, such as spatial.")


def pack(
    packing: Packing,
    target: PackTarget = option(None, "The program that will serve it.", "--for", default=...),
    bundle: Path | None = options.BUNDLE,
    as_json: bool = options.JSON,
) -> None:
    """Write a Triton model repository, or a DeepStream configuration.

    Example: vitexport pack exports/t2t_vit_14 --for triton --precision fp16
    """
    with progress.task("Packing"):
        packed = vitexport.pack(options.resolve(bundle), target, **vars(packing))
    if as_json:
        show_json(packed)
        return
    show(f"Packed {packed.source} in {packed.path}")
    for caveat in packed.caveats:
        show(f"  {caveat}")
    if target == "triton":
        note(f"Next: tritonserver --model-repository {quoted(packed.path.parent.absolute())}")
        note(f"Then: vitexport check-pack {quoted(packed.path)} --url localhost:8000")
    else:
        note(f"Next, in your pipeline: nvinfer config-file-path={quoted(packed.config.absolute())}")
        note(f"Then: vitexport check-pack {quoted(packed.path)}")


def check_pack(
    pack: Path = Argument(metavar="PACK", help="A folder that pack wrote."),
    url: str | None = option("HOST:PORT", "The running Triton's HTTP address."),
    as_json: bool = options.JSON,
) -> None:
    """Check the engine that DeepStream built, or the model in Triton. Exits with 1 if it fails its gate.

    Example: vitexport check-pack deepstream/t2t_vit_14
    """
    with progress.task("Checking the pack"):
        report = vitexport.check_pack(pack, url=url)
    if as_json:
        show_json(report)
    else:
        summary.explain_checks(report.checks)
        rows = [
            [summary.agreement(each), f"{each.noise:.4f}", summary.VERDICTS[each.verdict], each.how]
            for each in report.checks.values()
        ]
        show_table(["agreement", "relative error", "verdict", "ran"], rows, ">><<")
    for name, each in report.checks.items():
        if not each.passed:
            complain(f"Error: {name} drifts from {each.reference}: {each.basis}.")
    if not report.passed:
        complain(_FIXES[report.target])
        raise Exit(GateError.exit_code)
