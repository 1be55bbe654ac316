"""What `stream` writes: each image's mask, depth or outputs, or a copy of the image with its result on it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import count
from pathlib import Path, PurePath
from threading import Event

from PIL import Image

from vitexport.bundle.atomic import replacing
from vitexport.bundle.reading import StrPath
from vitexport.errors import InputError, unwritable
from vitexport.media.bands import as_rgb
from vitexport.media.fast import EXACT
from vitexport.media.images import read_for
from vitexport.predict import npy
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.task import Task

_IMAGE_FORMATS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_LONGEST_STEM = 200
"""In bytes. File systems stop at 255."""


def require_savable(output: StrPath | None, task: Task) -> None:
    if task.suffix is None:
        npy.require_embeddings(output, task.manifest.embedding_size)
    elif output is not None and (Path(output).is_file() or Path(output).suffix in (".npy", ".npz", ".png")):
        raise InputError(
            f"Each result gets a file of its own, and {output} is no folder.", "Pass `output=DIR`."
        )


def saving(
    predictions: Iterator[Prediction],
    output: StrPath | None,
    task: Task,
    stop: Event | None = None,
    is_live: bool = False,
) -> Iterator[Prediction]:
    if output is None or task.suffix is None:
        yield from npy.saving(predictions, output, task.manifest.embedding_size, stop, is_live)
        return
    names = _Names()
    for each in predictions:
        if not each.error:
            path = Path(output, names.of(each) + task.suffix)
            _write(path, partial(_save_result, task, each), "output")
            each = replace(each, file=str(path))
        yield each


def annotating_images(
    predictions: Iterator[Prediction], sources: list[str], target: Path, task: Task
) -> Iterator[Prediction]:
    """`target` is the file for one image, or a folder."""
    is_file, names = target.suffix.lower() in _IMAGE_FORMATS and not target.is_dir(), _Names()
    if (is_file and len(sources) > 1) or (not is_file and target.suffix and not target.is_dir()):
        raise InputError(
            f"`annotate` draws on one video or image, or puts images in a folder. {target} fits neither.",
            "Pass `annotate=DIR`, or for one image `annotate='NAME.jpg'`.",
        )
    if is_file and target.exists() and Path(sources[0]).exists() and target.samefile(sources[0]):
        raise InputError(f"{target} is the image itself.", "Give `annotate` another name.")
    for each in predictions:
        if each.source and not each.error:
            image = as_rgb(read_for(task.manifest.preprocessing, EXACT, False, each.source))
            path = target if is_file else target / f"{names.of(each)}.annotated.jpg"
            _write(path, partial(_save_image, task.draw(each, image)), "annotate")
        yield each


class _Names:
    """After the source, with a frame's time. No two results of one run share a name."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def of(self, prediction: Prediction) -> str:
        stem = os.fsdecode(os.fsencode(PurePath(prediction.source or "frame").stem)[:_LONGEST_STEM])
        if prediction.camera is not None:
            stem = f"camera{prediction.camera}"
        if prediction.timestamp:  # So a later run's never replace these, which cannot be had again.
            moment = datetime.fromtimestamp(prediction.timestamp, timezone.utc)
            stem += f".{moment:%Y%m%dT%H%M%S}.{moment.microsecond // 1000:03}Z"
        elif prediction.time is not None:
            stem += f".{round(1000 * prediction.time):08d}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = next(each for each in names if each.casefold() not in self._taken)
        self._taken.add(name.casefold())
        return name


def _save_result(task: Task, prediction: Prediction, path: Path) -> None:
    with path.open("wb") as file:
        task.save(prediction, file)


def _save_image(image: Image.Image, path: Path) -> None:
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg", ".webp")
    image.save(path, None, **{"quality": 90} if is_lossy else {})


def _write(path: Path, save: Callable[[Path], None], option: str) -> None:
    try:
        with replacing(path) as new:
            save(new)
    except OSError as error:
        raise unwritable(path, error, option) from error
