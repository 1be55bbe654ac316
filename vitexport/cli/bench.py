from dataclasses import asdict
from typing import Annotated

import typer

import vitexport
from vitexport.cli import options
from vitexport.cli.terminal import show_json, show_table


def bench(
    bundle: options.BundleArgument = None,
    as_json: options.Json = False,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs of each precision.")] = 30,
    batch: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="For a bundle with a range. By default, its smallest."),
    ] = None,
    precision: options.PrecisionOption = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
) -> None:
    """Time each precision, taking turns.

    Example: vitexport bench --threads 2
    """
    report = vitexport.bench(
        options.resolve(bundle), precision=precision, backend=backend, threads=threads, runs=runs, batch=batch
    )
    if as_json:
        show_json(asdict(report))
        return
    rows = [
        [
            stage.precision,
            f"{stage.p50_ms:.2f}",
            f"{stage.images_per_second:.1f}",
            f"{stage.speedup:.2f}x",
            stage.how,
        ]
        for stage in report.stages
    ]
    show_table(["stage", "median ms", "images/s", "speed-up", "ran"], rows, "<>>><")
