"""`vitexport.export`."""

from pathlib import Path
from typing import TYPE_CHECKING

from vitexport.bundle.names import DEFAULT_MIN_AGREEMENT, EXPORTS
from vitexport.bundle.reading import RANDOM_WEIGHTS, Bundle, StrPath
from vitexport.bundle.writing import creating, require_free
from vitexport.errors import InputError, warn
from vitexport.media.calibration import calibration_data
from vitexport.media.folders import find_files
from vitexport.models.registry import ModelSpec, find_model
from vitexport.pipeline import tooling

if TYPE_CHECKING:
    from torch import nn

    from vitexport.models.loading import TorchModel


def export(
    model: "str | nn.Module",
    *,
    output: StrPath | None = None,
    checkpoint: StrPath | None = None,
    random_weights: bool = False,
    fp16: bool = False,
    int8: bool = False,
    calib: StrPath | None = None,
) -> Bundle:
    """Write a bundle, by default to exports/MODEL, from a built-in model's name or a classifier module.

    An earlier bundle in that folder is replaced only once every stage has passed its gate.
    """
    spec = find_model(model) if isinstance(model, str) else None
    if checkpoint is not None and random_weights:
        raise InputError("--checkpoint and --random-weights contradict each other.", "Pass one of them.")
    if spec is None and (checkpoint is not None or random_weights):
        raise InputError("A module brings its own weights.", "Load them into it, and pass no checkpoint.")
    if calib is not None and not (fp16 or int8):
        raise InputError("FP32 needs no calibration pictures.", "Add --int8 or --fp16, or leave out --calib.")
    # What can be refused is refused before the slow work.
    pictures = None if calib is None else Path(calib)
    if pictures:
        find_files(pictures)
    folder = Path(output) if output is not None else EXPORTS / (spec.name if spec else type(model).__name__)
    require_free(folder)
    tooling.require_exporter()
    from vitexport.pipeline import fp16_stage, fp32_stage, int8_stage

    torch_model = _load(spec or model, checkpoint, random_weights)
    data = calibration_data(pictures, torch_model.preprocessing) if pictures or int8 else None
    inputs, logits = fp32_stage.run_references(torch_model)
    with creating(folder, fp32_stage.describe(torch_model, logits.shape[1])) as draft:
        fp32_stage.add_fp32(draft, torch_model, inputs, logits)
        del torch_model
        if fp16:
            fp16_stage.add_fp16(draft, data)
        if int8 and data:
            int8_stage.add_int8(draft, data, DEFAULT_MIN_AGREEMENT)
        return draft.commit()


def _load(model: object, checkpoint: StrPath | None, random_weights: bool) -> "TorchModel":
    from vitexport.models import loading

    if not isinstance(model, ModelSpec):
        return loading.from_module(model)
    if random_weights:
        warn(RANDOM_WEIGHTS)
        return loading.with_random_weights(model)
    if checkpoint is None:
        return loading.with_published_weights(model)
    return loading.from_checkpoint(model, Path(checkpoint))
