"""The images or videos behind INT8: some to calibrate on, and others, never seen by it, to judge it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vitexport import progress
from vitexport.bundle import Pixels, Preprocessing
from vitexport.data.datasets import list_images
from vitexport.data.fingerprints import Seen, fingerprint, is_flat
from vitexport.data.folders import find_files, readable
from vitexport.errors import InputError, warn
from vitexport.media.bands import Picture
from vitexport.media.clips import panned
from vitexport.media.images import built_in_folder
from vitexport.media.preprocess import sample_of
from vitexport.media.sources import read_clip
from vitexport.media.video.reading import is_video
from vitexport.names import BUILT_IN

_MAX_HELD_OUT = 300
_FEW = 32
_TOO_FEW_TO_SPLIT = 8
BETTER_CALIBRATION = (
    "Calibrate on 100 or more different images with real content, like those that the model will see."
)
# Left, top and side of each view, as fractions of the image. The first is the whole image.
_VIEWS = ((0, 0, 1), (0.2, 0.2, 0.6), (0, 0, 0.7), (0.3, 0.3, 0.7), (0.4, 0, 0.6), (0, 0.4, 0.6))


@dataclass(frozen=True)
class _Amounts:
    most: int
    most_calibrating: int
    fewest_calibrating: int
    """With fewer files than this or `fewest_held_out`, each file gives several samples."""
    fewest_held_out: int
    with_more_views: int


_IMAGES = _Amounts(2000, 2000, 48, 18, 400)
_LARGE = _Amounts(400, 48, 16, 12, 48)


@dataclass(frozen=True)
class Inputs:
    """Preprocessed batches, read from disk on every pass so that memory stays flat. The last may be short."""

    paths: Sequence[Path]
    preprocessing: Preprocessing
    views: int = 1
    batch: int = 1
    first_view: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.paths) * (self.views - self.first_view) / self.batch)

    def __iter__(self) -> Iterator[Pixels]:
        # View by view, so that the first few inputs are all different images.
        views = [(path, view) for view in range(self.first_view, self.views) for path in self.paths]
        for start in range(0, len(views), self.batch):
            yield np.stack([self._sample(path, view) for path, view in views[start : start + self.batch]])

    def _sample(self, path: Path, view: int) -> Pixels:
        preprocessing = self.preprocessing
        if is_video(path):
            frames = [_view(each, view) for each in read_clip(path, preprocessing, (view + 0.5) / self.views)]
        else:
            image = _view(read_clip(path, preprocessing)[0], view)
            frames = panned(image, preprocessing.frames) if preprocessing.frames else [image]
        return sample_of(frames, preprocessing)

    def with_more_views(self) -> "Inputs":
        wanted = (_LARGE if self.preprocessing.is_large else _IMAGES).with_more_views
        return replace(self, views=max(self.views, min(wanted // len(self.paths), len(_VIEWS))))

    def beyond(self, views: int) -> "Inputs":
        """Without what so many views hold too. A video's clips are spread anew for each number of views."""
        return self if any(map(is_video, self.paths)) else replace(self, first_view=views)

    def split(self) -> tuple["Inputs", "Inputs"]:
        """In two, with no image in both, unless there is only one."""
        return replace(self, paths=self.paths[::2]), replace(self, paths=self.paths[1::2] or self.paths)


@dataclass(frozen=True)
class CalibrationData:
    source: str
    sha256: str
    calibration: Inputs
    held_out: Inputs
    fingerprints: tuple[str, ...]
    """Of both."""
    are_nearly_the_same: bool
    """To the eye. Only the model can say whether what differs matters."""
    different_held_out: int
    """How many are not nearly the same as a calibration image or as one another."""
    built_in_added: int = 0

    @property
    def is_built_in(self) -> bool:
        return self.source == BUILT_IN

    def widened(self) -> "CalibrationData":
        """With a third of the built-in photos, whose activations widen the ranges."""
        added = built_in_photos()[::3]
        calibration = replace(self.calibration, paths=[*self.calibration.paths, *added])
        return replace(self, calibration=calibration, built_in_added=len(added))


class _File(NamedTuple):
    sha256: str
    """Of its pixels, or its middle frame's."""
    path: Path
    fingerprint: str
    is_flat: bool


def built_in_photos() -> list[Path]:
    return find_files(built_in_folder())


def stored_photos(preprocessing: Preprocessing) -> list[Path]:
    """What a bundle keeps for checks. A clip is as large as many images, so there are half as many."""
    photos = built_in_photos()
    return photos[1::2] if preprocessing.frames else photos


def stored_inputs(preprocessing: Preprocessing, batch: int = 1) -> Inputs:
    return Inputs(stored_photos(preprocessing), preprocessing, batch=batch)


