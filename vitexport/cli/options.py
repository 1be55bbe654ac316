"""Arguments that several commands share, and the groups in which --help lists them.

A command that takes one of these dataclasses gets each field as an option. A field has the name of the
library's keyword, so the command passes them all on with `**vars()`.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import vitexport
from vitexport.bundle.names import (
    BackendOption,
    BoxFormat,
    Decode,
    InitMethod,
    Interpolation,
    Precision,
    Scores,
    TaskName,
)
from vitexport.cli.terminal import note

CAMERAS = "VITEXPORT_CAMERAS"
"""The variable that keeps their passwords out of a command line and a shell's history."""
WEIGHTS, SHAPES, IMAGES, VIDEO = "Weights", "Input and output", "Preprocessing", "Video models"
RUNNING, PRINTING = "What runs", "What is printed"
GROUPS = ("Arguments", "Options", WEIGHTS, SHAPES, IMAGES, VIDEO, RUNNING, PRINTING)


def group_of(parameter: Any) -> str:
    own = PRINTING if parameter.name == "help" else parameter.rich_help_panel
    return own or f"{parameter.param_type_name.title()}s"


def grouped(group: str | None, metavar: str | None, text: str, *flags: str, **settings: Any) -> Any:
    return Option(*flags, metavar=metavar, help=text, rich_help_panel=group, **settings)


option = partial(grouped, None)


def switch(flag: str, text: str, **settings: Any) -> Any:
    return option(None, text, flag, **settings)


def output(metavar: str, text: str) -> Any:
    return option(metavar, text, "--output", "-o")


def _model_names() -> list[str]:
    return [model.name for model in vitexport.list_models()]


_MODEL = "A name from vitexport models, timm:NAME, hf:REPO_OR_FOLDER, file.py:callable, or file.onnx."
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL, autocompletion=_model_names)]
_BUNDLE = "The bundle's folder. By default, the newest in ./exports."
BundleArgument = Annotated[Path | None, Argument(metavar="BUNDLE", help=_BUNDLE, show_default=False)]
Output = Annotated[
    Path | None,
    output("DIR", "The bundle's folder; an earlier bundle there is replaced. By default, exports/MODEL."),
]
CALIB = "A folder or list of images or videos like those that the model will see."
Calib = Annotated[
    Path | None, option("DIR", f"{CALIB} By default, those used before, or the built-in photos.")
]
MIN_AGREEMENT = "How well it must match the float model: a fraction of the images, or mAP or mIoU."
MinAgreement = Annotated[
    float | None, option("FRACTION", f"{MIN_AGREEMENT} By default as before, or 0.97; 0.95 with merging.")
]
Fp8 = Annotated[bool, switch("--fp8", "Also write FP8, for Thor, and for Ada or later desktops.")]
NamedPrecision = Annotated[Precision | None, option(None, "Or name the precision.")]
KeepFloat = Annotated[
    list[str] | None, option("NAME", "Keep this layer in float (FP32 in FP16). Repeatable.")
]

Backend = Annotated[
    BackendOption,
    grouped(RUNNING, None, "auto takes an engine if a GPU can run it. cpu and cuda are ONNX Runtime."),
]
Decoding = Annotated[
    Decode,
    grouped(
        RUNNING,
        None,
        "fast shrinks frames and large JPEGs while decoding. auto does if it passed its gate.",
    ),
]
Threads = Annotated[
    int | None, grouped(RUNNING, "N", "CPU threads. By default, one a core.", min=1, max=1024)
]
Ray = Annotated[
    str | None, grouped(RUNNING, "ADDRESS", "Distribute the files over this Ray cluster: HOST:PORT, or auto.")
]

Top = Annotated[int, option("N", "How many classes to give.", min=1)]
Threshold = Annotated[
    float | None,
    option("SCORE", "What a class or a box needs. For a detector, by default 0.5, or 0.1 for OWL-ViT."),
]
Every = Annotated[int, option("N", "Use one in N of a video's or camera's frames.", min=1)]
Hop = Annotated[
    int | None, option("N", "Frames between clips. By default half a clip, or one step if streaming.", min=1)
]
Timeout = Annotated[float, option("SECONDS", "How long a camera may give no frame, or inf.")]
OnePrecision = Annotated[
    Precision | None, grouped(RUNNING, None, "By default the tuned one, or else the most exact.")
]

Json = Annotated[bool, grouped(PRINTING, None, "Print the result as JSON.", "--json")]
_VERBOSE = "Show each step, and the reasons for each verdict. -vv adds debugging detail."
Verbose = Annotated[int, grouped(PRINTING, "", _VERBOSE, "--verbose", "-v", count=True, show_default=False)]
Quiet = Annotated[bool, grouped(PRINTING, None, "Print only results and errors.", "--quiet", "-q")]


