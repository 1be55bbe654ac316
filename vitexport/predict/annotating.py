"""Predictions, as they pass, drawn on a copy of the images, the video or the cameras that they are for."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from io import BytesIO
from itertools import takewhile
from pathlib import Path
from threading import Event, Thread

from PIL import ExifTags, Image

from vitexport.errors import InputError, opt
from vitexport.media.bands import as_rgb
from vitexport.media.live.cameras import Camera
from vitexport.media.live.feed import Drawing, Viewer
from vitexport.media.output_file import MARK, Recording, recording
from vitexport.media.sources import read_clip
from vitexport.media.video.reading import is_video, read_frames
from vitexport.predict.files import files_in, from_files
from vitexport.predict.live import from_cameras
from vitexport.predict.run import Run
from vitexport.predict.saving import Names, write
from vitexport.tasks.prediction import Prediction

_IMAGE_FORMATS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


def on_files(
    paths: list[str], run: Run, stop: Event, target: Path, overwrite: bool
) -> Generator[Prediction, None, None]:
    with closing(from_files(paths, run, stop)) as predictions:
        if len(paths) == 1 and not (source := Path(paths[0])).is_dir() and is_video(source):
            yield from _on_video(predictions, source, run, stop, target, overwrite)
        else:
            sources = [Path(name) for name, _ in files_in(paths)]
            yield from _on_images(predictions, sources, run, target, overwrite)


def on_cameras(
    cameras: Sequence[Camera], run: Run, stop: Event, timeout: float, target: Path, overwrite: bool
) -> Generator[Prediction, None, None]:
    """`target` is the file for one camera, or a folder."""
    is_file = bool(target.suffix) and not target.is_dir()
    if is_file and len(cameras) > 1:
        raise InputError(
            f"Each camera gets a video of its own, and {target} is no folder.", f"Pass {opt.annotate('DIR')}."
        )
    paths = [target] if is_file else [target / f"camera{index}.mp4" for index in range(len(cameras))]
    with ExitStack() as stack:
        writers, errors = [stack.enter_context(recording(path, overwrite)) for path in paths], {}
        annotators = [stack.enter_context(closing(_LiveAnnotator(writer))) for writer in writers]
        for each in stack.enter_context(closing(from_cameras(cameras, run, stop, timeout, annotators))):
            errors[each.camera] = each.error
            yield each
        for index, writer in enumerate(writers):
            writer.is_whole = not (errors.get(index) or stop.is_set())


class _LiveAnnotator(Viewer):
    """Each frame gets the latest drawing. Where encoding is too slow for the camera, frames are left out."""

    def __init__(self, writer: Recording) -> None:
        super().__init__()
        self._writer = writer
        self._error: BaseException | None = None
        self._thread = Thread(target=self._encode, daemon=True)
        self._thread.start()

    def show(self, drawing: Drawing) -> None:
        super().show(drawing)
        if self._error:
            raise self._error

    def close(self) -> None:
        self.latest.close()
        self._thread.join()
        if self._error:
            raise self._error

    def _encode(self) -> None:
        try:
            while frames := self.latest.take(None)[0]:
                self._writer.write(self.drawing(frames[0].image), frames[0].time)
        except BaseException as error:
            self._error = error


def _on_video(
    predictions: Iterator[Prediction], source: Path, run: Run, stop: Event, target: Path, overwrite: bool
) -> Iterator[Prediction]:
    """It reads the file a second time, so that no frame has to wait in memory for its prediction."""
    _require_another(target, source, "video")
    every = read_frames(source, report=None, bit_depth=run.reader.preprocessing.bit_depth)
    frames, shown, frame = takewhile(lambda frame: frame.time < run.duration, every), None, None

    def write_until(time: float) -> None:
        nonlocal frame
        while shown and (frame := frame or next(frames, None)) and frame.time < time:
            writer.write(run.task.draw(shown, frame.image), frame.time)
            frame = None

    with recording(target, overwrite) as writer, closing(every):
        for each in predictions:
            if not each.error:
                # A frame's drawing holds until the next. Where clips overlap, each has its half of that.
                start, end = each.time or 0.0, (shown and shown.end) or 0.0
                write_until(max((start + end) / 2, start))
                shown = each
            yield each
        if not stop.is_set():
            write_until(math.inf)
            writer.is_whole = shown is not None


def _on_images(
    predictions: Iterator[Prediction], sources: list[Path], run: Run, target: Path, overwrite: bool
) -> Iterator[Prediction]:
    """`target` is the file for one image, or a folder."""
    if any(map(is_video, sources)):
        raise InputError(
            f"{opt.annotate} draws on one video, or on images.",
            "Pass one video file or camera, or leave it out.",
        )
    is_file, names = bool(target.suffix) and not target.is_dir(), Names(target, ".annotated.jpg")
    if is_file and (len(sources) > 1 or target.suffix.lower() not in _IMAGE_FORMATS):
        raise InputError(
            f"{opt.annotate} draws on one video or image, or puts images in a folder. {target} fits neither.",
            f"Pass {opt.annotate('DIR')}, or for one image {opt.annotate('NAME.jpg')}.",
        )
    if is_file:
        _require_another(target, sources[0], "image")
    for each in predictions:
        if each.source and not each.error:
            image = run.task.draw(each, as_rgb(read_clip(Path(each.source), run.reader.preprocessing)[0]))
            path = target if is_file else names.of(each)
            write(path, _encoded(image, path.suffix.lower()), "annotate", overwrite)
        yield each


def _require_another(target: Path, source: Path, kind: str) -> None:
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"{target} is the {kind} itself.", f"Give {opt.annotate} another name.")


def _encoded(image: Image.Image, suffix: str) -> bytes:
    (exif := Image.Exif())[ExifTags.Base.Software] = MARK
    quality = {"quality": 90} if suffix in (".jpg", ".jpeg", ".webp") else {}
    image.save(content := BytesIO(), Image.registered_extensions()[suffix], exif=exif, **quality)
    return content.getvalue()
