"""Images or videos, with their classes, boxes or masks, from whichever form a data set has."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitexport.bundle import Manifest, Size
from vitexport.data import coco, yolo
from vitexport.data.folders import ALL_KINDS, find_files
from vitexport.data.layouts import IMAGES, Split, images_of_split, labels_beside, yaml_of
from vitexport.data.lists import Listed, read_list
from vitexport.data.masks import MaskFile, find_masks
from vitexport.data.text import plain_name
from vitexport.errors import InputError, opt, warn
from vitexport.extras import require
from vitexport.media.video.reading import is_video
from vitexport.tasks import task_of


@dataclass(frozen=True)
class Sample:
    path: Path
    label: int | None
    objects: coco.Objects | yolo.Objects | None = None
    mask: MaskFile | None = None

    def truth(self, size: Size) -> Any:
        """What it is labelled with, if anything. `size` is its upright image's."""
        annotation = self.mask or self.objects
        return annotation.read(size) if annotation else self.label


def list_images(place: Path, for_clips: bool = False, *, split: Split = "train") -> list[Listed]:
    """Videos too. Of a folder that has both, a model gets the kind that it takes.

    Of a data set with splits it gives the training images, so that none is calibrated on and then measured.
    """
    if place.is_file() and is_video(place):
        return [Listed(place, None)]
    if coco.is_coco(place):
        return [Listed(path, None) for path in coco.list_images(place)]
    if paths := images_of_split(place, split):
        return [Listed(path, None) for path in paths]
    if place.is_file():
        return read_list(place)
    if labels_beside(place):
        place /= IMAGES
    paths = find_files(place, ALL_KINDS)
    fitting = [path for path in paths if is_video(path) == for_clips]
    return [
        Listed(path, path.relative_to(place).parts[0] if path.parent != place else None)
        for path in fitting or paths
    ]


def read_dataset(place: Path, manifest: Manifest, *, split: Split = "val") -> list[Sample]:
    """A class is named by WordNet id, label or index. Labels that the task has no use for are ignored."""
    truth = task_of(manifest).truth
    if truth in ("boxes", "instances", "keypoints") and coco.is_coco(place):
        require("pycocotools", extra="coco")
        return [Sample(each.image, None, each) for each in coco.read_objects(place, manifest)]
    listed = list_images(place, bool(manifest.preprocessing.frames), split=split)
    paths = [image.path for image in listed]
    if truth == "boxes" and (objects := yolo.read_objects(place, paths, manifest, split)):
        require("pycocotools", extra="coco")
        return [Sample(path, None, each) for path, each in zip(paths, objects, strict=True)]
    if truth in ("instances", "keypoints") and (yaml_of(place) or labels_beside(place)):
        warn(f"The labels in {place} are not read: a model of {truth} is measured only against COCO's JSON.")
    if truth == "masks" and (masks := find_masks(place, paths)):
        first = manifest.postprocessing.first_label if manifest.postprocessing else 0
        classes = len(manifest.class_names)
        return [Sample(path, None, mask=MaskFile(mask, classes, first)) for path, mask in masks.items()]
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
