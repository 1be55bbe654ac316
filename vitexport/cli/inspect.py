from pathlib import Path
from typing import Annotated

from typer import Argument

import vitexport
from vitexport import progress
from vitexport.cli import options
from vitexport.cli.options import option
from vitexport.cli.terminal import note, show, show_json, show_table


def inspect(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="Image models, named as for onnx, or bundles.")
    ],
    loading: options.Loading,
    image: Annotated[Path, option("FILE", "The image to run.")],
    output: Annotated[Path, options.output("DIR", "The folder for the PNGs and the page.")] = Path(
        "inspection"
    ),
    size: Annotated[str | None, options.grouped(options.SHAPES, "N|HxW", "Such as 384 or 224x320.")] = None,
    merge_tokens: Annotated[
        int, option("R", "Draw the effect of merging R tokens a block.", min=0, show_default=False)
    ] = 0,
    as_json: options.Json = False,
) -> None:
    """Draw feature maps, position embeddings and attention. Several models are set side by side.

    Example: vitexport inspect timm:resnet50.a1_in1k vit_base_patch16_224 --image dog.jpg
    """
    with progress.task("Inspecting"):
        inspection = vitexport.inspect(
            *models, image=image, output=output, size=size, merge_tokens=merge_tokens, **vars(loading)
        )
    if as_json:
        show_json(inspection)
        return
    rows = [
        [
            model.name,
            str(len(model.layers)),
            str(sum(layer.count for layer in model.layers)),
            str(sum(len(layer.dead) for layer in model.layers)),
            str(sum(len(layer.extreme) for layer in model.layers)),
            "random weights" if model.random_weights else model.answer or "an embedding",
        ]
        for model in inspection.models
    ]
    show_table(["model", "layers", "channels", "dead", "extreme", "prediction"], rows, "<>>>><")
    show()
    show(f"Wrote {inspection.page}, and beside it {', '.join(each.name for each in inspection.figures)}")
    note(f"Next: open {inspection.page} in a browser")
