"""Predictions, as they pass, drawn on a copy of the images, the video or the cameras that they are for."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from io import BytesIO
from pathlib import Path
from threading import Event

from PIL import ExifTags, Image

from vitexport.errors import InputError
from vitexport.media.authorship import MARK
from vitexport.media.bands import as_rgb
from vitexport.media.live.cameras import Camera
from vitexport.media.sources import read_clip
from vitexport.media.video.annotate import FileAnnotator, LiveAnnotator
from vitexport.media.video.reading import is_video, read_frames
from vitexport.media.video.recording import recording
from vitexport.predict.files import files_in, from_files
from vitexport.predict.live import from_cameras
from vitexport.predict.run import Run
from vitexport.predict.saving import Names, write
from vitexport.tasks.prediction import Prediction

_IMAGE_FORMATS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


def on_files(
    paths: list[str], run: Run, stop: Event, target: Path, overwrite: bool
) -> Generator[Prediction, None, None]:
    source, depth = Path(paths[0] if len(paths) == 1 else ""), run.reader.preprocessing.bit_depth
    if source.is_dir() or not is_video(source):
        with closing(from_files(paths, run, stop)) as predictions:
            images = [Path(name) for name, _ in files_in(paths)]
            yield from _on_images(predictions, images, run, target, overwrite)
        return
    _require_another(target, source, "video")
    with (
        recording(target, overwrite) as writer,
        closing(read_frames(source, report=None, bit_depth=depth)) as frames,
        closing(from_files(paths, run, stop)) as predictions,
    ):
        annotator = FileAnnotator(frames, writer, run.duration)
        for each in predictions:
            if not each.error:
                annotator.show(partial(run.task.draw, each), each.time or 0.0, each.end)
            yield each
        if not stop.is_set():
            annotator.finish()


def on_cameras(
    cameras: Sequence[Camera], run: Run, stop: Event, timeout: float, target: Path, overwrite: bool
) -> Generator[Prediction, None, None]:
    """`target` is the file for one camera, or a folder."""
    is_file = bool(target.suffix) and not target.is_dir()
    if is_file and len(cameras) > 1:
        raise InputError(
            f"Each camera gets a video of its own, and {target} is no folder.", "Pass `annotate=DIR`."
        )
    paths = [target] if is_file else [target / f"camera{index}.mp4" for index in range(len(cameras))]
    with ExitStack() as stack:
        writers, errors = [stack.enter_context(recording(path, overwrite)) for path in paths], {}
        annotators = [stack.enter_context(closing(LiveAnnotator(writer))) for writer in writers]
        for each in stack.enter_context(closing(from_cameras(cameras, run, stop, timeout, annotators))):
            errors[each.camera] = each.error
            yield each
        for index, writer in enumerate(writers):
            writer.is_whole = not (errors.get(index) or stop.is_set())


def _on_images(
    predictions: Iterator[Prediction], sources: list[Path], run: Run, target: Path, overwrite: bool
) -> Iterator[Prediction]:
    """`target` is the file for one image, or a folder."""
    if any(map(is_video, sources)):
        raise InputError(
            "`annotate` draws on one video, or on images.", "Pass one video file or camera, or leave it out."
        )
    is_file, names = (
        target.suffix.lower() in _IMAGE_FORMATS and not target.is_dir(),
        Names(target, ".annotated.jpg"),
    )
    if (is_file and len(sources) > 1) or (not is_file and target.suffix and not target.is_dir()):
        raise InputError(
            f"`annotate` draws on one video or image, or puts images in a folder. {target} fits neither.",
            "Pass `annotate=DIR`, or for one image `annotate='NAME.jpg'`.",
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
        raise InputError(f"{target} is the {kind} itself.", "Give `annotate` another name.")


def _encoded(image: Image.Image, suffix: str) -> bytes:
    (exif := Image.Exif())[ExifTags.Base.Software] = MARK
    quality = {"quality": 90} if suffix in (".jpg", ".jpeg", ".webp") else {}
    image.save(content := BytesIO(), Image.registered_extensions()[suffix], exif=exif, **quality)
    return content.getvalue()
