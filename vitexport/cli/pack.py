from pathlib import Path
from typing import Annotated

import vitexport
from vitexport import progress
from vitexport.bundle.names import BackendOption, PackTarget, Precision
from vitexport.cli import options
from vitexport.cli.options import option
from vitexport.cli.summary import quoted
from vitexport.cli.terminal import note, show, show_json


def pack(
    target: Annotated[PackTarget, option(None, "The program that will serve it.", "--for")],
    bundle: options.BundleArgument = None,
    output: Annotated[
        Path | None, options.output("DIR", "Its parent folder. By default, triton or deepstream.")
    ] = None,
    name: Annotated[str | None, option("TEXT", "The model's name there. By default, the bundle's.")] = None,
    precision: Annotated[
        Precision | None, option(None, "By default, the most exact for Triton and FP16 for DeepStream.")
    ] = None,
    backend: Annotated[
        BackendOption, option(None, "auto takes a verified engine, or else the ONNX file.")
    ] = "auto",
    graph: Annotated[
        str | None,
        option("NAME", "One of several graphs: a size such as 480x640, or spatial.", "--graph", "--size"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a Triton model repository, or a DeepStream configuration.

    Example: vitexport pack exports/t2t_vit_14 --for triton --precision fp16
    """
    with progress.task("Packing"):
        packed = vitexport.pack(
            options.resolve(bundle),
            target,
            output=output,
            name=name,
            precision=precision,
            backend=backend,
            graph=graph,
        )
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
