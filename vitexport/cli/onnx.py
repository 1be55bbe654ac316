from typing import Annotated

from typer import Option

import vitexport
from vitexport import progress
from vitexport.cli import model_options, options
from vitexport.cli.summary import input_word, show_files, show_model
from vitexport.cli.terminal import note, show


def onnx(
    model: model_options.Model,
    output: model_options.Output = None,
    checkpoint: model_options.Checkpoint = None,
    entry: model_options.Entry = None,
    random_weights: model_options.RandomWeights = False,
    fp16: Annotated[bool, Option("--fp16", help="Also write FP16.")] = False,
    int8: Annotated[bool, Option("--int8", help="Also write INT8.")] = False,
    calib: options.Calib = None,
    merge_tokens: Annotated[
        int,
        Option(
            min=0,
            metavar="R",
            show_default=False,
            help="Merge R tokens in each block: faster, and less exact.",
        ),
    ] = 0,
    merge_from: Annotated[
        int, Option(min=0, metavar="BLOCK", help="The first block that merges. Later ones do less harm.")
    ] = 0,
    min_agreement: options.MinAgreement = None,
    keep_float: options.KeepFloat = None,
    size: model_options.Size = None,
    batch: model_options.Batch = "1",
    frames: model_options.Frames = None,
    frame_stride: model_options.FrameStride = None,
    sampled_frames: model_options.SampledFrames = None,
    init_from: model_options.InitFrom = None,
    init: model_options.Init = None,
    labels: model_options.Labels = None,
    features: model_options.Features = False,
    task: model_options.ModelTask = None,
    keep_output: model_options.KeepOutput = None,
    uint8_input: model_options.Uint8Input = False,
    mean: model_options.Mean = None,
    std: model_options.Std = None,
    crop: model_options.Crop = None,
    interpolation: model_options.Resampling = None,
    bit_depth: model_options.BitDepth = None,
    trust_checkpoint: model_options.TrustCheckpoint = False,
    trust_remote_code: model_options.TrustRemoteCode = False,
) -> None:
    """Export a model to a bundle of checked ONNX files.

    Example: vitexport onnx vit_base_patch16_224 --fp16 --int8 --calib photos
    """
    with progress.task("Exporting"):
        bundle = vitexport.export(**locals())  # Each option is the keyword of its name.
    show_model(bundle.manifest)
    show_files(bundle, bundle.manifest.precisions)
    show(f"Wrote {bundle.path}")
    engine = "" if bundle.manifest.not_in_tensorrt else f", or vitexport trt {bundle.argument}"
    note(f"Next: vitexport predict {bundle.argument} {input_word(bundle)}{engine}")
