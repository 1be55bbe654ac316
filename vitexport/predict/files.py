"""Every sample of files and folders."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path
from threading import Event

from vitexport import progress
from vitexport.data.folders import ALL_KINDS, find_files
from vitexport.errors import InputError, warn
from vitexport.media.sources import Video
from vitexport.media.video.reading import is_video
from vitexport.predict.run import Job, Run, Stream
from vitexport.tasks.prediction import Prediction


def files_in(paths: Iterable[str]) -> list[tuple[str, InputError | None]]:
    """With each folder replaced by its files. One that has none stays, with the error that says so."""
    found: list[tuple[str, InputError | None]] = []
    for path in paths:
        try:
            files = map(str, find_files(Path(path), ALL_KINDS)) if Path(path).is_dir() else [path]
            found += [(file, None) for file in files]
        except InputError as error:
            found.append((path, error))
    return found


def from_files(paths: Iterable[str], run: Run, stop: Event) -> Generator[Prediction, None, None]:
    with closing(run.in_order(_jobs_of_all(paths, run))) as predictions:
        for prediction in predictions:
            yield prediction
            if stop.is_set():
                return


def _jobs_of_all(paths: Iterable[str], run: Run) -> Generator[Job, None, None]:
    """An unreadable file gives a prediction with an error. So does a damaged video, after its frames."""
    found = files_in(paths)
    is_for_clips = run.reader.preprocessing.frames and len(found) > 1
    if is_for_clips and not any(fault or is_video(Path(name)) for name, fault in found):
        warn(
            "Each of these images gets a prediction of its own, as a still clip. If they are one clip's "
            "frames, join them first: ffmpeg -i %04d.jpg clip.mp4"
        )
    for name, fault in progress.track(found, "Predicting"):
        into = Prediction(name, [])
        try:
            if fault:
                raise fault
            yield from (partial(run.guarded, into, job) for job in _jobs(name, run, Stream(run, into)))
        except InputError as error:
            yield partial(run.failed, into, error)


def _jobs(name: str, run: Run, stream: Stream) -> Iterator[Job]:
    losses: list[str] = []
    if isinstance(opened := run.reader.open(name), Video) and not run.views:
        with closing(run.reader.frames(Path(name), losses.append)) as frames:
            yield from stream.sliding(takewhile(lambda frame: frame.time < run.duration, frames))
    else:
        yield from stream.whole(opened, losses.append)
    if losses:
        raise InputError(" ".join(dict.fromkeys(losses)), "Copy it again, if a whole one exists.")
