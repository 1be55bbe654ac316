"""Images or videos to check on, with their classes, boxes or masks: a folder, a list or COCO's JSON."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vitexport.bundle import Manifest, Size
from vitexport.data.annotations import IMAGES, MaskFile, Objects, find_masks, masks_beside, read_coco
from vitexport.data.folders import ALL_KINDS, find_files
from vitexport.data.text import DELIMITERS, column_name, lines_of, plain_name, read_text, rows_of
from vitexport.errors import InputError, opt
from vitexport.extras import require
from vitexport.media.kinds import kind_by_name, kind_of
from vitexport.media.video.reading import is_video
from vitexport.tasks import task_of

_CLASS_COLUMNS = (
    *("label", "class", "class name", "category", "target"),
    *("class id", "label id", "category id", "wnid", "synset"),
)
_NOT_CLASSES = ("", "id", "index", "fold", "split", "set", "subset", "width", "height")
_PATH_AND_CLASS = re.compile(r'"?(.+?\.\w{2,5})"?\s+(?!.*\.[a-zA-Z]\w{1,4}"?$)"?(.+?)"?')
"""Parted by spaces, which either may hold. What ends in a suffix is all path."""
_FIX = "Under at most one header, write each row as a path with its suffix, and any class: dogs/1.jpg,207"


class Listed(NamedTuple):
    path: Path
    class_name: str | None


@dataclass(frozen=True)
class Sample:
    path: Path
    label: int | None
    objects: Objects | None = None
    mask: MaskFile | None = None

    def truth(self, size: Size) -> Any:
        """What it is labelled with, if anything. `size` is its image's."""
        return self.mask.read(size) if self.mask else self.label if self.objects is None else self.objects


def list_images(place: Path, for_clips: bool = False) -> list[Listed]:
    """Videos too. Of a folder that has both, a model gets the kind that it takes."""
    if place.is_file():
        return _read_list(place)
    if masks_beside(place):
        place /= IMAGES
    paths = find_files(place, ALL_KINDS)
    fitting = [path for path in paths if is_video(path) == for_clips]
    return [
        Listed(path, path.relative_to(place).parts[0] if path.parent != place else None)
        for path in fitting or paths
    ]


def read_dataset(place: Path, manifest: Manifest) -> list[Sample]:
    """A class is named by WordNet id, label or index. Labels that the task has no use for are ignored."""
    truth = task_of(manifest).truth
    if truth == "boxes" and place.suffix.lower() == ".json":
        require("pycocotools", extra="coco")
        found = read_coco(place, manifest.class_names, has_names=manifest.labels is not None)
        return [Sample(path, None, objects) for path, objects in found]
    if truth == "masks" and (masks := find_masks(place)):
        first = manifest.postprocessing.first_label if manifest.postprocessing else 0
        classes = len(manifest.class_names)
        return [Sample(path, None, mask=MaskFile(mask, classes, first)) for path, mask in masks.items()]
    listed = list_images(place, bool(manifest.preprocessing.frames))
    names = [image.class_name for image in listed]
    if truth == "groups" and None not in names:
        groups = {name: index for index, name in enumerate(dict.fromkeys(names))}
        return [Sample(image.path, groups[image.class_name]) for image in listed]
    if truth != "classes" or not any(names):
        return [Sample(image.path, None) for image in listed]
    if None in names:
        path = listed[names.index(None)].path
        if place.is_file():
            raise InputError(
                f"{path} has no class in {place}, and others have.", "Give every row a class, or none."
            )
        raise InputError(
            f"{path} lies beside the class folders, so it has no class.",
            "Move it into one of them, or out of the data folder.",
        )
    known = _classes_by_name(manifest)
    labels = {name: _find_class(name, known, place, manifest) for name in dict.fromkeys(names) if name}
    return [Sample(image.path, labels[str(image.class_name)]) for image in listed]


def _classes_by_name(manifest: Manifest) -> dict[str, list[int]]:
    """Whole labels and ids win over the synonyms inside labels."""
    labels = list(enumerate(manifest.labels or ()))
    synonyms = [(index, name) for index, label in labels for name in label.split(",")]
    classes = {str(index): [index] for index in range(manifest.output_size)}
    for names in (synonyms, labels, list(enumerate(manifest.class_ids or ()))):
        found: dict[str, list[int]] = {}
        for index, name in names:
            found.setdefault(plain_name(name), []).append(index)
        classes |= found
    return classes


