"""A name for a new file that no other run, however close in time, can also get."""

from itertools import count
from pathlib import Path


def claim(wanted: Path) -> Path:
    """The first of out.mp4, out-2.mp4 and so on that is free, made as an empty file."""
    names = (wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}") for number in count(1))
    while True:
        try:
            (path := next(names)).touch(exist_ok=False)
        except FileExistsError:
            continue
        return path
