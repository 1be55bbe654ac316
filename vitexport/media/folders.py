"""Finding pictures in folders."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from vitexport.errors import InputError, first_line, warn
from vitexport.media import images

_MAX_NAMED = 5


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
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113
            yield path  # A broken link is for the reader to report. A pipe or a device would block it.


def warn_unreadable(causes: Sequence[str]) -> None:
    if causes:
        more = f" And {len(causes) - _MAX_NAMED} more." if len(causes) > _MAX_NAMED else ""
        warn(f"Unreadable pictures left out: {len(causes)}. {' '.join(causes[:_MAX_NAMED])}{more}")
