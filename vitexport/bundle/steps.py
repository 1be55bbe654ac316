"""The calls that make a bundle again."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from vitexport.bundle.manifest import Manifest
from vitexport.bundle.reading import StrPath
from vitexport.bundle.records import Step
from vitexport.bundle.variants import quantize_options
from vitexport.names import Precision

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
    switch = quantize_options(precision)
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
