from typing import Annotated

import typer

import vitexport
from vitexport import progress
from vitexport.cli import options
from vitexport.cli.summary import show_files
from vitexport.cli.terminal import note, show


def quantize(
    bundle: options.BundleArgument = None,
    calib: options.Calib = None,
    min_agreement: options.MinAgreement = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Add FP16, and not INT8.")] = False,
    keep_float: options.KeepFloat = None,
) -> None:
    """Add INT8 to a bundle, within an accuracy budget.

    Example: vitexport quantize --calib photos --min-agreement 0.98
    """
    with progress.task("Converting"):
        result = vitexport.quantize(
            options.resolve(bundle),
            calib=calib,
            min_agreement=min_agreement,
            fp16=fp16,
            keep_float=keep_float,
        )
    precision = "fp16" if fp16 else "int8"
    show_files(result, [precision])
    show(f"Added {precision.upper()} to {result.path}")
    note(f"Next: vitexport bench {result.argument}, or vitexport trt {result.argument} --{precision}")
