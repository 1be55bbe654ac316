from pathlib import Path
from typing import Annotated

import typer

import vitexport
from vitexport import progress
from vitexport.cli import options, summary
from vitexport.cli.options import option
from vitexport.cli.terminal import complain, show_json, show_table
from vitexport.errors import GateError

_FIXES = {
    "deepstream": "Do not use that engine. On this machine, run vitexport trt on the bundle, which tries "
    "other settings until one is right, and pack again.",
    "triton": "Check that the server has loaded this pack, and undo any change to its config.pbtxt.",
}


def check_pack(
    pack: Annotated[Path, typer.Argument(metavar="PACK", help="A folder that pack wrote.")],
    url: Annotated[str | None, option("HOST:PORT", "The running Triton's HTTP address.")] = None,
    as_json: options.Json = False,
) -> None:
    """Check the engine that DeepStream built, or the model in Triton. Exits with 1 if it fails its gate.

    Example: vitexport check-pack deepstream/t2t_vit_14
    """
    with progress.task("Checking the pack"):
        report = vitexport.check_pack(pack, url=url)
    if as_json:
        show_json(report)
    else:
        summary.explain_checks(report.checks)
        rows = [
            [
                f"{each.top1_agreement:.1%} of {each.samples}",
                f"{each.noise:.4f}",
                summary.VERDICTS[each.verdict],
                each.how,
            ]
            for each in report.checks.values()
        ]
        show_table(["agreement", "relative error", "verdict", "ran"], rows, ">><<")
    for name, each in report.checks.items():
        if not each.passed:
            complain(f"Error: {name} drifts from {each.reference}: {each.basis}.")
    if not report.passed:
        complain(_FIXES[report.target])
        raise typer.Exit(GateError.exit_code)
