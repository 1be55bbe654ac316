from typing import Annotated

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option, switch
from vitexport.cli.terminal import note, show_json


def onnx(
    model: options.Model,
    exporting: options.Exporting,
    output: options.Output = None,
    fp16: Annotated[bool, switch("--fp16", "Also write FP16.")] = False,
    int8: Annotated[bool, switch("--int8", "Also write INT8.")] = False,
    fp8: options.Fp8 = False,
    calib: options.Calib = None,
    min_agreement: options.MinAgreement = None,
    keep_float: options.KeepFloat = None,
    merge_schedule: Annotated[
        str | None,
        option("BLOCK:TOKENS,...", "Merge down to so many tokens in these blocks: faster, less exact."),
    ] = None,
    merge_tokens: Annotated[
        int, option("R", "Or a schedule of R fewer in every block.", min=0, show_default=False)
    ] = 0,
    merge_from: Annotated[int, option("BLOCK", "The first block that merges R, from 0.", min=0)] = 0,
    as_json: options.Json = False,
) -> None:
    """Export a model to a bundle of checked ONNX files.

    Example: vitexport onnx vit_base_patch16_224 --fp16 --int8 --calib photos
    """
    with progress.task("Exporting"):
        bundle = vitexport.export(
            model,
            output=output,
            fp16=fp16,
            int8=int8,
            fp8=fp8,
            calib=calib,
            min_agreement=min_agreement,
            keep_float=keep_float,
            merge_schedule=merge_schedule,
            merge_tokens=merge_tokens,
            merge_from=merge_from,
            **vars(exporting),
        )
    if as_json:
        show_json(bundle.to_dict())
        return
    summary.show_model(bundle.manifest)
    summary.show_files(bundle, summary.onnx_files(bundle), f"Wrote {bundle.path}")
    engine = "" if bundle.manifest.not_in_tensorrt else f", or vitexport trt {summary.quoted(bundle.path)}"
    note(f"Next: {summary.predict_command(bundle.path, bundle.manifest.preprocessing.frames)}{engine}")
