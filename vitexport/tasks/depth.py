"""Depth: a value for each pixel. Two models agree where their maps are close, for that map's own spread."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from vitexport.bundle import Array, Floats, Size, Tensors
from vitexport.tasks.agreement import LEAST_SPREAD, Agreement, Likeness, Rows, Tally
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.regress import TOLERANCE
from vitexport.tasks.resampling import resampled, taps_for, working_bytes
from vitexport.tasks.task import SAME, Shapes, Task, likeliest, thinned

_SHOWN_PERCENTILES = (1, 99)
_KINDS = {
    "metric": ", in metres",
    "relative": ", in which larger is farther",
    "inverse": ", in which larger is nearer",
    None: "",
}
_INVERSE_RANGE = (1e-4, 1e4)
"""Depth Pro's."""


class ClosePixels(Agreement):
    name = "agreement of pixels within a quarter of the map's spread"
    _agreed = 0.0

    def add(self, got: Rows, wanted: Rows) -> None:
        spread = np.maximum(wanted.std(axis=1), LEAST_SPREAD * np.abs(wanted).max(axis=1))
        with np.errstate(invalid="ignore"):
            self._agreed += float((np.abs(got - wanted) <= TOLERANCE * spread[:, None]).mean(axis=1).sum())

    def tally(self) -> Tally:
        return Tally(self._agreed)


class Depth(Task):
    needs = "a map of shape (batch, height, width)"
    is_spatial, has_labels = True, False
    measure = "of the pixels are within a quarter of the map's spread"
    suffix = ".depth.npy"
    columns = ("min", "max", "file")

    def __str__(self) -> str:
        height, width = self.flat.outputs[0].shape[-2:]
        return f"a depth map of {height} x {width}{_KINDS[self.postprocessing.depth_kind]}"

    @classmethod
    def choose(cls, shapes: Shapes) -> dict[str, str] | None:
        maps = [name for name, shape in shapes.items() if len(shape) > 1 and shape[:-2] in ((), (1,))]
        found = likeliest([name for name in maps if min(shapes[name][-2:]) > 1], "predicted_depth", "depth")
        return {"depth": found} if found else None

    def decode(self, outputs: Tensors, into: Prediction, top: int) -> Prediction:
        assert into.size
        values = outputs["depth"].reshape(self.flat.outputs[0].shape[-2:])
        kind = self.postprocessing.interpolation
        taps = taps_for(values.shape, into.size, self.manifest.preprocessing, kind)
        depth = resampled(values, *taps)
        if self.postprocessing.reciprocal:
            np.reciprocal(depth.clip(*_INVERSE_RANGE, out=depth), out=depth)
        return replace(into, depth=depth)

    def result_bytes(self, size: Size, *, saved: bool) -> int:
        whole, widened = 4 * size[0] * size[1], 4 * self.flat.outputs[0].shape[-2] * size[1]
        # numpy saves through two buffers.
        saving = whole + whole // 8 + 2 * min(whole, 1 << 24) if saved else 0
        return super().result_bytes(size, saved=saved) + working_bytes(size) + 4 * widened + whole + saving

    def agreement(self, anchors: Floats | None) -> Agreement:
        return ClosePixels(anchors)

    def answer(self, prediction: Prediction) -> Array:
        return thinned(np.asarray(prediction.depth))

    def likeness(self, ours: Array, theirs: Array) -> Likeness:
        errors = np.abs(ours - theirs) / max(theirs.std(), LEAST_SPREAD * np.abs(theirs).max(), 1e-30)
        return Likeness(bool((errors <= SAME).mean() >= 0.99), float((errors <= TOLERANCE).mean()))

    def captions(self, prediction: Prediction) -> list[str]:
        depth = prediction.depth
        return [] if depth is None else [f"depth from {depth.min():.4g} to {depth.max():.4g}"]

    def rows(self, prediction: Prediction) -> list[Sequence[Any]]:
        depth = prediction.depth
        return [] if depth is None else [(float(depth.min()), float(depth.max()), prediction.file)]

    def draw(self, prediction: Prediction, image: Image.Image) -> Image.Image:
        """In the image's place, from dark for the lowest values to bright for the highest."""
        assert prediction.depth is not None
        height, width = prediction.depth.shape
        depth = prediction.depth[:: -(-height // image.height), :: -(-width // image.width)]
        low, high = np.percentile(depth[::4, ::4], _SHOWN_PERCENTILES).tolist()
        levels = (255 * (depth - low) / max(high - low, 1e-30)).clip(0, 255).astype(np.uint8)
        shown = ImageOps.colorize(Image.fromarray(levels), "#0b0430", "#fcf5b0", "#c4406f")
        return super().draw(prediction, shown.resize(image.size))

    def save(self, prediction: Prediction, file: BinaryIO) -> None:
        np.save(file, np.asarray(prediction.depth))


TASK = Depth
