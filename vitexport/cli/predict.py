from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

import vitexport
from vitexport import progress
from vitexport.bundle.names import DEFAULT_TIMEOUT
from vitexport.cli import options, signals
from vitexport.cli.options import option
from vitexport.cli.summary import quoted, show_cameras
from vitexport.cli.terminal import complain, note, show, show_json
from vitexport.errors import InputError
from vitexport.phrases import counted

if TYPE_CHECKING:
    from vitexport.tasks.prediction import Prediction


def predict(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle's folder.")],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT",
            help=f"Images, videos, folders of them, or cameras. By default, those in {options.CAMERAS}.",
            show_default=False,
        ),
    ] = None,
    top: options.Top = 5,
    threshold: options.Threshold = None,
    output: Annotated[
        Path | None,
        options.output(
            "FILE|DIR", "A .npy file for embeddings, or a folder for masks, depths or raw outputs."
        ),
    ] = None,
    csv: Annotated[
        Path | None, option("FILE", "Also write the results as a table, for a spreadsheet.")
    ] = None,
    overwrite: Annotated[
        bool, options.switch("--overwrite", "Also replace files that vitexport did not write.")
    ] = False,
    views: Annotated[str | None, option("CLIPSxCROPS", "Average over views of a video, such as 4x3.")] = None,
    every: options.Every = 1,
    hop: options.Hop = None,
    annotate: Annotated[
        Path | None, option("FILE|DIR", "Write a copy of the video or the images, with the results drawn on.")
    ] = None,
    duration: Annotated[float | None, option("SECONDS", "Read only this much of a video or camera.")] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    streaming: Annotated[
        bool, options.grouped(options.RUNNING, None, "Whether to cache a factorised ViViT's time steps.")
    ] = True,
    precision: options.OnePrecision = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    decode: options.Decoding = "auto",
    ray: options.Ray = None,
    as_json: options.Json = False,
) -> None:
    """Run a bundle on images, folders, videos or cameras.

    A camera is rtsp://..., /dev/video0, csi://0, or 'gst:PIPELINE', and is read until Ctrl-C.
    Several cameras share the one model. With --json, each image, frame or clip is one line.

    Example: vitexport predict exports/t2t_vit_14 dog.jpg clip.mp4 --precision int8
    """
    from vitexport.media.live.cameras import is_live
    from vitexport.predict.camera_stats import CameraStats

    inputs = inputs or options.cameras_in_environment()
    if not inputs:
        raise InputError(
            "There is no INPUT.", f"Name an image, a video, a folder or a camera, or set {options.CAMERAS}."
        )
    failed, predicted, rows, live = False, 0, 0, any(map(is_live, inputs))
    cameras: dict[int, CameraStats] = {}
    streaming = streaming and views is None  # Views share no time steps.
    if ray is not None and (live or annotate):
        raise InputError("--ray distributes files, so it takes no camera or --annotate.", "Leave out --ray.")
    choice: dict[str, Any] = {
        "precision": precision,
        "backend": backend,
        "threads": threads,
        "streaming": streaming,
    }
    with progress.task("Loading the model"):
        model = (
            vitexport.load(bundle, **choice) if ray is None else vitexport.load_on_ray(bundle, ray, **choice)
        )
    with model, signals.stopping() if live else nullcontext() as stop, ExitStack() as cleanup:
        note(f"Running {model.how}.")
        if model.embedding_size and output is None:
            output = cleanup.enter_context(_claimed(Path("embeddings.npy")))
        earlier = {path: _version(path) for path in (output, annotate, csv) if path}
        local: dict[str, Any] = (
            {"annotate": annotate, "timeout": timeout, "stop": stop} if ray is None else {}
        )
        predictions = model.stream(
            *inputs,
            top=top,
            output=output,
            views=views,
            every=every,
            hop=hop,
            duration=duration,
            decode=decode,
            threshold=threshold,
            csv=csv,
            overwrite=overwrite,
            **local,
        )
        with closing(predictions):
            for prediction in predictions:
                predicted += not prediction.error
                rows += prediction.row is not None
                if prediction.camera is not None:
                    cameras.setdefault(prediction.camera, CameraStats(str(prediction.source))).add(prediction)
                if prediction.error:
                    failed = True
                    complain(f"Error: {prediction.error}")
                if as_json:
                    show_json(model.line(prediction))
                elif not prediction.error:
                    _show(prediction, model.task.captions(prediction), live and len(inputs) > 1)
    if live:
        failed = any(each.error for each in cameras.values())  # One that came back has not failed.
        show_cameras(cameras, model.frames)
    # A run that was stopped leaves an earlier file, and a note has said where its own is.
    written = [path for path, version in earlier.items() if _version(path) != version or path.is_dir()]
    if rows and output in written:
        note(f"Wrote {output}: {rows} embeddings of {model.embedding_size} values.")
    if predicted and model.task.suffix:
        note(
            f"Wrote {counted(predicted, 'file')} in {output}."
            if output
            else "To save each result, add -o DIR."
        )
    for path in (annotate, csv):
        if predicted and path in written:
            note(f"Wrote {path}.")
    if failed:
        raise Exit(InputError.exit_code)
    if not as_json:
        note(f"Next: vitexport bench {quoted(bundle)}, or --json for a program to read")


def _version(path: Path) -> tuple[int, int, int] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


@contextmanager
def _claimed(wanted: Path) -> Iterator[Path]:
    """Taken now, or a run that starts before this one ends would choose the same name."""
    from vitexport.bundle.atomic import claim

    path = claim(wanted)
    try:
        yield path
    finally:
        if path.is_file() and not path.stat().st_size:
            path.unlink()


def _show(prediction: "Prediction", captions: list[str], is_numbered: bool) -> None:
    source = f"{prediction.camera}: " * is_numbered + str(prediction.source)
    line = " | ".join(captions)
    if prediction.timestamp:
        clock = datetime.fromtimestamp(prediction.timestamp).time().isoformat("milliseconds")
        line = f"{clock} +{prediction.latency_ms:.0f} ms  {line}"
    end = "" if prediction.end is None else f" to {prediction.end:.3f}"
    if prediction.row is not None:
        time = "" if prediction.time is None else f"  {prediction.time:.3f}{end} s"
        show(f"{prediction.row}  {source}{time}  {line}".rstrip())
    elif prediction.time is None and prediction.boxes:
        show(source)
        for caption in captions:
            show(f"  {caption}")
    elif prediction.time is None and not prediction.top:
        show(f"{source}  {line}")
    elif prediction.time is None:
        show(source)
        for score in prediction.top:
            show(f"  {score.score:6.1%}  {score.label}")
    else:
        show(f"{source}  {prediction.time:8.3f}{end} s  {line}")
