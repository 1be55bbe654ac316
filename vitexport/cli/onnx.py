from pathlib import Path
from typing import Annotated

import typer

import vitexport
from vitexport.cli import options
from vitexport.cli.summary import show_files
from vitexport.cli.terminal import note, show


def onnx(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name from `vitexport models`.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder. By default, exports/MODEL."),
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your weights, in place of the published ones.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Untrained weights, for timing.")
    ] = False,
    fp16: Annotated[bool, typer.Option("--fp16", help="Also write FP16.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Also write INT8.")] = False,
    calib: options.Calib = None,
) -> None:
    """Export a model to a bundle of checked ONNX files.

    Example: vitexport onnx vit_base_patch16_224 --fp16 --int8 --calib photos
    """
    bundle = vitexport.export(
        model,
        output=output,
        checkpoint=checkpoint,
        random_weights=random_weights,
        fp16=fp16,
        int8=int8,
        calib=calib,
    )
    if entry := bundle.manifest.weights.entry:
        note(f"Used the weights under {entry}.")
    show_files(bundle, bundle.manifest.precisions)
    show(f"Wrote {bundle.path}")
    note(f"Next: vitexport predict {bundle.argument} PICTURE, or vitexport trt {bundle.argument}")