def calibration_data(folder: Path | None, preprocessing: Preprocessing, batch: int = 1) -> CalibrationData:
    """`folder` may also be a list file."""
    amounts = _LARGE if preprocessing.is_large else _IMAGES
    paths = _listed(folder, preprocessing)
    noun = _noun(paths)
    read = _without_flat(_read(paths, preprocessing), folder, noun)
    digest = hashlib.sha256("".join(dict.fromkeys(each.sha256 for each in read)).encode()).hexdigest()
    found = list({each.fingerprint: each for each in read}.values())
    _note_copies(len(read), len(found), folder, noun)
    if len(found) < _TOO_FEW_TO_SPLIT:
        calibration, known = found, Seen(each.fingerprint for each in found)
        held_out = [each for each in _read(built_in_photos(), preprocessing) if each.fingerprint not in known]
    else:
        count = min(len(found) // 4, _MAX_HELD_OUT)
        held_out, calibration = found[:count], found[count:][: amounts.most_calibrating]
    seen = Seen()
    different = sum(seen.add(each.fingerprint) for each in calibration)
    different_held_out = sum(seen.add(each.fingerprint) for each in held_out)

    if folder and len(found) < _TOO_FEW_TO_SPLIT:
        warn(
            f"Too few {noun} in {folder} to hold any out: {len(found)}. All calibrate, and the built-in "
            "photos judge the result. 100 or more are better."
        )
    elif folder and len(found) < _FEW:
        warn(f"There are only {len(found)} different {noun} in {folder}. 100 or more are better.")
    return CalibrationData(
        source=str(folder.absolute()) if folder else BUILT_IN,
        sha256=digest,
        calibration=_padded(calibration, preprocessing, amounts.fewest_calibrating, batch),
        held_out=_padded(held_out, preprocessing, amounts.fewest_held_out, batch),
        fingerprints=tuple(each.fingerprint for each in (*calibration, *held_out)),
        are_nearly_the_same=different < min(len(calibration) / 2, _TOO_FEW_TO_SPLIT),
        different_held_out=different_held_out,
    )


def fingerprints_in(folder: Path | None, preprocessing: Preprocessing) -> list[str]:
    return [each.fingerprint for each in _read(_listed(folder, preprocessing), preprocessing)]


def _listed(folder: Path | None, preprocessing: Preprocessing) -> list[Path]:
    for_clips = bool(preprocessing.frames)
    paths = [each.path for each in list_images(folder, for_clips)] if folder else built_in_photos()
    most = (_LARGE if preprocessing.is_large else _IMAGES).most
    if len(paths) <= most:
        return paths
    warn(f"Of {len(paths):,} {_noun(paths)}, {most:,} are used, spread evenly over the folder.")
    return [paths[index * len(paths) // most] for index in range(most)]


def _noun(paths: list[Path]) -> str:
    return "videos" if any(map(is_video, paths)) else "images"


def _read(paths: list[Path], preprocessing: Preprocessing) -> list[_File]:
    """The readable ones, in the order of their pixels' hashes: a shuffle that names cannot change."""
    one_frame = preprocessing.model_copy(update={"frames": None})

    def describe(path: Path) -> _File:
        clip = read_clip(path, preprocessing)
        # An image is held for a whole clip, and is its own middle.
        moves = len(clip) > 1 and is_video(path)
        middle, *ends = (read_clip(path, one_frame)[0], clip[0], clip[-1]) if moves else clip[:1]
        flat = all(map(is_flat, (middle, *ends)))
        return _File(hashlib.sha256(middle.tobytes()).hexdigest(), path, fingerprint(clip), flat)

    tracked = progress.track(paths, "Reading the calibration files")
    return sorted(each for _, each in readable(tracked, describe))


def _without_flat(files: list[_File], folder: Path | None, noun: str) -> list[_File]:
    """All tokens of a flat image are alike, so they would sway the search as no real one does."""
    kept, flat = [each for each in files if not each.is_flat], [each.path for each in files if each.is_flat]
    if len(kept) < min(len(flat), _FEW):
        raise InputError(
            f"The calibration {noun} are no evidence: {len(flat)} of the {len(files)} in {folder} are blank "
            f"or nearly flat, such as {flat[0].name}.",
            BETTER_CALIBRATION,
        )
    if flat:
        warn(f"Images of nearly one flat colour left out: {len(flat)}, such as {flat[0].name}.")
    return kept


def _note_copies(files: int, different: int, folder: Path | None, noun: str) -> None:
    if different < min(files / 2, _TOO_FEW_TO_SPLIT):
        raise InputError(
            f"The calibration {noun} are no evidence: the {files} in {folder} are copies of one another, "
            f"and count as {different}.",
            BETTER_CALIBRATION,
        )
    if different < files:
        warn(f"Copies of other calibration {noun} left out: {files - different}.")


def _padded(files: list[_File], preprocessing: Preprocessing, wanted: int, batch: int) -> Inputs:
    """Few images are stretched with crops and mirror images, and few videos also with more clips."""
    paths = [each.path for each in files]
    views = math.ceil(wanted / len(paths))
    views = views if any(map(is_video, paths)) else min(views, len(_VIEWS))
    return Inputs(paths, preprocessing, views, batch)


def _view(image: Picture, index: int) -> Picture:
    left, top, side = _VIEWS[index % len(_VIEWS)]
    x, y = int(left * image.width), int(top * image.height)
    image = image.crop((x, y, x + math.ceil(side * image.width), y + math.ceil(side * image.height)))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if index % 2 else image