def _find_class(name: str, classes: dict[str, list[int]], place: Path, manifest: Manifest) -> int:
    plain = plain_name(name)
    as_index = plain.removesuffix(".0").lstrip("0") or "0"
    matches = sorted(set(classes.get(plain) or classes.get(as_index) or ()))
    if len(matches) == 1:
        return matches[0]
    problem = f"classes {' and '.join(map(str, matches))}" if matches else "none of the model's classes"
    indices = f"index from 0 to {manifest.output_size - 1}"
    raise InputError(
        f"The class name {name!r} in {place} fits {problem}.",
        f"Name each class by its WordNet id, its label (such as {manifest.labels[0]!r}) or its {indices}."
        if manifest.labels
        else "This bundle has no labels: "
        f"export with {opt.labels('FILE')}, or name each class by its {indices}.",
    )


def _read_list(file: Path) -> list[Listed]:
    """Paths are relative to the list's folder, or else to the current one."""
    if file.suffix.lower() == ".json" or kind_of(file) in ("image", "video", "array"):
        raise InputError(f"{file} is not a list of images.", "Name a folder, or a text or CSV file of paths.")
    rows = _rows(lines_of(read_text(file)), file)
    header = rows.pop(0) if rows and _path_column(rows[0], file) is None else []
    if not rows:
        raise InputError(f"{file} lists no images.", _FIX)
    at = _path_column(rows[0], file) or 0
    class_at = _class_column(header, at, file) if header[1:] else at - 1 if at else 1
    listed = []
    for row in rows:
        if _path_column(row[at : at + 1], file) is None:
            raise InputError(f"This row of {file} names no image: {','.join(row):.80}.", _FIX)
        name = row[class_at] if class_at is not None and class_at < len(row) else None
        listed.append(Listed(_locate(row[at], file), name or None))
    return listed


def _rows(lines: list[str], file: Path) -> list[list[str]]:
    """A path may hold commas too, so a row of a table has a path in one cell, and is no path itself."""
    start = lines[:2]
    if start and not os.path.exists(_locate(start[-1], file)):  # noqa: PTH110 (it never raises)
        for delimiter in DELIMITERS:
            has_path = _path_column(rows_of(start, delimiter)[-1], file) is not None
            if has_path and all(delimiter in line for line in start):
                return rows_of(lines, delimiter)
    return [_parted_by_spaces(line, file) for line in lines]


def _parted_by_spaces(line: str, file: Path) -> list[str]:
    """Where the path has no suffix, it ends where it names a file."""
    if pair := _PATH_AND_CLASS.fullmatch(line):
        return list(pair.groups())
    gaps = re.finditer(r"\s+", line)
    rows = [[line.strip('"')], *([line[: gap.start()], line[gap.end() :]] for gap in gaps)]
    return next((row for row in rows if _path_column(row[:1], file) == 0), rows[0])


def _path_column(row: list[str], file: Path) -> int | None:
    """By its name, so that a missing file is reported, or else by what is in the file."""
    are_paths = (kind_by_name(cell) or (cell and kind_of(_locate(cell, file))) for cell in row)
    return next((at for at, is_path in enumerate(are_paths) if is_path), None)


def _class_column(header: list[str], path_at: int, file: Path) -> int | None:
    titles = list(map(column_name, header))
    named = [titles.index(title) for title in _CLASS_COLUMNS if title in titles]
    others = [at for at, title in enumerate(titles) if at != path_at and title not in _NOT_CLASSES]
    if len(others) > 1 and not named:
        raise InputError(
            f"The header of {file} does not say which column is the class.", "Name that column 'label'."
        )
    return next(iter(named or others), None)


def _locate(name: str, file: Path) -> Path:
    spellings = dict.fromkeys((name, name.replace("\\", "/")))
    places = [base / os.path.expanduser(each) for base in (file.parent, Path()) for each in spellings]  # noqa: PTH111
    return next(filter(os.path.exists, places), places[0])
