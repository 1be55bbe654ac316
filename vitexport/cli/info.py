"""The commands that describe the built-in models, a bundle, the inside of a model, or this machine."""

from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from typer import Argument, Exit

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option
from vitexport.cli.terminal import complain, note, show, show_json, show_table
from vitexport.errors import InputError, command_line

if TYPE_CHECKING:
    from vitexport.bundle import Step


def models(as_json: bool = options.JSON) -> None:
    """List the built-in models.

    Example: vitexport models
    """
    found = vitexport.list_models()
    if as_json:
        show_json(found)
        return
    rows = [
        [
            model.name,
            f"{model.frames} x {model.size}" if model.frames else str(model.size),
            f"{model.million_parameters:.1f}M",
            str(model.top1 or "-"),
            model.weights or "none",
        ]
        for model in found
    ]
    show_table(["model", "size", "parameters", "top-1", "published weights"], rows, "<>>><")
    note("Next: vitexport onnx MODEL")


def info(bundle: Path | None = options.BUNDLE, as_json: bool = options.JSON) -> None:
    """Say what a bundle is, whether its files are whole, and which commands make it again.

    Example: vitexport info exports/vit
    """
    found = vitexport.info(options.resolve(bundle))
    commands = [command_of(step, found.bundle) for step in found.steps]
    if as_json:
        show_json(found.to_dict() | {"commands": commands})
    else:
        _show(found, commands)
    for each in (*found.files, *found.engines):
        if each.error:
            complain(f"Error: {each.error.rstrip('.')}.")
    if not found.intact:
        raise Exit(InputError.exit_code)


def _show(found: "vitexport.BundleInfo", commands: list[str]) -> None:
    manifest = found.manifest
    made = f"in format {manifest.format_version}, by vitexport {manifest.vitexport_version}"
    show(f"Bundle   {found.bundle}, {made}")
    show(f"Model    {manifest.model} (task {manifest.task})")
    if tuned := manifest.tuning:
        show(f"Tuned    {tuned.precision} in {tuned.backend}, at {tuned.speedup:.2f}x the speed of FP32")
    summary.show_model(manifest)
    settings: dict[str, list[str]] = {}
    for name, origin in manifest.origins.items():
        settings.setdefault(origin, []).append(name.replace("_", " "))
    if settings:
        show_table(["settings", "from"], [[", ".join(names), it] for it, names in settings.items()], "<<")
        show()
    summary.explain_checks({each.name: each.check for each in (*found.files, *found.engines) if each.check})
    show_table(["file", *summary.FILE_COLUMNS], [_row(each) for each in found.files], "<>><")
    show()
    if found.engines:
        rows = []
        for each in found.engines:
            built_with = (each.built_with or "-") + ", the fastest" * each.is_fastest
            rows.append([*_row(each), "yes" if each.runs_here else "no", built_with])
        show_table(["engine", *summary.FILE_COLUMNS, "runs here", "built with"], rows, "<>><<<")
    else:
        show("It has no engines.")
    if commands:
        show()
        show("To make it again:")
    for command in commands:
        show(f"  {command}")
    for caveat in found.caveats:
        note(f"Note: {caveat}")


def _row(file: "vitexport.FileInfo") -> list[str]:
    *cells, verdict = summary.file_cells(file.name, file.size, file.check)
    return [file.name, *cells, "DAMAGED" if file.error else verdict]


def command_of(step: "Step", bundle: PurePath) -> str:
    place = f"./{bundle}" if str(bundle).startswith("-") else str(bundle)
    arguments, output = ([place], {}) if step.model is None else ([step.model], {"output": place})
    return command_line(step.function, arguments, step.options | output)


def inspect(
    loading: options.Loading,
    models: list[str] = Argument(metavar="MODEL", help="Image models, named as for onnx, or bundles."),
    image: Path = option("FILE", "The image to run.", default=...),
    output: Path = options.output("DIR", "The folder for the PNGs and the page.", default=Path("inspection")),
    size: str | None = options.shapes("N|HxW", "Such as 384 or 224x320."),
    merge_tokens: int = option(
        "R", "Draw the effect of merging R tokens a block.", default=0, min=0, show_default=False
    ),
    as_json: bool = options.JSON,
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


def doctor(as_json: bool = options.JSON) -> None:
    """Say what this machine has, and how to get what it lacks.

    Example: vitexport doctor
    """
    findings = vitexport.doctor()
    if as_json:
        show_json(findings)
        return
    rows = []
    for each in findings:
        rows.append([each.name, "BROKEN" if each.status == "broken" else each.status, each.found])
        if each.fix:
            rows.append(["", "", f"-> {each.fix}"])
    show_table(["part", "state", "found"], rows, "<<<")
    working = {each.name for each in findings if each.status == "ok"}
    if "[export]" in working:
        note("Next: vitexport onnx MODEL")
    else:
        command = "trt" if "GPU" in working else "check"
        note(f"Next, with a bundle from the workstation: vitexport {command} BUNDLE")
