"""A segmenter's labels: a PNG of class indices for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitexport.bundle import Array, Size
from vitexport.data.folders import AnnotationError
from vitexport.data.layouts import IMAGES, labels_beside
from vitexport.errors import InputError, as_input_error, warn
from vitexport.phrases import first_few

_UNLABELLED = 255


@dataclass(frozen=True)
class MaskFile:
    path: Path
    classes: int
    first_label: int

    def read(self, size: Size) -> Array:
        """Each pixel's class, or -1 where it has none."""
        values = self._values().astype(np.int32)
        if values.shape != size:
            raise AnnotationError(
                f"{self.path} is {values.shape[0]}x{values.shape[1]}, and its image is {size[0]}x{size[1]}.",
                "Save each mask at its image's size.",
            )
        if self.classes == 2 and np.isin(values, (0, _UNLABELLED)).all():
            return values // _UNLABELLED  # Black and white, as a lone foreground is usually drawn.
        is_unlabelled = (values == _UNLABELLED) & (self.classes <= _UNLABELLED)
        mask = np.where(is_unlabelled, -1, values - self.first_label)
        if mask.max() >= self.classes:
            raise AnnotationError(
                f"{self.path} has the label {values[mask >= 0].max()}, and there are {self.classes} classes.",
                f"Number them from {self.first_label}, with {_UNLABELLED} for a pixel that has none.",
            )
        return mask

    def _values(self) -> Array:
        unreadable = as_input_error(f"{self.path} cannot be read", "Save it as PNG.")
        with unreadable, Image.open(self.path, formats=["PNG"]) as image:
            values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image) or image))
        if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
            raise AnnotationError(
                f"{self.path} has colours, which do not say what class each is.",
                "Save each mask as a grey or a palette PNG whose values are the classes' indices.",
            )
        return values[..., 0]


def find_masks(folder: Path, paths: Sequence[Path]) -> dict[Path, Path] | None:
    """The mask of each of the folder's images. None if it is not laid out so."""
    images, masks = folder / IMAGES, labels_beside(folder)
    if masks is None or not all(path.is_relative_to(images) for path in paths):
        return None
    wanted = {path: masks / path.relative_to(images).with_suffix(".png") for path in paths}
    found = {path: mask for path, mask in wanted.items() if mask.is_file()}
    if not found:
        example = next(iter(wanted.values()))
        raise InputError(f"No image in {images} has a mask.", f"Name each as its image, such as {example}.")
    if lacking := [str(path) for path in wanted if path not in found]:
        warn(f"Images without a mask are left out: {first_few(lacking)}.")
    return found
