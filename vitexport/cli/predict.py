"""The commands that run a bundle on files and cameras, or for HTTP clients."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Argument, Exit

import vitexport
from vitexport import names, progress
from vitexport.atomic import claim
from vitexport.cli import options, signals
from vitexport.cli.options import objects, option
from vitexport.cli.summary import quoted
from vitexport.cli.terminal import complain, note, show, show_json
from vitexport.errors import InputError
from vitexport.phrases import counted

if TYPE_CHECKING:
    from vitexport.predict.live import CameraStats


_CAMERAS = "VITEXPORT_CAMERAS"
"""The variable that keeps their passwords out of a command line and a shell's history."""
_MQTT = "VITEXPORT_MQTT"
_BUNDLE = Argument(metavar="BUNDLE", help="The bundle's folder.")
_TIMEOUT = option("SECONDS", "How long a camera may give no frame, or inf.", default=names.DEFAULT_TIMEOUT)


@dataclass(frozen=True)
class RunningOne(options.Running):
    precision: names.Precision | None = options.running(
        None, "By default the tuned one, or else the most exact."
    )


@dataclass(frozen=True)
class Predicting:
    top: int = option("N", "How many classes to give.", default=5, min=1)
    threshold: float | None = option(
        "SCORE", "What a class or a box needs. For a detector, by default 0.5, or 0.1 for OWL-ViT."
    )
    every: int = option("N", "Use one in N of a video's or camera's frames.", default=1, min=1)
    hop: int | None = option(
        "N", "Frames between clips. By default half a clip, or one step if streaming.", min=1
    )
    decode: names.Decode = options.DECODING
    reuse: bool = option(None, "Whether to compute only what changed, if it was exported so.", default=True)
    points: list[str] | None = option("X,Y", "For SAM, a point on the object. Repeatable.", "--point")
    not_points: list[str] | None = option("X,Y", "A point that is not on it. Repeatable.", "--not-point")
    box: str | None = option("X0,Y0,X1,Y1", "For SAM or ViTPose, a box round the object or the person.")
    prompts: Path | None = option("FILE", "New classes for CLIP, SigLIP or OWL-ViT, with one text a line.")
    classes: list[str] | None = objects("NAME,...", "Keep only these classes, in any letter case.")
    track: bool = options.switch(
        "--track", "Give each object an identity from frame to frame.", options.OBJECTS
    )
    line: list[str] | None = objects(
        "NAME=X0,Y0,X1,Y1", "Count the objects that cross this line. Repeatable."
    )
    zone: list[str] | None = objects("NAME=X,Y,X,Y,...", "Count the objects in this polygon. Repeatable.")
    anchor: names.Anchor = objects(
        None, "The point of a box that counts. For feet, bottom.", default="middle"
    )
    then: Path | None = objects("BUNDLE", "Run this classifier, embedder, ViTPose or SAM on each box.")
    mqtt: str | None = objects("URL", f"Publish events and counts to this broker. By default, {_MQTT}.")

    def keywords(self) -> dict[str, Any]:
        is_from_environment = self.mqtt is None and (self.line or self.zone)
        return vars(self) | ({"mqtt": os.getenv(_MQTT, "").strip() or None} if is_from_environment else {})


@dataclass(frozen=True)
class StreamOptions(Predicting):
    views: str | None = option("CLIPSxCROPS", "Average over views of a video, such as 4x3.")
    duration: float | None = option("SECONDS", "Read only this much of a video or camera.")
    csv: Path | None = option("FILE", "Also write the results as a table, for a spreadsheet.")
    overwrite: bool = options.switch("--overwrite", "Also replace files that vitexport did not write.")


def _sources(metavar: str, text: str) -> Any:
    text += f" By default, those in {_CAMERAS}."
    return Argument(None, metavar=metavar, help=text, show_default=False)


def _cameras_in_environment() -> list[str]:
    """Split at the spaces before each camera, since a pipeline has spaces of its own."""
    return list(filter(None, re.split(r"\s+(?=\w+://|gst:|/dev/)", os.getenv(_CAMERAS, "").strip())))


