"""Embeddings into a .npy file, a row at a time, so that memory does not grow with it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import BinaryIO

from numpy.lib.format import write_array_header_1_0

from vitexport.bundle.atomic import claim, replacing
from vitexport.bundle.reading import StrPath
from vitexport.errors import InputError, MachineError, first_line, warn
from vitexport.tasks.prediction import Prediction


def has_content(path: Path) -> bool:
    """An empty file only holds the name."""
    return path.is_file() and path.stat().st_size > 0


def require_embeddings(output: StrPath | None, embedding_size: int | None) -> None:
    if output is not None and embedding_size is None:
        raise InputError(
            "`output` is for embeddings, masks, depths and raw outputs, and this model gives none.",
            "Export it with `features=True`, or leave out `output` and save the predictions themselves.",
        )


def saving(
    predictions: Iterator[Prediction],
    output: StrPath | None,
    width: int | None,
    stop: Event | None = None,
    is_live: bool = False,
) -> Iterator[Prediction]:
    """With an `output`, each embedding is given its row there. Only a whole run replaces an earlier file."""
    if output is None or width is None:
        yield from predictions
        return
    path, rows, is_lost, file = Path(output), 0, False, None
    if path.suffix != ".npy" or path.is_dir():
        raise InputError(f"{path} is not the name of a .npy file.", "Pass `output='NAME.npy'`")
    try:
        with replacing(path) as partial:
            with partial.open("wb") as file:
                _write_header(file, rows, width)
                for each in predictions:
                    is_lost = is_live and each.error is not None  # Only a camera's error ends the run.
                    if each.embedding is not None:
                        file.write(each.embedding.astype("<f4").tobytes())
                        each, rows = replace(each, row=rows), rows + 1
                    yield each
                _write_header(file, rows, width)
            if not rows:
                partial.unlink()
            elif (is_lost or (stop and stop.is_set())) and has_content(path):
                partial.replace(own := claim(path))
                warn(
                    f"This run was stopped, so {path} is left as it was. Its {rows} embeddings are in {own}."
                )
    except OSError as error:
        cause = f"Cannot write {path}: {first_line(error)}."
        if file is None:
            raise InputError(cause, "Choose another place with `output`.") from error
        raise MachineError(cause, "Free some disk space.") from error


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """numpy pads it so that the first axis can grow in place."""
    file.seek(0)
    write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
