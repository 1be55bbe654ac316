"""YOLO's labels: a text file for each image, with a row for each object in fractions of the upright image."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vitexport.bundle import Manifest, Size
from vitexport.data.categories import Categories
from vitexport.data.layouts import IMAGES, SPLIT_FOLDERS, DataYaml, Split, labels_beside, yaml_of
from vitexport.data.text import lines_of, read_text
from vitexport.errors import InputError, warn
from vitexport.phrases import counted, first_few

Box = tuple[float, float, float, float]
"""Left, top, width and height."""
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_ROW = re.compile(rf"{_NUMBER}(?:\s+{_NUMBER}){{4,}}")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_INNER_FOLDER = "|".join([IMAGES, r"obj_\w+_data", *SPLIT_FOLDERS.values()])
_OVERHANG = 0.5
"""Boxes are not always clipped to their image, but pixels and percentages go much further."""
_FIX = "Write each row as a class index, then centre x, centre y, width and height from 0 to 1: 2 .5 .5 .2 .1"


@dataclass(frozen=True)
class Objects:
    boxes: tuple[tuple[int, Box], ...]
    """Each with the model's own index."""

    def read(self, size: Size) -> tuple[dict[str, Any], ...]:
        """As COCO's annotations."""
        height, width = size
        scaled = ((at, [x * width, y * height, w * width, h * height]) for at, (x, y, w, h) in self.boxes)
        return tuple(
            {"bbox": it, "area": it[2] * it[3], "iscrowd": 0, "category_id": at} for at, it in scaled
        )


class _Row(NamedTuple):
    category: int
    values: list[float]
    where: str

    def box(self, *, is_pose: bool) -> Box:
        values = self.values[:4] if is_pose else self.values
        if len(values) % 2:
            raise InputError(f"{self.where} is no box, polygon or pose: it has one number too many.", _FIX)
        if outside := [each for each in values if not -_OVERHANG <= each <= 1 + _OVERHANG]:
            raise InputError(f"{self.where} has {outside[0]:g}, which is no fraction of the image.", _FIX)
        xs, ys = values[::2], values[1::2]
        if len(values) > 4:
            return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
        x, y, width, height = values
        if min(width, height) < 0:
            raise InputError(f"{self.where} has a negative width or height.", _FIX)
        return x - width / 2, y - height / 2, width, height


def read_objects(
    place: Path, images: Sequence[Path], manifest: Manifest, split: Split
) -> list[Objects] | None:
    """Those of each of the place's images. None if it has no such labels."""
    if place.is_file() and yaml_of(place) is None:
        return None
    files = [next(filter(os.path.isfile, _label_files(image)), None) for image in images]
    found = [file for file in files if file]
    if not found:
        # Calibration needs no labels, so a set may well have none for its training images.
        if split == "val" and (yaml_of(place) or any((place / "labels").rglob("*.txt"))):
            raise InputError(
                f"No image in {place} has a label file.",
                f"Name each as its image, such as {_label_files(images[0])[0]}.",
            )
        if split == "val" and (other := labels_beside(place)):
            warn(f"{other} has none of YOLO's label files, so there is no mAP.")
        return None
    folders = [found[0].parent, *_folders_around(place)]
    file = yaml_of(place) or next(filter(None, map(yaml_of, folders)), None)
    described = DataYaml.read(file) if file else None
    if not described and all(map(_is_caption, found)):
        return None
    rows = [_rows(file) if file else [] for file in files]
    every = [row for each in rows for row in each]
    is_pose = _are_poses(every, described, place)
    boxes = [[(row.category, row.box(is_pose=is_pose)) for row in each] for each in rows]
    classes = _categories({row.category for row in every}, described, folders, place).classes(manifest)
    if bare := [str(image) for image, file in zip(images, files, strict=True) if not file]:
        warn(
            f"With no label file, {counted(len(bare), 'image')} will count as background: {first_few(bare)}."
        )
    return [Objects(tuple((classes[key], box) for key, box in each if key in classes)) for each in boxes]


