"""What the commands that make or check files print: one table, and with -v the reasons for it."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from vitexport.cli.terminal import complain, explain, note, show, show_table

if TYPE_CHECKING:
    from vitexport.api.bench import Timing
    from vitexport.backends.choice import NotRun
    from vitexport.bundle import AnswerCheck, Bundle, Check, Manifest

VERDICTS = {"pass": "passed", "fail": "FAILED", "inconclusive": "inconclusive", None: "not recorded"}
FILE_COLUMNS = ("size", "agreement", "verdict")


class Made(NamedTuple):
    """A file that a command has written."""

    name: str
    size: int
    check: "Check | None"
    seconds: float | None


def quoted(path: Path) -> str:
    return shlex.quote(str(path))


def predict_command(bundle: Path, manifest: "Manifest") -> str:
    what = "VIDEO" if manifest.preprocessing.frames else "IMAGE" + " --point X,Y" * bool(manifest.probes)
    return f"vitexport predict {quoted(bundle)} {what}"


def stage_name(stage: "Check | Timing | NotRun") -> str:
    from vitexport.bundle import Variant

    size = " {}x{}".format(*stage.size) if stage.size else ""
    return Variant(stage.precision, stage.form).name + " streaming" * stage.streaming + size


def show_model(manifest: "Manifest") -> None:
    from vitexport.tasks import task_of

    weights, labels = manifest.weights, manifest.labels
    takes, preprocessing = manifest.input, manifest.preprocessing
    batch = f"{takes.shape[0]} to {takes.max_batch}" if takes.max_batch else takes.shape[0]
    named = f", from {labels[0]!r} to {labels[-1]!r}" if labels else ", by index" * bool(manifest.classes)
    origin = {"random": "random", "module": "the module's own"}.get(weights.origin, weights.source)
    show(f"Weights  {origin}" + (f", under {weights.entry}" if weights.entry else ""))
    if start := weights.started_from:
        left = f"; not trained: {', '.join(start.untrained)}" if start.untrained else ""
        show(f"Started  from {start.model} (--init {start.method}), and has seen no video{left}")
    show(f"Images   {preprocessing}")
    if preprocessing.frames:
        sampled = f", of which it embeds {manifest.sampled_frames}" if manifest.sampled_frames else ""
        show(f"Clips    {preprocessing.frames} frames at stride {preprocessing.frame_stride}{sampled}")
    if decoding := manifest.fast_decoding:
        ways = (f"{medium} {'fast' if check.passed else 'exact'}" for medium, check in decoding.items())
        show(f"Decoding {', '.join(ways)}")
        for medium, check in decoding.items():
            explain(f"  Fast decoding of {medium} rests on {check.basis}.")
    show(f"Input    {takes.dtype}, {' x '.join(map(str, takes.shape[1:]))}, batch {batch}")
    for each in manifest.graph.inputs[1:]:
        show(f"         and {each.name}, {each.dtype}, which is given {list(each.default or ())}")
    if len(manifest.sizes) > 1:
        sizes = ", ".join(manifest.at(each).graph.name for each in manifest.sizes)
        show(f"Sizes    {sizes}: each image goes to the one nearest its proportions")
    show(f"Output   {task_of(manifest)}{named}")
    if manifest.text:
        show("Prompts  predict --prompts FILE changes them, with the text tower that is kept")
    if manifest.answer:
        show(f"Answer   {answer_line(manifest.answer)}")
    elif manifest.origins and not manifest.random_weights:
        show("Answer   only the network is checked, since there is no transform or processor to compare with")
    if manifest.merging:
        show(f"Merging  {manifest.merging}")
    for place, (name, reuse) in enumerate(manifest.reuse.items()):
        show(f"{'' if place else 'Reuse':8} {name} does {reuse.work:.0%} of the work: {reuse}")
    cosines = [each.check.cosine for each in manifest.reuse.values() if each.check]
    if cosines and task_of(manifest).agreement(None).has_many_ties:
        show(f"         Its mean cosine is {min(cosines):.4f}. Its agreement is low where frames nearly tie.")
    if manifest.pruning:
        show(f"Pruned   to {manifest.pruning}")
    if rewrites := [f"{name} ({count})" for name, count in manifest.rewrites.items() if count]:
        explain(f"Rewrites: {', '.join(rewrites)}.")
    show()


def answer_line(check: "AnswerCheck") -> str:
    if check.verdict == "pass":
        return f"passed: {check}"
    return f"{VERDICTS[check.verdict] if check.verdict else 'reported'}: {check} ({check.basis})"


def onnx_files(bundle: "Bundle", precision: str = "") -> list[Made]:
    manifest = bundle.manifest
    return [
        Made(name, manifest.size_of(name), manifest.files[name].check, bundle.seconds.get(name))
        for name in manifest.shown_files
        if name.startswith(precision) and ".onnx" in name
    ]


def show_files(bundle: "Bundle", files: Sequence[Made], outcome: str) -> None:
    checks = {file.name: file.check for file in files if file.check}
    explain_checks(checks)
    if any(file.name.startswith("int8") for file in files):
        _explain_int8(bundle.manifest)
    if any(file.name.startswith("fp8") for file in files) and (fp8 := bundle.manifest.fp8):
        total = len(fp8.layers) + len(fp8.float_layers)
        explain(
            f"{len(fp8.layers)} of {total} eligible layers are FP8{', and so is attention' * fp8.attention}."
        )
    rows = [
        [name, *file_cells(name, size, check), "" if seconds is None else f"{seconds:.1f} s"]
        for name, size, check, seconds in files
    ]
    show_table(["file", *FILE_COLUMNS, "time" * any(row[-1] for row in rows)], rows, "<>><>")
    show()
    show(outcome)
    if any(check.verdict == "inconclusive" for check in checks.values()):
        note("Inconclusive: within its error limits, but only more images can prove it (check --data DIR).")


def agreement(check: "Check") -> str:
    return f"{check.top1_agreement:.1%} of {check.samples}"


def file_cells(name: str, size: int, check: "Check | None") -> list[str]:
    unchecked = {".data": "shared weights", ".npz": "-"}.get(Path(name).suffix, "not checked")
    outcome = (agreement(check), VERDICTS[check.verdict]) if check else ("-", unchecked)
    return [f"{size / 1e6:,.1f} MB", *outcome]


def explain_checks(checks: Mapping[str, "Check"]) -> None:
    for name, check in checks.items():
        explain(f"{name}: ran {check.how}, against {check.reference}.")
        explain(
            f"  Relative error {check.noise:.4f}, cosine {check.cosine:.6f}, "
            f"largest error {check.max_abs_error:.1e}."
        )
        explain(f"  The gate rests on {check.basis}.")


def _explain_int8(manifest: "Manifest") -> None:
    if made := manifest.quantization:
        total = len(made.int8_layers) + len(made.float_layers)
        work = "" if made.int8_share is None else f" ({made.int8_share:.0%} of the multiply-adds)"
        explain(
            f"{len(made.int8_layers)} of {total} eligible layers are INT8{work}, calibrated on "
            f"{made.calibration_pictures} {'files' if manifest.preprocessing.frames else 'images'} "
            f"and judged on {made.held_out_pictures} others."
        )
        if made.float_layers:
            explain(f"Kept in float: {', '.join(made.float_layers)}.")


def not_run_rows(not_run: Sequence["NotRun"], columns: int) -> list[list[str]]:
    return [[stage_name(each), *"-" * (columns - 2), f"not run: {each.error}"] for each in not_run]


def exit_if_not_run(not_run: Sequence["NotRun"], code: int | None = None) -> None:
    """By default with the code of the first one's error."""
    for each in not_run:
        complain(f"Error: {stage_name(each)} did not run. {each.error} {each.fix}")
    if not_run:
        raise typer.Exit(code or not_run[0].exit_code)
