"""The pictures behind INT8: some to calibrate on, and others, never seen by it, to judge it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitexport import progress
from vitexport.bundle.reading import Pixels
from vitexport.bundle.records import Preprocessing
from vitexport.errors import InputError, warn
from vitexport.media.datasets import list_pictures
from vitexport.media.folders import find_files, warn_unreadable
from vitexport.media.images import read_image
from vitexport.media.preprocess import preprocess

BUILT_IN = "built-in"
MAX_PICTURES = 2000
_MAX_HELD_OUT = 300
_FEW = 32
_TOO_FEW_TO_SPLIT = 8
# Left, top and side of each view, as shares of the picture. The first is the whole picture.
_VIEWS = ((0, 0, 1), (0.2, 0.2, 0.6), (0, 0, 0.7), (0.3, 0.3, 0.7), (0.4, 0, 0.6), (0, 0.4, 0.6))


@dataclass(frozen=True)
class Inputs:
    """Preprocessed batches, read from disk on every pass so that memory stays flat. The last may be short."""

    paths: Sequence[Path]
    preprocessing: Preprocessing
    views: int = 1
    batch: int = 1

    def __len__(self) -> int:
        return math.ceil(len(self.paths) * self.views / self.batch)

    def __iter__(self) -> Iterator[Pixels]:
        # View by view, so that the first few inputs are all different pictures.
        views = [(path, view) for view in range(self.views) for path in self.paths]
        for start in range(0, len(views), self.batch):
            pictures = (_view(read_image(path), view) for path, view in views[start : start + self.batch])
            yield np.stack([preprocess(picture, self.preprocessing) for picture in pictures])

    def halves(self) -> tuple["Inputs", "Inputs"]:
        """With no picture in both, unless there is only one."""
        return replace(self, paths=self.paths[::2]), replace(self, paths=self.paths[1::2] or self.paths)


@dataclass(frozen=True)
class CalibrationData:
    source: str
    sha256: str
    calibration: Inputs
    held_out: Inputs

    @property
    def is_built_in(self) -> bool:
        return self.source == BUILT_IN


def built_in_photos() -> list[Path]:
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "calibration", package.parent / "calibration"
    return find_files(in_wheel if in_wheel.is_dir() else in_checkout)


def calibration_data(folder: Path | None, preprocessing: Preprocessing, batch: int = 1) -> CalibrationData:
    """`folder` may also be a list file."""
    pictures = _distinct([each.path for each in list_pictures(folder)] if folder else built_in_photos())
    if not pictures:
        raise InputError(
            f"None of the pictures in {folder} can be read.", "Name a folder of JPEG or PNG files."
        )
    digest = hashlib.sha256("".join(pictures).encode()).hexdigest()
    calibration = list(pictures.values())
    if len(calibration) < _TOO_FEW_TO_SPLIT:
        held_out = [path for key, path in _distinct(built_in_photos()).items() if key not in pictures]
    else:
        count = min(len(calibration) // 4, _MAX_HELD_OUT)
        held_out, calibration = calibration[:count], calibration[count:]

    if folder and len(pictures) < _TOO_FEW_TO_SPLIT:
        warn(
            f"Too few pictures in {folder} to hold any out: {len(pictures)}. All calibrate, and the built-in "
            "photos judge the result. 100 or more are better."
        )
    elif folder and len(pictures) < _FEW:
        warn(f"There are only {len(pictures)} different pictures in {folder}. 100 or more are better.")
    return CalibrationData(
        source=str(folder.absolute()) if folder else BUILT_IN,
        sha256=digest,
        calibration=_padded(calibration, preprocessing, 48, batch),
        held_out=_padded(held_out, preprocessing, 18, batch),
    )


def _distinct(paths: list[Path]) -> dict[str, Path]:
    """Readable pictures in the order of their pixels' hashes.

    That shuffles them in a way that names cannot change, and keeps a copy of a calibration picture
    from being held out.
    """
    if len(paths) > MAX_PICTURES:
        warn(f"Of {len(paths):,} pictures, {MAX_PICTURES:,} are used, spread evenly over the folder.")
        paths = [paths[index * len(paths) // MAX_PICTURES] for index in range(MAX_PICTURES)]
    found, blank, unreadable = {}, set(), []
    for path in progress.track(paths, "Reading pictures"):
        try:
            image = read_image(path)
        except InputError as error:
            unreadable.append(error.cause)
            continue
        found[key := hashlib.sha256(image.tobytes()).hexdigest()] = path
        if image.getcolors(1):
            blank.add(key)
    warn_unreadable(unreadable)
    # All tokens of a blank picture are alike, so they would sway the search as no real one does.
    if 0 < len(blank) < len(found) / 2:
        warn(f"Pictures of one flat colour left out: {len(blank)}.")
        found = {key: path for key, path in found.items() if key not in blank}
    return dict(sorted(found.items()))


def _padded(paths: list[Path], preprocessing: Preprocessing, wanted: int, batch: int) -> Inputs:
    """Few pictures are stretched with crops and mirror images."""
    return Inputs(paths, preprocessing, min(math.ceil(wanted / len(paths)), len(_VIEWS)), batch)


def _view(image: Image.Image, index: int) -> Image.Image:
    left, top, side = _VIEWS[index]
    x, y = int(left * image.width), int(top * image.height)
    image = image.crop((x, y, x + math.ceil(side * image.width), y + math.ceil(side * image.height)))
    return ImageOps.mirror(image) if index % 2 else image