def _label_files(image: Path) -> list[Path]:
    """With `labels` for the last `images` in its path, or else beside it."""
    beside = Path(os.path.abspath(image)).with_suffix(".txt")  # noqa: PTH100 (a link's labels are beside it)
    inside = [each for each in beside.parents if each.name.lower() in (IMAGES, "jpegimages")][:1]
    return [*(each.with_name("labels") / beside.relative_to(each) for each in inside), beside]


def _folders_around(place: Path) -> Iterator[Path]:
    """Up to the data set's own, and no further: another set's names would shift the classes."""
    folder = Path(os.path.abspath(place if place.is_dir() else place.parent))  # noqa: PTH100
    yield from (folder, folder / "labels")
    if re.fullmatch(_INNER_FOLDER, folder.name, re.IGNORECASE):
        yield from _folders_around(folder.parent)


def _is_caption(file: Path) -> bool:
    """Text beside a photo need not be its boxes."""
    return "labels" not in file.parts and not re.search(r"(?:\d[\s,;]+[.\d]+){2}", read_text(file))


def _rows(file: Path) -> list[_Row]:
    rows = []
    for line in map(str.strip, lines_of(read_text(file))):
        where = f"The row {line[:50]!r} of {file}"
        if not _ROW.fullmatch(line):
            raise InputError(f"{where} is not five or more numbers with spaces between them.", _FIX)
        category, *values = map(float, line.split())
        if not (category.is_integer() and 0 <= category < 1 << 20):
            raise InputError(f"{where} does not start with a class index.", _FIX)
        rows.append(_Row(int(category), values, where))
    return rows


def _are_poses(rows: Sequence[_Row], described: DataYaml | None, place: Path) -> bool:
    """Whether a long row is a box with keypoints, and not a polygon."""
    if described and described.kpt_shape:
        count = 4 + described.kpt_shape[0] * described.kpt_shape[1]
        if wrong := [row for row in rows if len(row.values) not in (4, count)]:
            raise InputError(
                f"{wrong[0].where} is no pose, which has {count} numbers after its class.",
                f"Correct kpt_shape in {described.file}, or remove it if the rows are polygons.",
            )
        return True
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or (length := lengths.pop()) < 6:
        return False
    # A keypoint's third number is its visibility. No polygon has a 2, or an odd count.
    flags = {flag for row in rows for flag in row.values[6::3]}
    if length % 3 == 1 and flags <= {0, 1, 2} and (length % 2 or 2 in flags):
        return True
    boxes = (row.values[:4] for row in rows)
    fitting = sum(max(abs(x - 0.5) + w / 2, abs(y - 0.5) + h / 2) <= 0.51 for x, y, w, h in boxes)
    if not described and length % 2 == 0 and 2 * fitting > len(rows):
        raise InputError(
            f"The rows in {place} could be polygons, or boxes with keypoints.",
            "Put a data.yaml there with the 'names', and for keypoints a line such as 'kpt_shape: [17, 2]'.",
        )
    return False


def _categories(
    used: Collection[int], described: DataYaml | None, folders: Sequence[Path], place: Path
) -> Categories:
    ignored, count = (described.ignore, described.nc) if described else ([], None)
    if described and (names := described.names):
        if count not in (None, len(names)):
            raise InputError(f"{described.file} has {len(names)} names, and nc: {count}.", "Make them agree.")
        by_id = dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))
        return Categories(by_id, used, ignored, described.file)
    if file := next(filter(os.path.isfile, (each / name for each in folders for name in _NAME_FILES)), None):
        # A blank line keeps its index, as it does in the tools that write the rows.
        lines = map(str.strip, read_text(file).splitlines())
        return Categories({key: name for key, name in enumerate(lines) if name}, used, ignored, file)
    return Categories(dict.fromkeys(range(count or max(used, default=0) + 1), ""), used, ignored, place)
