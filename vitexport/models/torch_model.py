"""A PyTorch model, ready to trace, with all that its bundle has to say about it."""

import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vitexport.bundle.names import TaskName
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Weights
from vitexport.data.labels import Labels
from vitexport.errors import InputError, first_line
from vitexport.models.outputs import listed, tensors_in

_NOT_THE_USERS = (
    *(sysconfig.get_path(part) for part in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<",
)


@dataclass(frozen=True)
class Encoders:
    """A factorised ViViT's two encoders, for streaming. They keep the model's weights and layer names."""

    spatial: nn.Module
    temporal: nn.Module
    step_frames: int
    width: int


@dataclass(frozen=True)
class TorchModel:
    name: str
    module: nn.Module
    weights: Weights
    preprocessing: Preprocessing
    labels: Labels | None = None
    task: TaskName = "classify"
    assumed: str | None = None
    """Why the preprocessing is only an assumption, if it is one."""
    multi_label: bool = False
    sampled_frames: int | None = None
    encoders: Encoders | None = None
    may_embed: bool = False
    """Whether it is taken to give embeddings, unless it is seen to end in a classifier."""
    remove_head: Callable[[], object] | None = None
    """Its library's own way to get embeddings."""

    @property
    def embeds(self) -> bool:
        return self.task == "embed"

    def run(self, batch: Floats) -> Floats:
        try:
            with torch.no_grad():
                # A copy, since a module may change its input in place.
                output = self.module(torch.tensor(batch))
        except MemoryError:
            raise
        except Exception as error:  # It is the user's code, which can raise anything.
            raise InputError(
                f"{self.name} fails on an input of shape {batch.shape}{users_line(error)}: "
                f"{first_line(error)}.",
                "It is run on the CPU in FP32, so take any .cuda() or .half() out of its forward pass."
                if re.search("cuda|nvidia|half|bfloat", str(error), re.IGNORECASE)
                else "It must take one float32 batch of RGB images, or with `frames=N` of clips. "
                "`size` and `batch` set their shape.",
            ) from error
        if not isinstance(output, torch.Tensor) or output.shape[:-1] != (len(batch),):
            found = f"shape {tuple(output.shape)}" if torch.is_tensor(output) else listed(tensors_in(output))
            raise InputError(
                f"{self.name} does not return logits: for a batch of {len(batch)} it gives "
                f"{found or type(output).__name__}.",
                "It must return one vector for each image: logits, or with `features=True` an embedding.",
            )
        return np.asarray(output.float().numpy())


@contextmanager
def seeded() -> Iterator[None]:
    """Random weights are the same each time, so that `check` can make them again."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def users_line(error: BaseException) -> str:
    """Such as " at line 12 of model.py", or nothing if the error never left the libraries."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_NOT_THE_USERS) and "site-packages" not in frame.filename
    ]
    return f" at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
