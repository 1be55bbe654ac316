from typing import Annotated

import vitexport
from vitexport import progress
from vitexport.bundle.variants import one_precision
from vitexport.cli import options, summary
from vitexport.cli.options import switch
from vitexport.cli.terminal import note, show_json


def quantize(
    bundle: options.BundleArgument = None,
    calib: options.Calib = None,
    min_agreement: options.MinAgreement = None,
    fp16: Annotated[bool, switch("--fp16", "Add FP16 in place of INT8.")] = False,
    fp8: Annotated[bool, switch("--fp8", "Add FP8 in place of INT8.")] = False,
    precision: options.NamedPrecision = None,
    keep_float: options.KeepFloat = None,
    as_json: options.Json = False,
) -> None:
    """Add INT8 to a bundle, within an accuracy budget.

    Example: vitexport quantize --calib photos --min-agreement 0.98
    """
    precision = one_precision("int8", precision, fp16=fp16, fp8=fp8)
    with progress.task("Converting"):
        result = vitexport.quantize(
            options.resolve(bundle),
            calib=calib,
            min_agreement=min_agreement,
            precision=precision,
            keep_float=keep_float,
        )
    if as_json:
        show_json(result.to_dict())
        return
    path, files = summary.quoted(result.path), summary.onnx_files(result, precision)
    summary.show_files(result, files, f"Added {precision.upper()} to {result.path}")
    timing = f"vitexport bench {path}, or " * (precision != "fp8")  # A CPU only emulates it.
    note(f"Next: {timing}vitexport trt {path} --precision {precision}")
