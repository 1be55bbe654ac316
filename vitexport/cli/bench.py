"""The command that times a bundle."""

from pathlib import Path

import vitexport
from vitexport import progress
from vitexport.bundle.names import Decode
from vitexport.cli import options, summary
from vitexport.cli.options import option
from vitexport.cli.terminal import note, show, show_json, show_table


def bench(
    running: options.Running,
    bundle: Path | None = options.BUNDLE,
    as_json: bool = options.JSON,
    runs: int = option("N", "Timed runs of each precision.", default=30, min=1),
    batch: int | None = option("N", "A batch size in the bundle's range. By default, the least.", min=1),
    data: Path | None = option(
        "DIR|FILE", "Images or videos to time decoding on. By default, the built-in photos."
    ),
    input: str | None = option("FILE|CAMERA", "A video or camera to time from each frame to its result."),
    decode: Decode = options.DECODING,
) -> None:
    """Time each precision, and the whole path from file to label.

    Example: vitexport bench --threads 2
    """
    bundle = options.resolve(bundle)
    with progress.task("Benchmarking"):
        report = vitexport.bench(
            bundle, runs=runs, batch=batch, data=data, input=input, decode=decode, **vars(running)
        )
    if as_json:
        show_json(report)
        summary.exit_if_not_run(report.not_run)
        return
    rows = [
        [
            summary.stage_name(stage),
            *(f"{ms:.2f}" for ms in (stage.p50_ms, stage.p95_ms, stage.p99_ms)),
            f"{stage.images_per_second:.1f}",
            f"{stage.speedup:.2f}x",
            "-" if stage.predict_images_per_second is None else f"{stage.predict_images_per_second:.1f}",
            "?" if stage.peak_memory_mb is None else f"{stage.peak_memory_mb:.0f}",
            stage.how,
        ]
        for stage in report.stages
    ]
    unit, rate = ("clip", "clips/s") if report.frames else ("image", "images/s")
    header = ["stage", "p50 ms", "p95 ms", "p99 ms", rate, "speed-up", "from files/s", "peak MB", "ran"]
    show_table(header, rows + summary.not_run_rows(report.not_run, len(header)), "<>>>>>>><")
    show()
    show(
        f"The times are of inference alone, at batch {report.batch}. Each {unit} also takes "
        f"{report.decode_ms:.2f} ms to decode and {report.preprocess_ms:.2f} ms to preprocess."
    )
    if any(stage.streaming for stage in report.stages):
        show("A streaming row is one new window of a video, whose other time steps are cached.")
    _show_whole_paths(report)
    if report.conditions:
        show(f"{report.gpu or 'The GPU'}: {report.conditions}.")
    if race := report.int8_against_fp16:
        verdict = {"faster": "beats", "slower": "loses to"}.get(race.verdict, "is not clearly faster than")
        show(f"INT8 {verdict} FP16 here: {race.speedup:.2f}x its speed in the median round.")
    if report.conditions and report.conditions.clocks_locked is False:
        note("For steady figures, lock the clocks first: sudo jetson_clocks")
    summary.exit_if_not_run(report.not_run)
    fastest = min(report.stages, key=lambda stage: stage.p50_ms)
    backend = f" --backend {running.backend}" * (running.backend != "auto")
    note(f"Next: {summary.predict_command(bundle, report.frames)} --precision {fastest.precision}{backend}")


def _show_whole_paths(report: "vitexport.BenchReport") -> None:
    timed = {summary.stage_name(each): each.whole_path for each in report.stages if each.whole_path}
    if not timed:
        return
    first, rows = next(iter(timed.values())), []
    for name, path in timed.items():
        times = *path.steps_ms.values(), path.latency_p50_ms, path.latency_p95_ms
        rows.append([name, *(f"{ms:.2f}" for ms in times), f"{path.results_per_second:.1f}", path.slowest])
    steps = (f"{step} ms" for step in first.steps_ms)
    header = ["stage", *steps, "latency p50", "p95", "results/s", "slowest step"]
    show()
    show(f"From a decoded frame of {first.source} to its result:")
    show_table(header, rows, "<" + ">" * (len(header) - 2) + "<")
    show()
