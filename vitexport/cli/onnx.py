from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import vitexport
from vitexport.bundle.names import Interpolation
from vitexport.cli import options
from vitexport.cli.summary import show_files, show_model
from vitexport.cli.terminal import note, show

_MODEL = "A name from `vitexport models`, timm:NAME, hf:REPO_OR_FOLDER, or file.py:callable."


def onnx(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="The bundle's folder. By default, exports/MODEL."),
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Your weights, not the published ones.")
    ] = None,
    entry: Annotated[
        str | None,
        Option(metavar="NAME", help="Which of a checkpoint's weights. By default, the averaged ones."),
    ] = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Untrained weights, for timing.")
    ] = False,
    fp16: Annotated[bool, Option("--fp16", help="Also write FP16.")] = False,
    int8: Annotated[bool, Option("--int8", help="Also write INT8.")] = False,
    calib: options.Calib = None,
    size: Annotated[str | None, Option(metavar="N|HxW", help="The picture size: 384, or 224x320.")] = None,
    batch: Annotated[str, Option(metavar="N|MIN:MAX", help="The batch size, or a range such as 1:8.")] = "1",
    labels: Annotated[Path | None, Option(metavar="FILE", help="Class names, as text, CSV or JSON.")] = None,
    features: Annotated[
        bool, Option("--features", help="Give embeddings: leave out the classifier.")
    ] = False,
    uint8_input: Annotated[
        bool, Option("--uint8-input", help="Take NHWC bytes; normalise in the graph.")
    ] = False,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels of 0 to 1.")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")] = None,
    crop: Annotated[
        str | None, Option(metavar="SHARE|squash", help="How much of the short side is kept, such as 0.875.")
    ] = None,
    interpolation: Annotated[Interpolation | None, Option(help="How pictures are resized.")] = None,
    trust_checkpoint: Annotated[
        bool, Option("--trust-checkpoint", help="Unpickle any class in the checkpoint, which can run code.")
    ] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that an hf: model brings.")
    ] = False,
) -> None:
    """Export a model to a bundle of checked ONNX files.

    Example: vitexport onnx vit_base_patch16_224 --fp16 --int8 --calib photos
    """
    bundle = vitexport.export(
        model,
        output=output,
        checkpoint=checkpoint,
        entry=entry,
        random_weights=random_weights,
        fp16=fp16,
        int8=int8,
        calib=calib,
        size=size,
        batch=batch,
        labels=labels,
        features=features,
        uint8_input=uint8_input,
        mean=mean,
        std=std,
        crop=crop,
        interpolation=interpolation,
        trust_checkpoint=trust_checkpoint,
        trust_remote_code=trust_remote_code,
    )
    show_model(bundle.manifest)
    show_files(bundle, bundle.manifest.precisions)
    show(f"Wrote {bundle.path}")
    engine = "" if bundle.manifest.not_in_tensorrt else f", or vitexport trt {bundle.argument}"
    note(f"Next: vitexport predict {bundle.argument} PICTURE{engine}")
