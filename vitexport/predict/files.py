"""Every sample of files and folders."""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from threading import Event

from vitexport.errors import InputError
from vitexport.media.video.annotate import annotating_file
from vitexport.media.video.reading import is_video
from vitexport.predict.batching import Batcher
from vitexport.predict.jobs import Sampler, files_in
from vitexport.predict.saving import annotating_images
from vitexport.tasks.prediction import Prediction


def through_files(
    paths: list[str], sampler: Sampler, batcher: Batcher, annotate: Path | None, overwrite: bool, stop: Event
) -> Generator[Prediction, None, None]:
    if annotate and not (len(paths) == 1 and is_video(Path(paths[0])) and not Path(paths[0]).is_dir()):
        yield from _through_images(paths, sampler, batcher, annotate, overwrite, stop)
        return
    with (
        annotating_file(Path(paths[0]), annotate, sampler.duration, sampler.recipe.bit_depth, overwrite)
        if annotate
        else nullcontext() as annotator,
        closing(batcher.run_jobs(sampler.files(paths))) as predictions,
    ):
        for prediction in predictions:
            if annotator and not prediction.error:
                annotator.show(partial(batcher.task.draw, prediction), prediction.time or 0.0, prediction.end)
            yield prediction
            if stop.is_set():
                return
        if annotator:
            annotator.finish()


def _through_images(
    paths: list[str], sampler: Sampler, batcher: Batcher, annotate: Path, overwrite: bool, stop: Event
) -> Iterator[Prediction]:
    files = [name for name, _ in files_in(paths)]
    if any(is_video(Path(name)) for name in files):
        raise InputError(
            "`annotate` draws on one video, or on images.", "Pass one video file or camera, or leave it out."
        )
    with closing(batcher.run_jobs(sampler.files(paths))) as predictions:
        for prediction in annotating_images(predictions, files, annotate, batcher.task, overwrite):
            yield prediction
            if stop.is_set():
                return
