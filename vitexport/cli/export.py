"""The commands that make a bundle, or add files to one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option, switch
from vitexport.cli.summary import Made, quoted
from vitexport.cli.terminal import explain, note, show, show_json, show_table
from vitexport.names import DEFAULT_MIN_AGREEMENT, FASTEST, Precision


@dataclass(frozen=True)
class Converting(options.Exporting):
    output: Path | None = options.OUTPUT
    fp16: bool = switch("--fp16", "Also write FP16.")
    int8: bool = switch("--int8", "Also write INT8.")
    fp8: bool = options.FP8
    calib: Path | None = options.CALIB
    min_agreement: float | None = options.MIN_AGREEMENT
    keep_float: list[str] | None = options.KEEP_FLOAT
    reuse: bool = switch("--reuse", "On videos and cameras, compute only what changed. --calib names videos.")
    merge_schedule: str | None = option(
        "BLOCK:TOKENS,...", "Merge down to so many tokens in these blocks: faster, less exact."
    )
    merge_tokens: int = option(
        "R", "Or a schedule of R fewer in every block.", default=0, min=0, show_default=False
    )
    merge_from: int = option("BLOCK", "The first block that merges R, from 0.", default=0, min=0)


def onnx(converting: Converting, model: str = options.MODEL, as_json: bool = options.JSON) -> None:
    """Export a model to a bundle of checked ONNX files.

    Example: vitexport onnx vit_base_patch16_224 --fp16 --int8 --calib photos
    """
    with progress.task("Exporting"):
        bundle = vitexport.export(model, **vars(converting))
    if as_json:
        show_json(bundle.to_dict())
        return
    summary.show_model(bundle.manifest)
    summary.show_files(bundle, summary.onnx_files(bundle), f"Wrote {bundle.path}")
    engine = "" if bundle.manifest.not_in_tensorrt else f", or vitexport trt {summary.quoted(bundle.path)}"
    note(f"Next: {summary.predict_command(bundle.path, bundle.manifest)}{engine}")


def quantize(
    bundle: Path | None = options.BUNDLE,
    calib: Path | None = options.CALIB,
    min_agreement: float | None = options.MIN_AGREEMENT,
    fp16: bool = switch("--fp16", "Add FP16 in place of INT8."),
    fp8: bool = switch("--fp8", "Add FP8 in place of INT8."),
    precision: Precision | None = options.NAMED_PRECISION,
    keep_float: list[str] | None = options.KEEP_FLOAT,
    as_json: bool = options.JSON,
) -> None:
    """Add INT8 to a bundle, within an accuracy budget.

    Example: vitexport quantize --calib photos --min-agreement 0.98
    """
    from vitexport.bundle import one_precision

    precision = one_precision("int8", precision, fp16=fp16, fp8=fp8)
    with progress.task("Converting"):
        bundle = options.resolve(bundle)
        result = vitexport.quantize(
            bundle, calib=calib, min_agreement=min_agreement, precision=precision, keep_float=keep_float
        )
    if as_json:
        show_json(result.to_dict())
        return
    path, files = summary.quoted(result.path), summary.onnx_files(result, precision)
    summary.show_files(result, files, f"Added {precision.upper()} to {result.path}")
    timing = f"vitexport bench {path}, or " * (precision != "fp8")  # A CPU only emulates it.
    note(f"Next: {timing}vitexport trt {path} --precision {precision}")


@dataclass(frozen=True)
class Tuning(options.Exporting):
    calib: Path | None = option("DIR", f"{options.IMAGES_LIKE} The search needs it.")
    output: Path | None = options.OUTPUT
    min_agreement: float = option("FRACTION", options.HOW_WELL, default=DEFAULT_MIN_AGREEMENT)
    merge: bool = option(None, "Whether to try token merging.", default=True)
    prune: bool = option(
        None, "Whether to try a detector with fewer pixels, layers and queries.", default=True
    )
    candidates: bool = option(None, "Whether to store files for the board's TensorRT to try.", default=True)
    fp8: bool = options.FP8
    backend: Literal["auto", "cpu", "openvino", "tensorrt"] = options.running(
        None, "auto tries OpenVINO too, and for a bundle takes the GPU.", default="auto"
    )
    threads: int | None = options.THREADS


def tune(tuning: Tuning, model: str = options.MODEL, as_json: bool = options.JSON) -> None:
    """Export the fastest configuration that is accurate enough. It is timed on this CPU.

    MODEL may be a bundle. Without --calib, what it holds is only timed, and the fastest becomes the default.
    On a board, that builds and checks its engines first.

    Example: vitexport tune vit_base_patch16_224 --calib photos --min-agreement 0.97
    """
    with progress.task("Tuning"):
        report = vitexport.tune(model, **vars(tuning))
    bundle = report.bundle
    if as_json:
        show_json(report)
        return
    if tuning.calib is None:
        show(f"Each was checked on the {report.samples} stored samples, and timed in turn with the others:")
        _show_points(report)
        show(f"{report.winner.name} in {report.winner.backend} now runs by default.")
        note(f"Next: {summary.predict_command(bundle.path, bundle.manifest)}")
        return
    summary.show_model(bundle.manifest)
    show(f"The best of {len(report.tried)} candidates, judged on {report.samples} held-out samples:")
    explain("Speed-ups are over unmerged FP32 in ONNX Runtime, which was timed in turn with each candidate.")
    explain("So compare the speed-ups, and not the milliseconds.")
    _show_points(report)
    summary.show_files(bundle, summary.onnx_files(bundle), f"Wrote {bundle.path}")
    if tuning.candidates:
        note(f"On the board, run: vitexport tune {summary.quoted(bundle.path)} --backend tensorrt")
    note(f"Next: vitexport check {summary.quoted(bundle.path)} --data DIR, on images that were not tuned on")


def _show_points(report: "vitexport.TuneReport") -> None:
    def row(point: "vitexport.Point") -> list[str]:
        each_block = f"{point.merge_tokens} from block {point.merge_from}" if point.merge_tokens else "none"
        return [
            point.name + "+small" * bool(point.cpu_only_layers),
            point.backend + "+bf16" * point.bfloat16,
            str(point.float_layers) if point.variant.is_quantized else "all",
            point.pruning or point.merge_schedule or each_block,
            f"{point.p50_ms:.2f}",
            f"{point.speedup:.2f}x",
            f"{point.top1_agreement:.1%}",
            f"{point.noise:.4f}",
            summary.VERDICTS[point.verdict] + "  WINNER" * (point == report.winner),
        ]

    less = "pruning" if any(point.pruning for point in report.frontier) else "merging"
    header = ["precision", "back end", "float layers", less, "ms", "speed-up"]
    header += ["agreement", "relative error", "verdict"]
    show_table(header, list(map(row, report.frontier)), "<<><>>>><")
    show()


@dataclass(frozen=True)
class Building:
    size: list[str] | None = option("HxW", "Build only this one of the bundle's sizes. Repeatable.")
    frame: list[str] | None = option("WxH", "Also preprocess such video frames on the GPU. Repeatable.")
    calib: Path | None = options.CALIB
    keep_float: list[str] | None = options.KEEP_FLOAT
    weak_typing: bool = switch("--weak-typing", "Let TensorRT 10 choose the types.")
    workspace: str | None = option(
        "SIZE", "Scratch memory, such as 2G. A Jetson's default is a quarter of its RAM."
    )
    optimization_level: int | None = option("0..5", "How long TensorRT searches for kernels. By default 3.")


def trt(
    building: Building,
    bundle: Path | None = options.BUNDLE,
    fp32: bool = switch("--fp32", "Build the FP32 engine."),
    fp16: bool = switch("--fp16", "Build the FP16 engine. This is the default."),
    int8: bool = switch("--int8", "Build the INT8 engine."),
    fp8: bool = switch("--fp8", "Build the FP8 engine, which an Orin cannot run."),
    precision: Precision | None = options.NAMED_PRECISION,
    no_retry: bool = switch("--no-retry", "Try no other settings after a failure."),
    as_json: bool = options.JSON,
) -> None:
    """Build a TensorRT engine. A precision that the bundle lacks is made first.

    Example: vitexport trt --int8 --calib photos
    """
    from vitexport.bundle import one_precision

    precision = one_precision("fp16", precision, fp32=fp32, fp16=fp16, int8=int8, fp8=fp8)
    with progress.task("Making the engine"):
        engine = vitexport.build_engine(
            options.resolve(bundle), precision=precision, retry=not no_retry, **vars(building)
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
    predict = summary.predict_command(made.path, made.manifest)
    note(f"Next: {predict} --precision {precision}")
