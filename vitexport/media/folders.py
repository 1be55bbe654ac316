"""Finding pictures in folders, and their classes from the folders' names."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vitexport.bundle.records import Manifest
from vitexport.errors import InputError, first_line, warn
from vitexport.media import images

_MAX_NAMED = 5


@dataclass(frozen=True)
class Sample:
    path: Path
    label: int | None


def find_files(folder: Path, suffixes: Collection[str] = images.SUFFIXES) -> list[Path]:
    """Matching files at any depth, in order. Hidden files, such as macOS's `._x.jpg`, are passed over."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}.", "Name a folder of pictures.")
    files = [path for path in _walk(folder, frozenset()) if path.suffix.lower() in suffixes]
    if not files:
        raise InputError(f"There are no pictures in {folder}.", "Name a folder with JPEG or PNG files.")
    return files


def _walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # Links are followed, but not in circles.
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        warn(f"Passed over {folder}, which cannot be listed: {first_line(error)}.")
        return
    for path in paths:
        if path.name.startswith((".", "__MACOSX", "@eaDir")):
            continue
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on what it may not look at)
            yield from _walk(path, above | {real})
        else:
            yield path


def read_dataset(folder: Path, manifest: Manifest) -> list[Sample]:
    """A flat folder has no labels. Sub-folders are classes, by WordNet id, label or index."""
    files = find_files(folder)
    names = [path.relative_to(folder).parts[0] if path.parent != folder else None for path in files]
    if not any(names):
        return [Sample(path, None) for path in files]
    if None in names:
        raise InputError(
            f"{files[names.index(None)]} lies beside the class folders, so it has no class.",
            "Move it into one of them, or out of the data folder.",
        )
    classes = _classes_by_name(manifest)
    labels = {name: _find_class(folder / name, classes) for name in dict.fromkeys(names) if name}
    return [Sample(path, labels[name]) for path, name in zip(files, names, strict=True) if name]


def _classes_by_name(manifest: Manifest) -> dict[str, list[int]]:
    """Whole labels and ids win over the synonyms inside labels."""
    labels = list(enumerate(manifest.labels or ()))
    synonyms = [(index, name) for index, label in labels for name in label.split(",")]
    classes = {str(index): [index] for index in range(manifest.classes)}
    for names in (synonyms, labels, list(enumerate(manifest.class_ids or ()))):
        found: dict[str, list[int]] = {}
        for index, name in names:
            found.setdefault(_plain(name), []).append(index)
        classes |= found
    return classes


def _find_class(folder: Path, classes: dict[str, list[int]]) -> int:
    name = _plain(folder.name)
    matches = sorted(set(classes.get(name) or classes.get(name.lstrip("0") or "0") or ()))
    if len(matches) != 1:
        problem = f"fits classes {' and '.join(map(str, matches))}" if matches else "fits none of the classes"
        raise InputError(
            f"The folder name {folder.name!r} in {folder.parent} {problem}.",
            "Name each class folder by its WordNet id, label or index, or use one flat folder.",
        )
    return matches[0]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def warn_unreadable(causes: Sequence[str]) -> None:
    if causes:
        more = f" And {len(causes) - _MAX_NAMED} more." if len(causes) > _MAX_NAMED else ""
        warn(f"Unreadable pictures left out: {len(causes)}. {' '.join(causes[:_MAX_NAMED])}{more}")
