"""Writing a file or a folder so that a reader, or a crash, never meets half of it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from uuid import uuid4


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield where to write a file or folder. If the block ends well and wrote one, it becomes `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid4().hex[:8]}")
    scratch.mkdir()
    new, old = scratch / target.name, scratch / f"{target.name}.old"
    try:
        yield new
        if new.is_dir() and target.is_dir():
            target.rename(old)  # One rename cannot replace a folder that has files.
        if new.exists():
            new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def claim(wanted: Path) -> Path:
    """The first free one of out.mp4, out-2.mp4 and so on, made as an empty file so no other run gets it."""
    names = (wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}") for number in count(1))
    while True:
        try:
            (path := next(names)).touch(exist_ok=False)
        except FileExistsError:
            continue
        return path