@dataclass(frozen=True)
class Verbosity:
    verbose: Verbose = 0
    quiet: Quiet = False


@dataclass(frozen=True)
class Running:
    precision: Annotated[Precision | None, grouped(RUNNING, None, "By default, every one in the bundle.")] = (
        None
    )
    backend: Backend = "auto"
    threads: Threads = None


@dataclass(frozen=True)
class Loading:
    checkpoint: Annotated[Path | None, grouped(WEIGHTS, "FILE", "Your own weights.")] = None
    random_weights: Annotated[
        bool, grouped(WEIGHTS, None, "Use untrained weights, to measure speed.", "--random-weights")
    ] = False
    trust_checkpoint: Annotated[
        bool, grouped(WEIGHTS, None, "Unpickle any class, which can run code.", "--trust-checkpoint")
    ] = False
    trust_remote_code: Annotated[
        bool, grouped(WEIGHTS, None, "Run the code that an hf: model brings.", "--trust-remote-code")
    ] = False


@dataclass(frozen=True)
class Exporting(Loading):
    size: Annotated[
        list[str] | None,
        grouped(
            SHAPES,
            "N|HxW",
            "Such as 384 or 480x640. With several, an image goes to the nearest in proportions.",
        ),
    ] = None
    entry: Annotated[str | None, grouped(WEIGHTS, "NAME", "Which weights of a checkpoint to load.")] = None
    batch: Annotated[str, grouped(SHAPES, "N|MIN:MAX", "The batch size, or a range such as 1:8.")] = "1"
    labels: Annotated[Path | None, grouped(SHAPES, "FILE", "Class names, as text, CSV or JSON.")] = None
    task: Annotated[
        TaskName | None, grouped(SHAPES, None, "What the output means. By default, read from the model.")
    ] = None
    features: Annotated[
        bool, grouped(SHAPES, None, "Leave out the classifier, to get embeddings.", "--features")
    ] = False
    keep_output: Annotated[str | None, grouped(SHAPES, "NAME", "The one output to export, of several.")] = (
        None
    )
    prompts: Annotated[
        Path | None, grouped(SHAPES, "FILE", "For CLIP, SigLIP or OWL-ViT: each class's text, one a line.")
    ] = None
    scores: Annotated[
        Scores | None, grouped(SHAPES, None, "How logits become scores, where the model does not say.")
    ] = None
    box_format: Annotated[
        BoxFormat | None, grouped(SHAPES, None, "A detector's: centre and size, or corners.")
    ] = None
    channels: Annotated[
        int | None, grouped(SHAPES, "N", "The input's, from 1 to 16. By default, the model's.")
    ] = None
    opset: Annotated[int | None, grouped(SHAPES, "N", "The ONNX opset, from 17 to 20. By default 20.")] = None
    uint8_input: Annotated[
        bool, grouped(SHAPES, None, "Take NHWC bytes, and normalise them in the graph.", "--uint8-input")
    ] = False
    mean: Annotated[str | None, grouped(IMAGES, "R,G,B", "Subtracted from pixel values of 0 to 1.")] = None
    std: Annotated[str | None, grouped(IMAGES, "R,G,B", "What they are then divided by.")] = None
    crop: Annotated[
        str | None,
        grouped(
            IMAGES,
            "FRACTION|HOW",
            "How much of the short side is kept, such as 0.875. Or squash, letterbox or letterbox-corner.",
        ),
    ] = None
    interpolation: Annotated[Interpolation | None, grouped(IMAGES, None, "How images are resized.")] = None
    bit_depth: Annotated[
        int | None,
        grouped(IMAGES, "N", "The bits in use in 16-bit or float images that do not say, such as 12."),
    ] = None
    frames: Annotated[
        int | None, grouped(VIDEO, "N", "Frames in a clip; 32 for ViViT. It marks file.py as a video model.")
    ] = None
    frame_stride: Annotated[int | None, grouped(VIDEO, "N", "Use every Nth frame; 2 for ViViT.")] = None
    sampled_frames: Annotated[
        int | None, grouped(VIDEO, "N", "Have ViViT embed N single frames of the clip, in place of tubelets.")
    ] = None
    init_from: Annotated[
        str | None, grouped(VIDEO, "VIT", "Start a ViViT from this ViT: a name, timm:, hf: or a checkpoint.")
    ] = None
    init: Annotated[
        InitMethod | None,
        grouped(VIDEO, None, "Put the ViT's filter on a tubelet's central frame (the default), or on all."),
    ] = None


def resolve(bundle: Path | None) -> Path:
    if bundle is None:
        from vitexport.bundle.reading import newest_bundle

        bundle = newest_bundle()
        note(f"Using {bundle}, the newest bundle.")
    return bundle


def cameras_in_environment() -> list[str]:
    from vitexport.media.live.cameras import split_names

    return split_names(os.environ.get(CAMERAS, ""))
