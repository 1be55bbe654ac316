from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import vitexport
from vitexport.bundle.names import Precision
from vitexport.cli import options
from vitexport.cli.terminal import note, show, show_json
from vitexport.errors import InputError

if TYPE_CHECKING:
    from vitexport.runtime.predictor import Prediction


def predict(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle's folder.")],
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="Pictures, videos, or folders of them.")
    ],
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many classes to give.")] = 5,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each picture or frame.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="For embeddings: the .npy file. By default, a new embeddings.npy.",
        ),
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="By default the tuned one, or else the most exact.")
    ] = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
) -> None:
    """Classify or embed pictures, folders, and videos frame by frame.

    Example: vitexport predict exports/t2t_vit_14 dog.jpg clip.mp4 --precision int8
    """
    failed, rows = False, 0
    with vitexport.load(bundle, precision=precision, backend=backend, threads=threads) as model:
        note(f"Running {model.how}.")
        if model.embedding_size and output is None:
            output = _unused_name()
        for prediction in model.stream(*inputs, top=top, output=output):
            rows += prediction.row is not None
            if prediction.error:
                failed = True
                note(f"Error: {prediction.error}")
            if as_json:
                fields = {**asdict(prediction), "random_weights": model.random_weights or None}
                show_json({**fields, "top": fields["top"] or None, "embedding": None})
            elif not prediction.error:
                _show(prediction)
    if rows:
        note(f"Wrote {output}: {rows} embeddings of {model.embedding_size} values.")
    if failed:
        raise typer.Exit(InputError.exit_code)


def _unused_name() -> Path:
    names = (Path("embeddings.npy" if number == 1 else f"embeddings-{number}.npy") for number in count(1))
    return next(name for name in names if not name.exists())


def _show(prediction: "Prediction") -> None:
    if prediction.row is not None:
        time = "" if prediction.time is None else f"  {prediction.time:.3f} s"
        show(f"{prediction.row}  {prediction.source}{time}")
    elif prediction.time is None:
        show(str(prediction.source))
        for score in prediction.top:
            show(f"  {score.score:6.1%}  {score.label}")
    else:
        classes = " | ".join(f"{score.label.partition(',')[0]} {score.score:.1%}" for score in prediction.top)
        show(f"{prediction.source}  {prediction.time:8.3f} s  {classes}")
