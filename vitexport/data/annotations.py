"""What images are annotated with: their objects in COCO's JSON, or their masks in label PNGs."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, FiniteFloat, ValidationError

from vitexport.bundle import Array, Size, first_fault
from vitexport.data.folders import find_files
from vitexport.data.text import plain_name
from vitexport.errors import InputError, as_input_error, opt, warn
from vitexport.phrases import first_few

Objects = tuple[dict[str, Any], ...]
"""Annotations as COCO has them, but with the model's own index as the category."""
_IMAGES_SOUGHT = 100
_FIX = "Pass COCO's format, with images, annotations and categories, as in instances_val2017.json."
IMAGES, MASKS = "images", ("masks", "labels", "annotations")
_UNLABELLED = 255


class _Image(BaseModel):
    id: int | str
    file_name: str


class _Category(BaseModel):
    id: int
    name: str = ""


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    area: FiniteFloat | None = None
    iscrowd: bool = False


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(file: Path, labels: Sequence[str], has_names: bool) -> list[tuple[Path, Objects]]:
    """`labels` are the model's. Categories are matched to them by name, or without any names by id."""
    with as_input_error(f"{file} cannot be read", _FIX):
        document = json.loads(file.read_bytes())
    try:
        content = _File.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{file} is wrong at {first_fault(error)}.", _FIX) from error
    used = {each.category_id for each in content.annotations}
    named = {each.id: each.name for each in content.categories}
    indices = _indices({each: named.get(each, "") for each in used}, labels, has_names, file)
    objects = defaultdict[str, list[dict[str, Any]]](list)
    for each in content.annotations:
        if each.category_id in indices:
            area = each.area or each.bbox[2] * each.bbox[3]
            found = {"bbox": list(each.bbox), "area": area, "iscrowd": int(each.iscrowd)}
            objects[str(each.image_id)].append(found | {"category_id": indices[each.category_id]})
    names = [each.file_name.replace("\\", "/") for each in content.images]
    folder = _folder_of(names, file)
    listed = (tuple(objects[str(each.id)]) for each in content.images)
    return [(folder / name, found) for name, found in zip(names, listed, strict=True)]


def _indices(
    categories: dict[int, str], labels: Sequence[str], has_names: bool, file: Path
) -> dict[int, int]:
    known = {plain_name(label): index for index, label in reversed(list(enumerate(labels)))}
    found = {key: known[plain_name(name)] for key, name in categories.items() if plain_name(name) in known}
    if categories and not has_names:
        warn(f"This bundle has no labels, so each category id in {file} is taken for the model's own index.")
        found = {key: key for key in categories if 0 <= key < len(labels)}
    others = sorted(name or str(key) for key, name in categories.items() if key not in found)
    if others and not found:
        raise InputError(
            f"No category in {file} is one of the model's classes: it has {first_few(others)}.",
            f"Name them as the model does, such as {labels[-1]!r}, or export with {opt.labels('FILE')}.",
        )
    if others:
        warn(f"These categories are none of the model's classes, and are left out: {first_few(others)}.")
    return found


def _folder_of(names: Sequence[str], file: Path) -> Path:
    """Beside the file, or as COCO itself has them: annotations/instances_val2017.json, and val2017."""
    split, here = file.stem.rpartition("_")[2], file.parent
    inside = ("", "images", "data", split, f"images/{split}")
    folders = [base / each for base in (here, here / "..") for each in inside] + [Path()]
    for folder in folders:
        if any(os.path.isfile(folder / name) for name in names[:_IMAGES_SOUGHT]):  # noqa: PTH113 (it never raises)
            return folder
    raise InputError(
        f"The images of {file} are not found, such as {names[0]}." if names else f"{file} lists no images.",
        f"Put them beside it, or in a folder named images or {split} beside it or its folder.",
    )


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
        is_unlabelled = (values == _UNLABELLED) & (self.classes <= _UNLABELLED)
        mask = np.where(is_unlabelled, -1, values - self.first_label)
        if mask.max() >= self.classes:
            raise InputError(
                f"{self.path} has the label {values[mask >= 0].max()}, and there are {self.classes} classes.",
                f"Number them from {self.first_label}, with {_UNLABELLED} for a pixel that has none.",
            )
        return mask

    def _values(self) -> Array:
        unreadable = as_input_error(f"{self.path} cannot be read", "Save it as PNG.")
        with unreadable, Image.open(self.path, formats=["PNG"]) as image:
            values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image) or image))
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
        example = next(iter(wanted.values()))
        raise InputError(f"No image in {images} has a mask.", f"Name each as its image, such as {example}.")
    if lacking := [str(path) for path in wanted if path not in found]:
        warn(f"Images without a mask are left out: {first_few(lacking)}.")
    return found
