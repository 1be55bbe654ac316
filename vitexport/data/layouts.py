"""Where a data set keeps the images of each split: as YOLO's data.yaml says, or as its folders are named."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from vitexport.bundle import first_fault
from vitexport.data.folders import find_files, find_moved
from vitexport.data.lists import read_list
from vitexport.data.text import document_of, read_text
from vitexport.errors import InputError

Split = Literal["train", "val"]
IMAGES = "images"
SPLIT_FOLDERS = {"train": r"train(ing)?\d*", "val": r"val(id|idation)?\d*", "test": r"test(ing)?\d*"}
_LABEL_FOLDERS = ("masks", "labels", "annotations")
_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
_FIX = "Write it as Ultralytics does, with lines such as 'val: images/val' and 'names: [cat, dog]'."


class DataYaml(BaseModel):
    file: Path
    path: str = ""
    train: list[str] | str = ""
    val: list[str] | str = Field(default="", validation_alias=AliasChoices("val", "valid", "validation"))
    names: list[str] | dict[NonNegativeInt, str] = []
    nc: int | None = Field(default=None, ge=1, le=1 << 20)
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    ignore: list[str] = []

    @classmethod
    def read(cls, file: Path) -> "DataYaml":
        document = document_of(read_text(file), file, _FIX)
        if not isinstance(document, dict):
            raise InputError(f"{file} does not describe a data set.", _FIX)
        stated = {key: value for key, value in document.items() if value not in ("", "null", "~", None)}
        try:
            return cls.model_validate(stated | {"file": file})
        except ValidationError as error:
            raise InputError(f"{file} is wrong at {first_fault(error)}.", _FIX) from error

    def images(self, split: Split) -> list[Path]:
        entries = self.train if split == "train" else self.val
        if not entries:
            raise InputError(
                f"{self.file} has no {split} split.",
                f"Add a line such as '{split}: images/{split}', or name a folder of images in its place.",
            )
        found: list[Path] = []
        for entry in [entries] if isinstance(entries, str) else entries:
            place = self._locate(entry)
            found += find_files(place) if place.is_dir() else self._listed_in(place)
        return list(dict.fromkeys(found))

    def _locate(self, entry: str) -> Path:
        """`path` is often the trainer's own, and Roboflow's `../valid/images` lies beside the file."""
        here = self.file.parent
        root, name = (os.path.expanduser(each.replace("\\", "/")) for each in (self.path, entry))  # noqa: PTH111
        places = [here / root / name, *[Path(root, name)] * bool(root), here / name.removeprefix("../")]
        # One part alone, such as `images`, may hold the other splits too.
        if found := next(filter(os.path.exists, places), None) or find_moved(name, here, fewest_parts=2):
            return found
        raise InputError(
            f"{self.file} names {entry}, and {places[0]} does not exist.",
            "Set its 'path' to the data set's folder, and give each split's place inside that.",
        )

    def _listed_in(self, file: Path) -> Iterator[Path]:
        """CVAT's lists start from a folder above the data set, and others from another machine's root."""
        for path, _ in read_list(file):
            moved = None if os.path.exists(path) else find_moved(str(path), self.file.parent, fewest_parts=2)  # noqa: PTH110
            yield moved or path


def yaml_of(place: Path) -> Path | None:
    """The place itself, or the one in that folder."""
    files = [place] if place.suffix.lower() in (".yaml", ".yml") else []
    return next(filter(os.path.isfile, files + [place / name for name in _YAML_NAMES]), None)


def labels_beside(folder: Path) -> Path | None:
    """The folder of masks or label files, if there is one and also one of images."""
    found = (folder / name for name in _LABEL_FOLDERS if os.path.isdir(folder / IMAGES))  # noqa: PTH112 (it never raises)
    return next(filter(os.path.isdir, found), None)


def images_of_split(place: Path, split: Split) -> list[Path] | None:
    """None if the place has no splits."""
    if file := yaml_of(place):
        described = DataYaml.read(file)
        if described.train or described.val or file == place:
            return described.images(split)
    root = place.parent if place.name == IMAGES else place
    if labels_beside(root):
        folders = {each.name: each for each in sorted((root / IMAGES).glob("*/"))}
    elif any(map(labels_beside, place.glob("*/"))):
        folders = {each.parent.name: each for each in sorted(place.glob(f"*/{IMAGES}/"))}
    else:
        return None
    train, val, test = (
        [folder for name, folder in folders.items() if re.fullmatch(pattern, name, re.IGNORECASE)]
        for pattern in SPLIT_FOLDERS.values()
    )
    if not (train and (val or test)):
        return None
    return [path for folder in (train if split == "train" else val or test) for path in find_files(folder)]
