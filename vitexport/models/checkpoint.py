"""Reading the tensors out of a weights file, without running anything that is in it."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from vitexport.errors import InputError, first_line

Tensors = dict[str, torch.Tensor]

# The averaged weights come first: they are the ones whose accuracy is published.
_ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model", "net")
_WRAPPER_PREFIX = re.compile(r"^((module|_orig_mod)\.)+")
_PROFILER_COUNTERS = ("total_ops", "total_params")
_FETCH_AGAIN = "Download it again."


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    entry: str | None


def read_checkpoint(path: Path, name: str | None = None) -> Checkpoint:
    """`name` is what errors call the file."""
    name = name or str(path)
    content = _read(path, name)
    if isinstance(content, Mapping):
        for entry in (*_ENTRIES, None):
            if tensors := _tensors(content if entry is None else content.get(entry)):
                return Checkpoint(tensors, entry)
    raise InputError(
        f"{name} holds no weights, at its top level or under {', '.join(_ENTRIES)}.",
        "Save them with torch.save(model.state_dict(), FILE).",
    )


def _tensors(content: object) -> Tensors:
    if not isinstance(content, Mapping):
        return {}
    return {
        _WRAPPER_PREFIX.sub("", key): value.detach().float()
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, torch.Tensor) and not key.endswith(_PROFILER_COUNTERS)
    }


def _read(path: Path, name: str) -> object:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The checkpoint {name} {problem}.", "Name a .pth, .pth.tar or .safetensors file.")
    with path.open("rb") as stream:
        start = stream.read(256)
    if not start:
        raise InputError(f"{name} is empty.", _FETCH_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the weights.", "Fetch them with: git lfs pull")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", start, re.IGNORECASE):
        raise InputError(f"{name} is an HTML page, not weights.", "Download the file itself, not its page.")
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise InputError(f"{name} is cut off: only part of it was saved.", _FETCH_AGAIN)

    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_classes()), path.open("rb") as stream:
            return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        refused = (
            re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        )
        if refused:
            raise InputError(
                f"{name} holds a {refused[1]}, and loading that could run code.",
                "If you trust the file, load it in Python and save its state_dict() alone.",
            ) from error
        # torch's own text for these advises loading unsafely.
        detail = "" if "weights_only" in str(error) else f" ({first_line(error)})"
        raise InputError(f"{name} is cut off, or is not a checkpoint{detail}.", _FETCH_AGAIN) from error


def _harmless_classes() -> list[Any]:
    """What training scripts save beside the weights: their arguments, and numpy's numbers."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        argparse.Namespace,
        np.dtype,
        np.ndarray,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"},
        # Files name these by the numpy that saved them.
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        *((array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]
