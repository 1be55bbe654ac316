"""Label PNGs for segmentation: a folder of images, and beside it one of masks with the same names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitexport.bundle.graphs import Array
from vitexport.bundle.records import Size
from vitexport.data.folders import find_files
from vitexport.errors import InputError, first_line, warn
from vitexport.phrases import first_few

IMAGES, MASKS = "images", ("masks", "labels", "annotations")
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
            raise InputError(
                f"{self.path} is {values.shape[0]}x{values.shape[1]}, and its image is {size[0]}x{size[1]}.",
                "Save each mask at its image's size.",
            )
        if self.classes == 2 and np.isin(values, (0, _UNLABELLED)).all():
            return values // _UNLABELLED  # Black and white, as a lone foreground is usually drawn.
        mask = np.where(
            (values == _UNLABELLED) & (self.classes <= _UNLABELLED), -1, values - self.first_label
        )
        if mask.max() >= self.classes:
            raise InputError(
                f"{self.path} has the label {values[mask >= 0].max()}, and there are {self.classes} classes.",
                f"Number them from {self.first_label}, with {_UNLABELLED} for a pixel that has none.",
            )
        return mask

    def _values(self) -> Array:
        try:
            with Image.open(self.path, formats=["PNG"]) as image:
                values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image) or image))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"{self.path} cannot be read: {first_line(error)}.", "Save it as PNG."
            ) from error
        if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
            raise InputError(
                f"{self.path} has colours, which do not say what class each is.",
                "Save the classes' indices, as a grey or a palette PNG.",
            )
        return values[..., 0]


def masks_beside(folder: Path) -> Path | None:
    """The folder of masks, if there is one and also one of images."""
    found = (folder / name for name in MASKS if (folder / name).is_dir() and (folder / IMAGES).is_dir())
    return next(found, None)


def find_masks(folder: Path) -> dict[Path, Path] | None:
    """Each image's mask. None if the folder is not laid out so."""
    images, masks = folder / IMAGES, masks_beside(folder)
    if masks is None:
        return None
    wanted = {path: masks / path.relative_to(images).with_suffix(".png") for path in find_files(images)}
    found = {path: mask for path, mask in wanted.items() if mask.is_file()}
    if not found:
        raise InputError(
            f"No image in {images} has a mask.",
            f"Name each as its image, such as {next(iter(wanted.values()))}.",
        )
    if lacking := [str(path) for path in wanted if path not in found]:
        warn(f"Images without a mask are left out: {first_few(lacking)}.")
    return found
