"""The graphs on either side of the model for one size of frame: NV12 to its input, and its outputs to less.

They are written from the manifest alone, so a board makes them for whichever camera it has.
"""

import numpy as np
from PIL import Image

from vitexport.bundle import FP32, Floats, Graph, Manifest, Size, TensorSpec
from vitexport.errors import InputError, opt
from vitexport.media.changes import as_planes, cell_of, grey_levels
from vitexport.media.nv12 import resizes_rows_first, resizing_matrix
from vitexport.media.preprocess import preprocess
from vitexport.names import INPUT
from vitexport.onnx_bytes import Writer
from vitexport.tasks import task_of

LUMA, CHROMA, COLOURS, CELLS = "luma", "chroma", "colours", "cells"


class FrameGraphs:
    def __init__(self, manifest: Manifest, frame: Size) -> None:
        self.manifest, self.frame = manifest.nearest(frame), frame
        self._preprocessing, self._task = self.manifest.preprocessing, task_of(self.manifest)
        if self._task.takes or self._preprocessing.channels != 3 or self._preprocessing.takes_bands:
            raise InputError(
                f"{opt.frame} is for a model that takes whole frames in colour, and no point or box.",
                "Leave it out.",
            )
        first = (self.manifest.graphs_of("streaming") or [self.manifest.graph])[0]
        reuse = manifest.reuse.get(first.onnx(FP32))
        self._cell = reuse and cell_of(reuse.patch)

    @property
    def before(self) -> Graph:
        """It gives one frame of the model's input, and for token reuse the means of its cells."""
        (height, width), steps = self.frame, self._preprocessing
        inputs = [
            TensorSpec(name=LUMA, dtype="uint8", shape=(1, height, width)),
            TensorSpec(name=CHROMA, dtype="uint8", shape=(1, height // 2, width)),
            TensorSpec(name=COLOURS, shape=(1, 3, 3, 256)),
        ]
        outputs = [TensorSpec(dtype=steps.dtype, shape=(1, *steps.sample_shape[-3:]), on_device=True)]
        if self._cell:
            outputs.append(
                TensorSpec(name=CELLS, shape=(1, 3, *np.floor_divide(steps.size, self._cell).tolist()))
            )
        return self._graph("frame", inputs, outputs)

    @property
    def after(self) -> Graph | None:
        """None where the model's outputs are small as they are."""
        whole = self.manifest.signature
        outputs = [each.in_batches(whole.batches) for each in self._task.shorten(Writer(), self.frame)]
        return self._graph("results", list(whole.outputs), outputs) if outputs else None

    @property
    def graphs(self) -> list[Graph]:
        return [self.before, *filter(None, [self.after])]

    def onnx(self, graph: Graph) -> bytes:
        writer = Writer()
        if graph == self.before:
            self._preprocess(writer)
        else:
            self._task.shorten(writer, self.frame)
        return writer.model(graph.inputs, graph.outputs)

    def _graph(self, role: str, inputs: list[TensorSpec], outputs: list[TensorSpec]) -> Graph:
        name = f"{role}-{self.frame[1]}x{self.frame[0]}"
        own = self.manifest.graph.preprocessing
        return Graph(
            name=name, inputs=tuple(inputs), outputs=tuple(outputs), preprocessing=own, frame=self.frame
        )

    def _preprocess(self, graph: Writer) -> None:
        """The two products are in FP16, which holds every grey level and suits the tensor cores."""
        steps = self._preprocessing
        rows, columns = (resizing_matrix(axis, self.frame, steps) for axis in (0, 1))
        (top, bottom), (left, right) = map(_used, (rows, columns))

        down, across = (
            rows[None, None, :, top:bottom].astype(np.float16),
            columns[:, left:right].T.astype(np.float16),
        )
        levels = graph.cast(_clipped(graph, _rgb(graph, top, bottom, left, right), np.float32), "float16")
        for is_down in (first := resizes_rows_first(self.frame, steps), not first):
            levels = graph.op("MatMul", down, levels) if is_down else graph.op("MatMul", levels, across)
            if steps.antialias == "pillow":  # It keeps bytes between its steps, and the other filters do not.
                levels = _clipped(graph, graph.op("Round", levels), np.float16)
        values = graph.op("Div", graph.cast(levels, "float32"), grey_levels(steps)[None])
        black = preprocess(Image.new("RGB", self.frame[::-1]), steps)  # With any padding.
        black = as_planes(black, steps).astype(np.float32)
        black = black[:, :1, :1] if (black == black[:, :1, :1]).all() else black
        values = graph.op("Add", values, black[None], name="" if steps.normalise_in_graph else INPUT)
        if steps.normalise_in_graph:
            graph.cast(
                graph.op(
                    "Transpose", _clipped(graph, graph.op("Round", values), np.float32), perm=[0, 2, 3, 1]
                ),
                "uint8",
                INPUT,
            )
        if self._cell:
            means = graph.op("AveragePool", values, kernel_shape=self._cell, strides=self._cell)
            graph.op("Mul", means, grey_levels(steps)[None], name=CELLS)


def _used(matrix: Floats) -> tuple[int, int]:
    """The frame's rows or columns that a crop reads, in whole pairs."""
    read = np.flatnonzero(matrix.any(axis=0))
    return int(read[0]) // 2 * 2, int(read[-1]) // 2 * 2 + 2


def _rgb(graph: Writer, top: int, bottom: int, left: int, right: int) -> str:
    """Of that part of the frame. As in FFmpeg, four pixels share their chroma as it is."""
    height, width = bottom - top, right - left

    def part(plane: str, step: int) -> str:
        levels = graph.cast(graph.cast(plane, "float32"), "int32")  # TensorRT casts bytes only to floats.
        rows = graph.slice(graph.slice(levels, 1, top // step, bottom // step), 2, left, right)
        return graph.reshape(rows, height // 2, 2 // step, width // 2, 2)

    pairs = part(CHROMA, 2)
    y, u, v = (
        graph.op("Gather", graph.reshape(graph.slice(COLOURS, 1, at, at + 1), 3, 256), levels, axis=1)
        for at, levels in enumerate((part(LUMA, 1), graph.slice(pairs, 3, 0, 1), graph.slice(pairs, 3, 1, 2)))
    )
    return graph.reshape(graph.op("Round", graph.op("Add", y, graph.op("Add", u, v))), 1, 3, height, width)


def _clipped(graph: Writer, value: str, dtype: type) -> str:
    return graph.op("Clip", value, np.array(0, dtype), np.array(255, dtype))
