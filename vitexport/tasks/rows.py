"""The form in which outputs are compared and stored: all of one sample's values, end to end in one row."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count, pairwise

import numpy as np

from vitexport.bundle import Array, Floats, TensorSpec

_MOST_COMPARED = 1 << 17
"""Values of one output. A segmenter gives 10 MB an image, and a check holds hundreds of images."""


@dataclass(frozen=True)
class RowFormat:
    """Where each output lies in a row."""

    outputs: tuple[TensorSpec, ...]
    """Without the batch."""

    @cached_property
    def width(self) -> int:
        return sum(math.prod(each.shape) for each in self.outputs)

    def split(self, rows: Array) -> dict[str, Array]:
        """Of one row or of several."""
        spans = pairwise(accumulate((math.prod(each.shape) for each in self.outputs), initial=0))
        return {
            each.name: rows[..., start:end].reshape((*rows.shape[:-1], *each.shape))
            for each, (start, end) in zip(self.outputs, spans, strict=True)
        }

    @cached_property
    def thinned(self) -> "RowFormat":
        """Of what `thin` gives."""

        def kept(output: TensorSpec) -> TensorSpec:
            positions = math.ceil(math.prod(output.shape[-2:]) / output.stride)
            return TensorSpec(name=output.name, shape=(*output.shape[:-2], positions))

        return RowFormat(tuple(kept(each) if each.stride > 1 else each for each in self.outputs))

    def thin(self, rows: Array) -> Array:
        """The values that checks compare and store. Rows that are thinned already stay as they are."""
        if rows.shape[-1] != self.width or self.width == self.thinned.width:
            return rows
        maps = zip(self.outputs, self.split(rows.reshape(-1, self.width)).values(), strict=True)
        kept = [it.reshape(len(it), *each.shape[:-2], -1)[..., :: each.stride] for each, it in maps]
        return joined(kept).reshape(*rows.shape[:-1], -1)


def joined(outputs: Iterable[Array]) -> Floats:
    """A batch of each output, as a row for each sample."""
    return np.concatenate([each.reshape(len(each), -1) for each in outputs], axis=1, dtype=np.float32)


def with_stride(output: TensorSpec) -> TensorSpec:
    """If it is large. A stride that shares no factor with the length of its rows meets each column."""
    strides = count(math.ceil(math.prod(output.shape) / _MOST_COMPARED))
    stride = next(each for each in strides if each == 1 or math.gcd(each, output.shape[-1]) == 1)
    return output.model_copy(update={"stride": stride})
