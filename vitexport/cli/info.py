from pathlib import PurePath
from typing import TYPE_CHECKING

from typer import Exit

import vitexport
from vitexport.cli import options, summary
from vitexport.cli.terminal import complain, note, show, show_json, show_table
from vitexport.errors import InputError, command_line

if TYPE_CHECKING:
    from vitexport.bundle.records import Step


def info(bundle: options.BundleArgument = None, as_json: options.Json = False) -> None:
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
    summary.explain_checks({each.name: each.check for each in (*found.files, *found.engines) if each.check})
    show_table(["file", *summary.FILE_COLUMNS], [_row(each) for each in found.files], "<>><")
    show()
    if found.engines:
        rows = [
            [
                *_row(each),
                "yes" if each.runs_here else "no",
                (each.built_with or "-") + ", the fastest" * each.is_fastest,
            ]
            for each in found.engines
        ]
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
