"""The calls that make a bundle again."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import BUILT_IN, Precision
from vitexport.bundle.preprocessing import Preprocessing, format_size
from vitexport.bundle.reading import StrPath
from vitexport.bundle.records import Step
from vitexport.targets import OLDEST

A_MODULE, A_FILE = "FILE.py:CALLABLE", "FILE"
"""In the place of what was passed from Python, and is in no file."""
_PATHS = ("calib", "checkpoint", "labels", "prompts")


def step_of(function: str, model: str | None = None, **options: Any) -> Step:
    """Options that are None or False are left out."""
    given = {name: each for name, each in options.items() if each is not None and each is not False}
    return Step(
        function=function, model=model, options={name: _recorded(name, each) for name, each in given.items()}
    )


def conversion_step(
    manifest: Manifest, precision: Precision, calib: StrPath | None, min_agreement: float | None = None
) -> Step:
    """The one that has just added that precision."""
    switch: dict[str, bool] = {} if precision == "int8" else {precision: True}
    kept = manifest.keep_float.get(precision)
    return step_of("quantize", None, **switch, calib=calib, min_agreement=min_agreement, keep_float=kept)


def _recorded(name: str, value: Any) -> Any:
    if name in _PATHS:
        value = Path(value).absolute() if isinstance(value, str | PathLike) else A_FILE
    elif isinstance(value, Mapping):
        value = ",".join(f"{key}:{each}" for key, each in value.items())
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int | float):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_recorded(name, each) for each in value]
    return str(value).encode(errors="backslashreplace").decode()  # A path may be no Unicode at all.


def infer_steps(manifest: Manifest) -> list[Step]:
    """For a bundle that does not record them, from what it says of itself."""
    recipe, takes, weights, merging = (
        manifest.preprocessing,
        manifest.input,
        manifest.weights,
        manifest.merging,
    )
    start, made = weights.started_from, manifest.quantization or manifest.fp8
    calib = made.calibration if made and made.calibration != BUILT_IN else None
    first = step_of(
        "export",
        A_MODULE if manifest.was_a_module else manifest.model,
        checkpoint=manifest.checkpoint if not start else None,
        entry=weights.entry,
        random_weights=manifest.random_weights,
        init_from=start and (manifest.checkpoint or start.model),
        init=start and start.method,
        task=manifest.task,
        keep_output=manifest.kept_output,
        prompts=manifest.prompts,
        batch=f"{takes.shape[0]}:{takes.max_batch}" if takes.max_batch else takes.shape[0],
        opset=manifest.opset != OLDEST.opset and manifest.opset,
        sampled_frames=manifest.sampled_frames,
        **_preprocessing(recipe),
        merge_schedule=merging and (merging.as_option or None),
        merge_tokens=merging and (merging.tokens or None),
        merge_from=merging and (merging.first_block or None),
        min_agreement=merging and merging.min_agreement,
        calib=merging and calib,
    )
    if "checkpoint" in first.options:  # It may be relative, to a folder that is not known.
        first.options["checkpoint"] = manifest.checkpoint
    budgets: dict[str, Any] = {"int8": manifest.quantization, "fp8": manifest.fp8}
    added = [
        conversion_step(manifest, each, calib, budgets.get(each) and budgets[each].min_agreement)
        for each in manifest.precisions[1:]
    ]
    return [first, *added, *[step_of("tune")] * bool(manifest.tuning)]


def _preprocessing(recipe: Preprocessing) -> dict[str, Any]:
    outer = recipe.short_side or (recipe.cover and min(recipe.cover))
    whole = {None: "squash", "centre": "letterbox", "corner": "letterbox-corner"}[recipe.letterbox]
    return {
        "size": format_size(recipe.size),
        "channels": recipe.channels if recipe.channels != 3 or recipe.own_units else None,
        "uint8_input": recipe.normalise_in_graph,
        "mean": recipe.mean,
        "std": recipe.std,
        # Rounded down, so that dividing by it gives the same side again.
        "crop": min(recipe.size) * 100_000 // outer / 100_000 if outer else whole,
        "interpolation": recipe.interpolation,
        "bit_depth": recipe.bit_depth,
        "frames": recipe.frames,
        "frame_stride": recipe.frames and recipe.frame_stride,
    }
