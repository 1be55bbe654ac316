"""A bundle's graphs: the named tensors that each takes and gives, and the names of its files."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, StringConstraints

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.records import Record, Size
from vitexport.bundle.variants import BUILDABLE, FP32, INT8_FALLBACK, UNMERGED, Variant
from vitexport.names import INPUT, TOKENIZER, PipelineName, Scores

Array = NDArray[Any]
Tensors = Mapping[str, Array]
DataType = Literal["float32", "float16", "uint8", "int64", "bool"]

FP16 = Variant("fp16")
MODEL = "model"
"""The name of a bundle's one graph of the whole model, whose files have no suffix."""


class TensorSpec(Record):
    """An input or an output."""

    name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]*$")] = INPUT
    dtype: DataType = "float32"
    shape: tuple[PositiveInt, ...]
    """With the smallest batch."""
    max_batch: PositiveInt | None = None
    """Only where the batch is a range."""
    default: tuple[int, ...] | None = None
    """Of an input beside the image: what each sample gets, row by row, unless the caller gives another."""
    stride: PositiveInt = 1
    """Of an output: checks compare one in so many of the positions in its last two axes."""
    holds: DataType | None = None
    """Of a float32 output whose values are whole numbers or truth values: their own type."""
    on_device: bool = False
    """Of an output that is no part of the answer, so that a back end need not copy it to the host."""
    updates: str | None = Field(default=None, exclude=True)
    """Of an output that is state: the input that it is in the next call, which may be written in place."""

    @property
    def batches(self) -> range:
        return range(self.shape[0], (self.max_batch or self.shape[0]) + 1)

    def batched(self, size: int) -> tuple[int, ...]:
        return (size, *self.shape[1:])

    @property
    def usual(self) -> Array:
        """For one sample: its default, or else zeros."""
        return np.resize(np.array(self.default or 0, self.dtype), self.shape[1:])

    def in_batches(self, batches: range) -> "TensorSpec":
        """Of one whose shape is a sample's."""
        largest = batches[-1] if len(batches) > 1 else None
        return self.model_copy(update={"shape": (batches[0], *self.shape), "max_batch": largest})

    def of_a_sample(self) -> "TensorSpec":
        """Without the batch, and in the type that its values have."""
        return TensorSpec(
            name=self.name, dtype=self.holds or self.dtype, shape=self.shape[1:], stride=self.stride
        )


class Graph(Record):
    """One static ONNX graph. It has a file in each of the bundle's precisions, and may have engines."""

    name: Annotated[str, StringConstraints(pattern=r"^[a-z\d]+(-[a-z\d]+)*$")] = MODEL
    pipeline: PipelineName = "whole"
    """The one that calls it. Of the whole model's graphs, a later one reads an earlier one's outputs."""
    inputs: Annotated[tuple[TensorSpec, ...], Field(min_length=1)]
    outputs: Annotated[tuple[TensorSpec, ...], Field(min_length=1)]
    preprocessing: Preprocessing | None = None
    """In a bundle of several input sizes, that of its own."""
    stays_fp32: bool = False
    """Whether its files are FP32 in every precision."""
    frame: Size | None = Field(default=None, exclude=True)
    """Of one that has no file, since a board writes it for frames of this size."""

    @property
    def size(self) -> Size | None:
        return self.preprocessing.size if self.preprocessing else None

    @property
    def batches(self) -> range:
        return self.inputs[0].batches

    def feeds(self, given: Array | Tensors) -> dict[str, Array]:
        """All its inputs for one batch. An array is the first. Too few samples are repeated to fill it."""
        feeds = dict(given) if isinstance(given, Mapping) else {self.inputs[0].name: given}
        rows = max(len(feeds[self.inputs[0].name]), self.batches[0])
        feeds |= {each.name: each.usual[None] for each in self.inputs if each.name not in feeds}
        return {it.name: filled(np.ascontiguousarray(feeds[it.name], it.dtype), rows) for it in self.inputs}

    @property
    def suffix(self) -> str:
        return "" if self.name == MODEL else f"-{self.name}"

    def onnx(self, variant: Variant, *, for_cpu: bool = False) -> str:
        return f"{variant.stem(for_cpu=for_cpu)}{self.suffix}.onnx"

    def engine(self, variant: Variant) -> str:
        return f"engines/{variant.name}{self.suffix}.engine"

    def engine_record(self, variant: Variant) -> str:
        return f"engines/{variant.name}{self.suffix}.json"

    @property
    def reference(self) -> str:
        """Of a graph of the whole model: the built-in photos, and PyTorch's outputs for them."""
        return f"reference{self.suffix}.npz"

    def possible_files(self) -> set[str]:
        variants = (UNMERGED, INT8_FALLBACK, *BUILDABLE)
        models = {self.onnx(each, for_cpu=for_cpu) for each in variants for for_cpu in (False, True)}
        return {self.reference, *models, *map(weights_name, models)}


class TextTower(Record):
    """A zero-shot model's. It runs once for each new prompt, so it is kept in FP32 alone."""

    graph: Graph
    scores: Scores
    """How the logits of several prompts become scores."""

    @property
    def files(self) -> list[str]:
        return [self.graph.onnx(FP32), self.graph.reference, TOKENIZER]


def weights_name(onnx_file: str) -> str:
    """Where a model keeps weights that are not inside its file."""
    return f"{onnx_file}.data"


def filled(batch: Array, size: int) -> Array:
    """A batch that is too small repeats its own samples."""
    return batch if len(batch) >= size else np.resize(batch, (size, *batch.shape[1:]))