def predict(
    asked: StreamOptions,
    running: RunningOne,
    bundle: Path = _BUNDLE,
    inputs: list[str] | None = _sources("INPUT", "Images, videos, folders of them, or cameras."),
    output: Path | None = options.output(
        "FILE|DIR", "A .npy file for embeddings, or a folder for masks, depths or raw outputs."
    ),
    annotate: Path | None = option(
        "FILE|DIR", "Write a copy of the video or the images, with the results drawn on."
    ),
    timeout: float = _TIMEOUT,
    streaming: bool = options.running(
        None, "Whether to cache a factorised ViViT's time steps.", default=True
    ),
    ray: str | None = options.RAY,
    as_json: bool = options.JSON,
) -> None:
    """Run a bundle on images, folders, videos or cameras.

    A camera is rtsp://..., /dev/video0, csi://0, or 'gst:PIPELINE', and is read until Ctrl-C.
    Several cameras share the one model. With --json, each image, frame or clip is one line.

    Example: vitexport predict exports/t2t_vit_14 dog.jpg clip.mp4 --precision int8
    """
    from vitexport.media.live.cameras import is_live
    from vitexport.predict.live import CameraStats

    if not (inputs := inputs or _cameras_in_environment()):
        fix = f"Name an image, a video, a folder or a camera, or set {_CAMERAS}."
        raise InputError("There is no INPUT.", fix)
    failed, predicted, rows, live = False, 0, 0, any(map(is_live, inputs))
    cameras: dict[int, CameraStats] = {}
    totals: dict[str, list[str]] = {}
    if ray is not None and (live or annotate):
        raise InputError("--ray distributes files, so it takes no camera or --annotate.", "Leave out --ray.")
    streaming = streaming and asked.views is None  # Views share no time steps.
    choice: dict[str, Any] = {**vars(running), "streaming": streaming}
    with progress.task("Loading the model"):
        model = (
            vitexport.load(bundle, **choice) if ray is None else vitexport.load_on_ray(bundle, ray, **choice)
        )
        second = model.second(asked.then) if asked.then and isinstance(model, vitexport.Predictor) else None
    with model, signals.stopping() if live else nullcontext() as stop, ExitStack() as cleanup:
        note(f"Running {model.how}{f', then {second.how}' if second else ''}.")
        if model.embedding_size and output is None:
            output = cleanup.enter_context(_claimed(Path("embeddings.npy")))
        earlier = {path: _version(path) for path in (output, annotate, asked.csv) if path}
        local: dict[str, Any] = {"annotate": annotate, "timeout": timeout, "stop": stop}
        keywords = asked.keywords() | (local if ray is None else {})
        with closing(model.stream(*inputs, output=output, **keywords)) as predictions:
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
                    source = f"{prediction.camera}: " * (live and len(inputs) > 1) + str(prediction.source)
                    _show(prediction, model.task.captions(prediction), source)
                    if prediction.events is not None:
                        totals[source] = prediction.count_captions
    for source, captions in totals.items():
        show(f"{source}  in all  {' | '.join(captions)}")
    if live:
        failed = any(each.error for each in cameras.values())  # One that came back has not failed.
        _show_cameras(cameras, model.frames)
    # A run that was stopped leaves an earlier file, and a note has said where its own is.
    written = [path for path, version in earlier.items() if _version(path) != version or path.is_dir()]
    if rows and output in written:
        note(f"Wrote {output}: {rows} embeddings of {model.embedding_size} values.")
    if predicted and model.task.suffix:
        saved = f"Wrote {counted(predicted, 'file')} in {output}."
        note(saved if output else "To save each result, add -o DIR.")
    for path in (annotate, asked.csv):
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
    path = claim(wanted)
    try:
        yield path
    finally:
        if path.is_file() and not path.stat().st_size:
            path.unlink()


def _show(prediction: "vitexport.Prediction", captions: list[str], source: str) -> None:
    line = " | ".join(captions)
    if prediction.timestamp:
        clock = datetime.fromtimestamp(prediction.timestamp).time().isoformat("milliseconds")
        line = f"{clock} +{prediction.latency_ms:.0f} ms  {line}"
    end = "" if prediction.end is None else f" to {prediction.end:.3f}"
    if prediction.row is not None:
        time = "" if prediction.time is None else f"  {prediction.time:.3f}{end} s"
        show(f"{prediction.row}  {source}{time}  {line}".rstrip())
    elif prediction.time is not None:
        show(f"{source}  {prediction.time:8.3f}{end} s  {line}")
    elif prediction.boxes or prediction.top:
        show(source)
        for caption in [f"{each.score:6.1%}  {each.label}" for each in prediction.top] or captions:
            show(f"  {caption}")
    else:
        show(f"{source}  {line}")
    for event in prediction.events or ():
        show(f"  {event}")


@dataclass(frozen=True)
class Serving(Predicting):
    host: str = option("ADDRESS", "Where to listen. 0.0.0.0 is every network.", default=names.DEFAULT_HOST)
    port: int = option("N", "The port, or 0 for any that is free.", default=names.DEFAULT_PORT)
    require_token: bool = option(
        None,
        f"Whether clients need {names.TOKEN_VARIABLE}, which may be unset only on loopback.",
        default=True,
    )
    name: str | None = option("TEXT", "The model's name under /v2. By default, the bundle's.")
    max_body: float = option("MB", "The largest request.", default=names.DEFAULT_MAX_BODY)
    max_queue: int = option(
        "N", "How many whole requests may be queued.", default=names.DEFAULT_MAX_QUEUE, min=1
    )
    timeout: float = _TIMEOUT


def serve(
    serving: Serving,
    running: RunningOne,
    bundle: Path = _BUNDLE,
    cameras: list[str] | None = _sources("CAMERA", "As for predict, or a video file, which plays in a loop."),
    as_json: bool = options.JSON,
) -> None:
    """Serve a bundle over HTTP, with a page that shows uploaded images and the cameras.

    It runs until Ctrl-C or SIGTERM. It is for one board; for a fleet, use pack --for triton.

    Example: vitexport serve exports/vit rtsp://camera.local/stream --port 8080
    """
    cameras = cameras or _cameras_in_environment()
    with progress.task("Loading the model"):
        server = vitexport.serve(bundle, *cameras, **serving.keywords(), **vars(running))
    with signals.stopping() as stop, server:
        if as_json:
            show_json(server)
        else:
            note(f"Running {server.how}.")
            show(f"Serving {server.name} at {server.url}")
            header = f' -H "Authorization: Bearer ${names.TOKEN_VARIABLE}"' * server.needs_token
            note(f"Next: open that in a browser, or: curl{header} -F image=@IMAGE {server.url}/predict")
        server.wait(stop)
        note("Finishing the requests under way.")
    _show_cameras(dict(enumerate(server.cameras)), server.model.frames)


def _show_cameras(cameras: Mapping[int, "CameraStats"], frames: int | None) -> None:
    unit = "Clips" if frames else "Frames"
    for index, each in sorted(cameras.items()):
        if each.results:
            name = f"Camera {index}, {each.source}. " * (len(cameras) > 1)
            note(
                f"{name}{unit} predicted: {each.results}, at {each.rate:.1f} a second. "
                f"Dropped to keep up: {each.dropped}. "
                f"Latency: median {each.latency_ms(50):.0f} ms, p95 {each.latency_ms(95):.0f} ms."
            )
