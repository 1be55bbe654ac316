from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import vitexport
from vitexport import progress
from vitexport.bundle.names import DEFAULT_MIN_AGREEMENT
from vitexport.bundle.variants import Variant
from vitexport.cli import options, summary
from vitexport.cli.options import option
from vitexport.cli.terminal import explain, note, show, show_json, show_table

if TYPE_CHECKING:
    from vitexport.api.tune import TuneReport
    from vitexport.stages.frontier import Point


def tune(
    model: options.Model,
    exporting: options.Exporting,
    calib: Annotated[Path | None, option("DIR", f"{options.CALIB} The search needs it.")] = None,
    output: options.Output = None,
    min_agreement: Annotated[float, option("FRACTION", options.MIN_AGREEMENT)] = DEFAULT_MIN_AGREEMENT,
    merge: Annotated[bool, option(None, "Whether to try token merging.")] = True,
    candidates: Annotated[
        bool, option(None, "Whether to store files for the board's TensorRT to try.")
    ] = True,
    fp8: options.Fp8 = False,
    backend: Annotated[
        Literal["auto", "cpu", "openvino", "tensorrt"],
        options.grouped(options.RUNNING, None, "auto tries OpenVINO too, and for a bundle takes the GPU."),
    ] = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Export the fastest configuration that is accurate enough. It is timed on this CPU.

    MODEL may be a bundle. Without --calib, what it holds is only timed, and the fastest becomes the default.
    On a board, that builds and checks its engines first.

    Example: vitexport tune vit_base_patch16_224 --calib photos --min-agreement 0.97
    """
    with progress.task("Tuning"):
        report = vitexport.tune(
            model,
            calib=calib,
            output=output,
            min_agreement=min_agreement,
            merge=merge,
            candidates=candidates,
            fp8=fp8,
            backend=backend,
            threads=threads,
            **vars(exporting),
        )
    bundle = report.bundle
    if as_json:
        show_json(report)
        return
    if calib is None:
        show(f"Each was checked on the {report.samples} stored samples, and timed in turn with the others:")
        _show_points(report)
        show(f"{report.winner.name} in {report.winner.backend} now runs by default.")
        note(f"Next: {summary.predict_command(bundle.path, bundle.manifest.preprocessing.frames)}")
        return
    summary.show_model(bundle.manifest)
    show(f"The best of {len(report.tried)} candidates, judged on {report.samples} held-out samples:")
    explain("Speed-ups are over unmerged FP32 in ONNX Runtime, which was timed in turn with each candidate.")
    explain("So compare the speed-ups, and not the milliseconds.")
    _show_points(report)
    summary.show_files(bundle, summary.onnx_files(bundle), f"Wrote {bundle.path}")
    if candidates:
        note(f"On the board, run: vitexport tune {summary.quoted(bundle.path)} --backend tensorrt")
    note(f"Next: vitexport check {summary.quoted(bundle.path)} --data DIR, on images that were not tuned on")


def _show_points(report: "TuneReport") -> None:
    def row(point: "Point") -> list[str]:
        each_block = f"{point.merge_tokens} from block {point.merge_from}" if point.merge_tokens else "none"
        return [
            point.name,
            point.backend,
            str(point.float_layers) if Variant(point.precision).is_quantized else "all",
            point.merge_schedule or each_block,
            f"{point.p50_ms:.2f}",
            f"{point.speedup:.2f}x",
            f"{point.top1_agreement:.1%}",
            f"{point.noise:.4f}",
            summary.VERDICTS[point.verdict] + "  WINNER" * (point == report.winner),
        ]

    header = ["precision", "back end", "float layers", "merging", "ms", "speed-up"]
    header += ["agreement", "relative error", "verdict"]
    show_table(header, list(map(row, report.frontier)), "<<><>>>><")
    show()
