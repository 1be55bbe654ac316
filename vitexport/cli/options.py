"""Arguments that several commands share, and the groups in which --help lists them.

A command that takes a dataclass, here or its own, gets each field as an option. A field has the name of the
library's keyword, so the command passes them all on with `**vars()`.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from typer import Argument, Option

import vitexport
from vitexport import names
from vitexport.cli.terminal import note
from vitexport.names import BackendOption, Precision

WEIGHTS, SHAPES, IMAGES, VIDEO = "Weights", "Input and output", "Preprocessing", "Video models"
OBJECTS, RUNNING, PRINTING = "Tracking and counting", "What runs", "What is printed"
GROUPS = ("Arguments", "Options", WEIGHTS, SHAPES, IMAGES, VIDEO, OBJECTS, RUNNING, PRINTING)


def group_of(parameter: Any) -> str:
    own = PRINTING if parameter.name == "help" else parameter.rich_help_panel
    return own or f"{parameter.param_type_name.title()}s"


def option(metavar: str | None, text: str, *flags: str, default: Any = None, **settings: Any) -> Any:
    return Option(default, *flags, metavar=metavar, help=text, **settings)


weights, shapes, images, video, objects, running, printing = (
    partial(option, rich_help_panel=it) for it in GROUPS[2:]
)


def switch(flag: str, text: str, group: str | None = None, **settings: Any) -> Any:
    """It is off unless it is given, and has no --no- form."""
    return option(None, text, flag, default=False, rich_help_panel=group, **settings)


def output(metavar: str, text: str, default: Path | None = None) -> Any:
    return option(metavar, text, "--output", "-o", default=default)


def _model_names() -> list[str]:
    return [model.name for model in vitexport.list_models()]


_MODEL = "A name from vitexport models, timm:NAME, hf:REPO_OR_FOLDER, rfdetr, file.py:callable, or file.onnx."
MODEL = Argument(metavar="MODEL", help=_MODEL, autocompletion=_model_names)
_BUNDLE = "The bundle's folder. By default, the newest in ./exports."
BUNDLE = Argument(None, metavar="BUNDLE", help=_BUNDLE, show_default=False)
OUTPUT = output("DIR", "The bundle's folder; an earlier bundle there is replaced. By default, exports/MODEL.")
IMAGES_LIKE = "A folder or list of images or videos like those that the model will see."
CALIB = option("DIR", f"{IMAGES_LIKE} By default, those used before, or the built-in photos.")
HOW_WELL = "How well it must match the float model: a fraction of the images, or mAP or mIoU."
MIN_AGREEMENT = option("FRACTION", f"{HOW_WELL} By default as before, or 0.97; 0.95 with merging.")
FP8 = switch("--fp8", "Also write FP8, for Thor, and for Ada or later desktops.")
NAMED_PRECISION = option(None, "Or name the precision.")
KEEP_FLOAT = option("NAME", "Keep this layer in float (FP32 in FP16). Repeatable.")

_DECODING = "fast shrinks frames and large JPEGs while decoding. auto does if it passed its gate."
DECODING = running(None, _DECODING, default="auto")
THREADS = running("N", "CPU threads. By default, one a core.", min=1, max=1024)
RAY = running("ADDRESS", "Distribute the files over this Ray cluster: HOST:PORT, or auto.")


JSON = switch("--json", "Print the result as JSON.", PRINTING)
_VERBOSE = "Show each step, and the reasons for each verdict. -vv adds debugging detail."
VERBOSE = printing("", _VERBOSE, "--verbose", "-v", default=0, count=True, show_default=False)
QUIET = printing(None, "Print only results and errors.", "--quiet", "-q", default=False)


@dataclass(frozen=True)
class Verbosity:
    verbose: int = VERBOSE
    quiet: bool = QUIET


@dataclass(frozen=True)
class Running:
    precision: Precision | None = running(None, "By default, every one in the bundle.")
    backend: BackendOption = running(
        None, "auto takes an engine if a GPU can run it. cpu and cuda are ONNX Runtime.", default="auto"
    )
    threads: int | None = THREADS


@dataclass(frozen=True)
class Loading:
    checkpoint: Path | None = weights("FILE", "Your own weights.")
    random_weights: bool = switch("--random-weights", "Use untrained weights, to measure speed.", WEIGHTS)
    trust_checkpoint: bool = switch("--trust-checkpoint", "Unpickle any class, which can run code.", WEIGHTS)
    trust_remote_code: bool = switch("--trust-remote-code", "Run the code that an hf: model brings.", WEIGHTS)


@dataclass(frozen=True)
class Exporting(Loading):
    size: list[str] | None = shapes(
        "N|HxW", "Such as 384 or 480x640. With several, an image goes to the nearest in proportions."
    )
    entry: str | None = weights("NAME", "Which weights of a checkpoint to load.")
    heads: int | None = weights("N", "Attention heads, where a built-in model was trained with others.")
    epsilon: float | None = weights("X", "LayerNorm's epsilon, likewise.")
    batch: str = shapes("N|MIN:MAX", "The batch size, or a range such as 1:8.", default="1")
    labels: Path | None = shapes("FILE", "Class names, as text, CSV or JSON.")
    task: names.TaskName | None = shapes(None, "What the output means. By default, read from the model.")
    features: bool = switch("--features", "Leave out the classifier, to get embeddings.", SHAPES)
    keep_output: str | None = shapes("NAME", "The one output to export, of several.")
    prompts: Path | None = shapes("FILE", "For CLIP, SigLIP or OWL-ViT: each class's text, one a line.")
    scores: names.Scores | None = shapes(None, "How logits become scores, where the model does not say.")
    box_format: names.BoxFormat | None = shapes(None, "A detector's: centre and size, or corners.")
    channels: int | None = shapes("N", "The input's, from 1 to 16. By default, the model's.")
    opset: int | None = shapes("N", "The ONNX opset, from 17 to 20. By default 20.")
    uint8_input: bool = switch("--uint8-input", "Take NHWC bytes, and normalise them in the graph.", SHAPES)
    preprocessing: str | None = images(
        "NAME|FILE.py:CALLABLE", "As in training: imagenet, inception, unit, or your own transform."
    )
    mean: str | None = images("R,G,B", "Subtracted from pixel values of 0 to 1.")
    std: str | None = images("R,G,B", "What they are then divided by.")
    crop: str | None = images(
        "FRACTION|HOW",
        "How much of the short side is kept, such as 0.875. Or squash, letterbox or letterbox-corner.",
    )
    interpolation: names.Interpolation | None = images(None, "How images are resized.")
    bit_depth: int | None = images(
        "N", "The bits in use in 16-bit or float images that do not say, such as 12."
    )
    frames: int | None = video("N", "Frames in a clip; 32 for ViViT. It marks file.py as a video model.")
    frame_stride: int | None = video("N", "Use every Nth frame; 2 for ViViT.")
    sampled_frames: int | None = video(
        "N", "Have ViViT embed N single frames of the clip, in place of tubelets."
    )
    init_from: str | None = video("VIT", "Start a ViViT from this ViT: a name, timm:, hf: or a checkpoint.")
    init: names.InitMethod | None = video(
        None, "Put the ViT's filter on a tubelet's central frame (the default), or on all."
    )


def resolve(bundle: Path | None) -> Path:
    if bundle is None:
        from vitexport.bundle import newest_bundle

        bundle = newest_bundle()
        note(f"Using {bundle}, the newest bundle.")
    return bundle
