"""A model's named outputs. Inside vitexport, all of one sample's values lie end to end in one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, pairwise
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, StringConstraints

from vitexport.bundle.names import BoxFormat
from vitexport.bundle.records import Record

Array = NDArray[Any]

_MOST_COMPARED = 1 << 17
"""Values of one output. A segmenter gives 10 MB an image, and a check holds hundreds of images."""


class Output(Record):
    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]*$")]
    shape: tuple[PositiveInt, ...]
    """Without the batch."""
    dtype: Literal["float32", "int64", "bool"] = "float32"
    """The module's own. Every file and engine gives float32."""
    stride: PositiveInt = 1
    """Checks compare one in so many of the positions in its last two axes."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def thinned(self) -> "Output":
        """With a stride if it is large. One that shares no factor with the rows' length meets each column."""
        if self.size <= _MOST_COMPARED:
            return self
        strides = count(math.ceil(self.size / _MOST_COMPARED))
        stride = next(each for each in strides if math.gcd(each, self.shape[-1]) == 1)
        return self.model_copy(update={"stride": stride})


class Postprocessing(Record):
    """How outputs become boxes, masks or depths. Each task reads the fields that concern it."""

    box_format: BoxFormat = "cxcywh"
    boxes_in_pixels: bool = False
    """Of the model's input. Otherwise they are fractions of it."""
    has_no_object_class: bool = False
    """Whether the last logit stands for no object."""
    best_class_only: bool = True
    """Otherwise one query may give a box for each of several classes."""
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """Of a depth map, to the image's size."""
    first_label: Literal[0, 1] = 0
    """What class 0 is in a label PNG. ADE20K's keep 0 for pixels that have no class."""


@dataclass(frozen=True)
class Layout:
    """Where each output lies in a row."""

    outputs: tuple[Output, ...]

    @cached_property
    def width(self) -> int:
        return sum(each.size for each in self.outputs)

    def split(self, rows: Array) -> dict[str, Array]:
        """Of one row or of several."""
        spans = pairwise(accumulate((each.size for each in self.outputs), initial=0))
        return {
            each.name: rows[..., start:end].reshape((*rows.shape[:-1], *each.shape))
            for each, (start, end) in zip(self.outputs, spans, strict=True)
        }

    @cached_property
    def thinned(self) -> "Layout":
        """Of what `thin` gives."""

        def kept(output: Output) -> Output:
            positions = math.ceil(math.prod(output.shape[-2:]) / output.stride)
            return Output(name=output.name, shape=(*output.shape[:-2], positions))

        return Layout(tuple(kept(each) if each.stride > 1 else each for each in self.outputs))

    def thin(self, rows: Array) -> Array:
        """The values that checks compare and store. Rows that are thinned already stay as they are."""
        if rows.shape[-1] != self.width or self.width == self.thinned.width:
            return rows
        maps = zip(self.outputs, self.split(rows.reshape(-1, self.width)).values(), strict=True)
        kept = [it.reshape(len(it), *each.shape[:-2], -1)[..., :: each.stride] for each, it in maps]
        return joined(kept).reshape(*rows.shape[:-1], -1)


def joined(outputs: Sequence[Array]) -> Array:
    """A batch of each output, as a row for each sample."""
    rows = [each.reshape(len(each), -1) for each in outputs]
    return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
