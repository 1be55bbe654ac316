"""Finding images and videos in folders, and reading those that can be read."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from vitexport.errors import InputError, first_line, warn
from vitexport.media.kinds import Kind, kind_of
from vitexport.media.output_file import is_own

T = TypeVar("T")
R = TypeVar("R")

ALL_KINDS: tuple[Kind, ...] = ("image", "video")
"""Without playlists, whose segments lie in the same folder."""
_MAX_NAMED = 5


class AnnotationError(InputError):
    """An image's labels do not fit it. The others' may be wrong unnoticed, so it is not merely left out."""


def find_files(folder: Path, kinds: tuple[Kind, ...] = ("image",)) -> list[Path]:
    """Matching files at any depth, in order. Hidden files, such as macOS's `._x.jpg`, are passed over."""
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}.", "Name a folder of images.")
    found = {path: kind_of(path) for path in _walk(folder, frozenset())}
    own = {path for path, kind in found.items() if kind and is_own(path)}
    # Results are no inputs, unless they are all that there is.
    files = _of_kinds({path: kind for path, kind in found.items() if path not in own}, kinds)
    files = files or _of_kinds(found, kinds)
    if not files:
        what, formats = ("images or videos", ", PNG or MP4") if "video" in kinds else ("images", " or PNG")
        raise InputError(f"There are no {what} in {folder}.", f"Name a folder with JPEG{formats} files.")
    return files


def _of_kinds(found: dict[Path, Kind | None], kinds: tuple[Kind, ...]) -> list[Path]:
    """Beside images, a .npy file is more likely their embeddings or labels."""
    files = [path for path, kind in found.items() if kind in kinds]
    return files or [path for path, kind in found.items() if kind == "array"]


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


def find_moved(name: str, folder: Path, fewest_parts: int = 1) -> Path | None:
    """For a path that may be another machine's: the longest end of it that is in the folder."""
    parts = Path(name.replace("\\", "/")).parts
    ends = (parts[start:] for start in range(max(len(parts) - fewest_parts, 0) + 1))
    return next(filter(os.path.exists, (folder.joinpath(*end) for end in ends)), None)


def readable(items: Iterable[T], read: Callable[[T], R]) -> Iterator[tuple[T, R]]:
    """Each with what was read. The rest are named at the end, or are an error if they are all."""
    causes, any_read = [], False
    for item in items:
        try:
            result = read(item)
        except AnnotationError:
            raise
        except InputError as error:
            causes.append(str(error))
            continue
        any_read = True
        yield item, result
    if not any_read:
        raise InputError(
            f"None of the files can be read. {causes[0]}",
            "Name a folder of JPEG, PNG or MP4 files. A list's paths are relative to the list.",
        )
    if causes:
        more = f" And {len(causes) - _MAX_NAMED} more." if len(causes) > _MAX_NAMED else ""
        warn(f"Unreadable files left out: {len(causes)}. {' '.join(causes[:_MAX_NAMED])}{more}")
