from typing import Annotated

import vitexport
from vitexport import progress
from vitexport.bundle.names import FASTEST
from vitexport.bundle.variants import one_precision
from vitexport.cli import options, summary
from vitexport.cli.options import option, switch
from vitexport.cli.summary import Made, quoted
from vitexport.cli.terminal import note, show, show_json


def trt(
    bundle: options.BundleArgument = None,
    fp32: Annotated[bool, switch("--fp32", "Build the FP32 engine.")] = False,
    fp16: Annotated[bool, switch("--fp16", "Build the FP16 engine. This is the default.")] = False,
    int8: Annotated[bool, switch("--int8", "Build the INT8 engine.")] = False,
    fp8: Annotated[bool, switch("--fp8", "Build the FP8 engine, which an Orin cannot run.")] = False,
    precision: options.NamedPrecision = None,
    size: Annotated[
        list[str] | None, option("HxW", "Build only this one of the bundle's sizes. Repeatable.")
    ] = None,
    calib: options.Calib = None,
    keep_float: options.KeepFloat = None,
    weak_typing: Annotated[bool, switch("--weak-typing", "Let TensorRT 10 choose the types.")] = False,
    workspace: Annotated[
        str | None, option("SIZE", "Scratch memory, such as 2G. A Jetson's default is a quarter of its RAM.")
    ] = None,
    optimization_level: Annotated[
        int | None, option("0..5", "How long TensorRT searches for kernels. By default 3.")
    ] = None,
    no_retry: Annotated[bool, switch("--no-retry", "Try no other settings after a failure.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build a TensorRT engine. A precision that the bundle lacks is made first.

    Example: vitexport trt --int8 --calib photos
    """
    precision = one_precision("fp16", precision, fp32=fp32, fp16=fp16, int8=int8, fp8=fp8)
    with progress.task("Making the engine"):
        engine = vitexport.build_engine(
            options.resolve(bundle),
            precision=precision,
            calib=calib,
            keep_float=keep_float,
            weak_typing=weak_typing,
            workspace=workspace,
            optimization_level=optimization_level,
            retry=not no_retry,
            size=size,
        )
    made = engine.bundle
    if as_json:
        show_json(engine)
        return
    show(f"Plan: {engine.layers}")
    show()
    files = summary.onnx_files(made, precision) if engine.added_precision else []
    for name, check in engine.checks.items():
        path = made.path / name
        files.append(Made(name, path.stat().st_size, check, engine.seconds if path == engine.path else None))
    more = f" and {len(engine.checks) - 1} more" * (len(engine.checks) > 1)
    outcome = ", and verified it on this GPU" if engine.verified else ". It is not verified: there is no GPU"
    summary.show_files(made, files, f"Built {engine.path}{more}{outcome}.")
    if not engine.verified:
        note(f"Next, on an RTX GPU: vitexport check {quoted(made.path)}. A Jetson builds its own engine.")
        return
    if precision == "fp32" and not made.locate(FASTEST).exists():
        note("Note: without --precision, predict and pack now take this engine, as the most exact.")
    predict = summary.predict_command(made.path, made.manifest.preprocessing.frames)
    note(f"Next: {predict} --precision {precision}")
