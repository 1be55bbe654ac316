"""The Unfold node that tracing leaves in the graph, and what the three passes on it share."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from vitexport.graph import editing
from vitexport.graph.editing import Dim, Emitter, dims


@dataclass(frozen=True)
class Unfold:
    """Its output is (batch, channels * kernel area, windows), with the channel as the slowest index."""

    node: ir.Node

    @property
    def images(self) -> ir.Value:
        return editing.operand(self.node)

    @property
    def channels(self) -> int:
        return int(dims(self.images)[1])  # type: ignore[arg-type]

    @property
    def kernel(self) -> list[int]:
        return self._attribute("kernel")

    @property
    def area(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def output_dims(self) -> list[Dim]:
        return dims(self.node.outputs[0])

    def tokens(self) -> ir.Value | None:
        """The output as (batch, windows, values), if that is the only way in which it is read."""
        transpose = editing.sole_consumer(self.node.outputs[0], "Transpose")
        return transpose.outputs[0] if transpose and editing.permutation(transpose) == [0, 2, 1] else None

    def convolve(
        self, emit: Emitter, images: ir.Value, rows: NDArray[Any], *bias: ir.Value, group: int = 1
    ) -> ir.Value:
        """A Conv over the same windows. Each of `rows` holds one filter, in a window's order."""
        return emit.op(
            "Conv",
            images,
            emit.constant(rows.reshape(len(rows), -1, *self.kernel), "kernel"),
            *bias,
            kernel_shape=self.kernel,
            strides=self._attribute("strides"),
            dilations=self._attribute("dilations"),
            pads=self._attribute("pads") * 2,
            group=group,
        )

    def to_tokens(self, emit: Emitter, maps: ir.Value, width: int) -> ir.Value:
        batch, _, windows = self.output_dims
        return emit.transpose(emit.reshape(maps, [batch, width, windows]), [0, 2, 1])

    def _attribute(self, name: str) -> list[int]:
        return list(self.node.attributes[name].as_ints())


def unfolds(model: ir.Model) -> list[Unfold]:
    return [Unfold(node) for node in editing.nodes(model, "Unfold")]
