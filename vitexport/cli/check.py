"""The commands that measure a bundle: how far it drifts from its original, and how fast it runs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from typer import Exit

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option, switch
from vitexport.cli.summary import stage_name
from vitexport.cli.terminal import complain, note, show, show_json, show_table
from vitexport.errors import GateError
from vitexport.names import METRICS, Decode
from vitexport.phrases import counted

if TYPE_CHECKING:
    from vitexport import AnswerCheck, BenchReport, Check, CheckReport
    from vitexport.precision.attribution import Attribution


_PAIRS_SHOWN = 5


def check(
    running: options.Running,
    bundle: Path | None = options.BUNDLE,
    data: Path | None = option(
        "DIR|FILE",
        "Images or videos: a folder, a list, or COCO's or YOLO's file. By default, built-in photos.",
    ),
    layers: bool = switch("--layers", "Rank the layers by the error that each causes."),
    html: Path | None = option("FILE", "Also write the report as a page that opens offline."),
    strict: bool = switch("--strict", "Also exit with 1 if a verdict is inconclusive."),
    decode: Literal["exact", "fast"] = option(
        None, "fast also compares fast decoding with exact.", default="exact"
    ),
    as_json: bool = options.JSON,
    ray: str | None = options.RAY,
) -> None:
    """Measure how far each precision drifts from PyTorch. Exits with 1 if a gate fails.

    Example: vitexport check --data imagenet/val --html report.html
    """
    bundle = options.resolve(bundle)
    with progress.task("Checking the bundle"):
        report = vitexport.check(
            bundle, data=data, ray=ray, layers=layers, html=html, decode=decode, **vars(running)
        )
    if as_json:
        show_json(report)
    else:
        if report.reference_top1 is not None:
            show(f"{report.reference} gets {report.reference_top1:.1%} of {report.samples} images right.")
            show()
        if metrics := report.reference_metrics:
            figures = ", ".join(f"{METRICS[name]} {each:.1%}" for name, each in metrics.items())
            show(f"On {report.samples} images, {report.reference} has {figures}.")
            show()
        _show_stages(report)
        if report.answer:
            _show_answer(report.answer)
        for stage in report.stages:
            _show_changes(stage)
        for found in report.layers or () if layers else ():
            _show_layers(found)
        if layers and report.layers and data is None:
            note("Note: the ranking depends on the images. For one on yours, add --data DIR.")
    if html:
        note(f"Wrote {html}")
    stages, has_data = _named(report), data is not None
    if (answer := report.answer) and not answer.passed:
        complain(
            f"Error: the bundle does not give the answer of {answer.library} here: {answer.basis}. "
            "Install the versions of vitexport and Pillow that made it, or export it again."
        )
    if failed := ", ".join(name for name, stage in stages.items() if not stage.passed):
        complain(f"Error: too much drift in {failed}. {_fix(report, bundle, has_data=has_data)}.")
    unsettled = [name for name, stage in stages.items() if strict and stage.verdict == "inconclusive"]
    for name in unsettled:
        complain(f"Error: {name} is inconclusive, which --strict refuses. {stages[name].how_to_settle}")
    if strict and answer and answer.verdict == "inconclusive":
        unsettled.append("answer")
        complain("Error: the whole answer is inconclusive, which --strict refuses. Check it in FP32.")
    if not as_json and not report.not_run:
        note(f"Next: {_next_command(report, bundle, has_data=has_data, asked_for_layers=layers)}")
    summary.exit_if_not_run(report.not_run, GateError.exit_code if report.verdict == "fail" else None)
    if report.verdict == "fail" or unsettled:
        raise Exit(GateError.exit_code)


def _named(report: "CheckReport") -> dict[str, "Check"]:
    decoding = {f"fast decoding of {medium}": each for medium, each in (report.fast_decoding or {}).items()}
    text = {"text tower": report.text} if report.text else {}
    return {stage_name(stage): stage for stage in report.stages} | text | decoding


def _show_stages(report: "CheckReport") -> None:
    summary.explain_checks(_named(report))
    labelled = any(stage.top1 is not None for stage in report.stages)
    metrics = list(report.reference_metrics or report.stages[0].metrics or ())
    against_labels = ["top-1"] * labelled + [METRICS[each] for each in metrics]
    header = ["file", *against_labels, "agreement", "95% interval", "relative error", "verdict", "ran"]
    rows = [
        [
            name,
            *["-" if stage.top1 is None else f"{stage.top1:.1%}"] * labelled,
            *(f"{stage.metrics[each]:.1%}" if stage.metrics else "-" for each in metrics),
            summary.agreement(stage),
            "{:.1%} to {:.1%}".format(*stage.agreement_interval) if stage.agreement_interval else "-",
            f"{stage.noise:.4f}",
            summary.VERDICTS[stage.verdict],
            stage.how,
        ]
        for name, stage in _named(report).items()
    ]
    rows += summary.not_run_rows(report.not_run, len(header))
    show_table(header, rows, "<" + ">" * (len(header) - 3) + "<<")
    if against_labels and report.stages[0].size:
        show(f"Each row's {against_labels[0]} is over all the images, each at its own size.")
    for name, stage in _named(report).items():
        if stage.verdict != "pass":
            show()
            why = stage.how_to_settle or f"The gate rests on {stage.basis}."
            show(f"{name} {'is inconclusive' if stage.passed else 'failed'}. {why}")


def _show_answer(check: "AnswerCheck") -> None:
    show()
    show(f"The whole answer {'is ' * (check.verdict in (None, 'inconclusive'))}{summary.answer_line(check)}.")
    figures = {"top-1": check.library_top1} | {
        METRICS[it]: at for it, at in (check.library_metrics or {}).items()
    }
    if scored := [f"{name} {each:.1%}" for name, each in figures.items() if each is not None]:
        show(f"Against the labels, the library itself has {', '.join(scored)}.")


def _show_changes(stage: "Check") -> None:
    from vitexport.verify.changes import CheckWithChanges

    if isinstance(stage, CheckWithChanges) and stage.confused_pairs:
        show()
        show(
            f"{stage_name(stage)} changes {len(stage.flipped)} of {stage.samples} predictions. "
            "--json and --html have every image and class."
        )
        pairs = stage.confused_pairs[:_PAIRS_SHOWN]
        rows = [[str(pair.count), pair.reference.name, pair.predicted.name] for pair in pairs]
        show_table(["images", "from", "to"], rows, "><<")


def _show_layers(found: "Attribution") -> None:
    show()
    samples = counted(found.samples, "sample")
    show(f"{found.file} against FP32, on {samples} in ONNX Runtime. The most sensitive layer is first.")
    rows = []
    for layer in found.layers:
        runs_in = layer.precision + f", kept in float ({layer.why_float})" * layer.left_in_float
        figures = f"{layer.share:.1%}", f"{layer.own_error:.2%}", f"{layer.drift:.2%}"
        rows.append([layer.name, *figures, runs_in])
    show_table(["layer", "fraction", "own error", "drift", "runs in"], rows, "<>>><")
    if found.blocks:
        show()
        rows = [[each.name, f"{each.drift:.2%}"] for each in found.blocks]
        show_table(["after block", "drift"], rows, "<>")


def _fix(report: "CheckReport", bundle: Path, *, has_data: bool) -> str:
    from vitexport.bundle import read_bundle
    from vitexport.verify.gates import FLOOR_ERROR

    if report.text and not report.text.passed:
        return "Build the text tower's engine again, with vitexport trt, or use --backend cpu"
    if all(stage.passed for stage in report.stages):
        return "Predict with --decode exact"
    files = read_bundle(bundle).manifest.files
    errors = (each.reference_noise or 0 for name, each in files.items() if name.startswith("int8"))
    if max(errors, default=0) > FLOOR_ERROR and not has_data:
        return "Its calibration images were too narrow: make it again, with vitexport quantize --calib DIR"
    if report.stages[0].backend == "tensorrt" and not has_data:
        return "Rebuild the engine on this machine, with vitexport trt"
    if report.merges_tokens:
        return "Export again, and merge fewer tokens"
    return "Calibrate on images like these, or use more precision"


def _next_command(report: "CheckReport", path: Path, *, has_data: bool, asked_for_layers: bool) -> str:
    bundle = summary.quoted(path)
    failed = [stage.precision for stage in report.stages if not stage.passed and stage.precision != "fp32"]
    for found in reversed(report.layers or ()):
        worst = next((layer for layer in found.layers if not layer.left_in_float), None)
        if worst and (found.precision in failed or (asked_for_layers and not failed)):
            how = f" --{found.precision}" * (found.precision != "int8")
            names = shlex.quote(",".join((*found.keep_float, worst.name)))
            return f"for less drift, vitexport quantize {bundle}{how} --keep-float {names}"
    if failed:
        return f"vitexport check {bundle} --layers{' --data DIR' * has_data}"
    if has_data:
        return f"vitexport bench {bundle}"
    return f"vitexport check {bundle} --data DIR, on your own images"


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
    from vitexport.bundle import read_bundle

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
            stage_name(stage),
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
    header = ["file", "p50 ms", "p95 ms", "p99 ms", rate, "speed-up", "from files/s", "peak MB", "ran"]
    show_table(header, rows + summary.not_run_rows(report.not_run, len(header)), "<>>>>>>><")
    show()
    show(
        f"The times are of inference alone, at batch {report.batch}. Each {unit} also takes "
        f"{report.decode_ms:.2f} ms to decode and {report.preprocess_ms:.2f} ms to preprocess."
    )
    if any(stage.streaming for stage in report.stages):
        show("A streaming row is one new window of a video, whose other time steps are cached.")
    if again := [
        f"{it.next_prompt_ms:.2f} ms in {stage_name(it)}" for it in report.stages if it.next_prompt_ms
    ]:
        show(f"Another prompt on the same image runs only the decoder: {', '.join(again)}.")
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
    predict = summary.predict_command(bundle, read_bundle(bundle).manifest)
    note(f"Next: {predict} --precision {fastest.precision}{backend}")


def _show_whole_paths(report: "BenchReport") -> None:
    timed = {
        stage_name(each) + manner: path
        for each in report.stages
        for manner, path in (("", each.whole_path), (" with reuse", each.with_reuse))
        if path
    }
    if not timed:
        return
    first, rows = next(iter(timed.values())), []
    for name, path in timed.items():
        times = *path.steps_ms.values(), path.latency_p50_ms, path.latency_p95_ms
        rows.append([name, *(f"{ms:.2f}" for ms in times), f"{path.results_per_second:.1f}", path.slowest])
    steps = (f"{step} ms" for step in first.steps_ms)
    header = ["file", *steps, "latency p50", "p95", "results/s", "slowest step"]
    show()
    show(f"From a decoded frame of {first.source} to its result:")
    show_table(header, rows, "<" + ">" * (len(header) - 2) + "<")
    if work := [f"{path.work:.0%} in {name}" for name, path in timed.items() if path.work is not None]:
        show(f"Patches computed: {', '.join(work)}.")
    show()
