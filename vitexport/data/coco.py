"""COCO's JSON: each image's objects."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from vitexport.bundle.records import first_fault
from vitexport.data.text import plain_name
from vitexport.errors import InputError, first_line, opt, warn
from vitexport.phrases import first_few

Objects = tuple[dict[str, Any], ...]
"""Annotations as COCO has them, but with the model's own index as the category."""
_IMAGES_SOUGHT = 100
_FIX = "Pass COCO's format, with images, annotations and categories, as in instances_val2017.json."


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
    content = _parsed(file)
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
    return [
        (folder / name, tuple(objects[str(it.id)])) for name, it in zip(names, content.images, strict=True)
    ]


def _parsed(file: Path) -> _File:
    try:
        return _File.model_validate(json.loads(file.read_bytes()))
    except ValidationError as error:
        raise InputError(f"{file} is wrong at {first_fault(error)}.", _FIX) from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file} cannot be read: {first_line(error)}.", _FIX) from error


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
