from pathlib import Path
from typing import Annotated

import typer

import vitexport
from vitexport.cli import options
from vitexport.cli.summary import show_checks, stage_name
from vitexport.cli.terminal import note, show, show_json
from vitexport.errors import GateError


def check(
    bundle: options.BundleArgument = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR|FILE",
            help="A folder or list of pictures or videos; classes add top-1. By default, the stored ones.",
        ),
    ] = None,
    as_json: options.Json = False,
    precision: options.PrecisionOption = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    ray: options.Ray = None,
) -> None:
    """Measure how far each precision drifts from PyTorch. Exits with 1 if a gate fails.

    Example: vitexport check --data imagenet/val
    """
    report = vitexport.check(
        options.resolve(bundle), data=data, precision=precision, backend=backend, threads=threads, ray=ray
    )
    if as_json:
        show_json({**vars(report), "stages": [stage.model_dump() for stage in report.stages]})
    else:
        if report.reference_top1 is not None:
            show(f"{report.reference} gets {report.reference_top1:.1%} of {report.samples} pictures right.")
            show()
        show_checks({stage_name(stage): stage for stage in report.stages})
    if not report.passed:
        failed = ", ".join(stage_name(stage) for stage in report.stages if not stage.passed)
        if data is None and report.stages[0].backend == "tensorrt":
            fix = "Rebuild the engine on this machine, with vitexport trt"
        elif report.merges_tokens:
            fix = "Export with fewer --merge-tokens"
        else:
            fix = "Calibrate on pictures like these, or use more precision"
        note(f"Error: too much drift in {failed}. {fix}.")
        raise typer.Exit(GateError.exit_code)
