"""Replacing several files of a folder as one step.

A writer fills `.staging`, and renaming that to `.commit` is the moment of change. The files are then
moved into place. If the writer dies before the rename nothing has changed; if it dies after, the next
reader or writer finishes the moves.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vitexport.names import MANIFEST

STAGING = ".staging"
COMMIT = ".commit"
_DELETIONS = "deletions.txt"
_INSIDE = re.compile(r"(engines/)?\w[\w.-]*")
"""A commit may have come with a copied folder, so nothing that it names may lie elsewhere."""


@contextmanager
def lock(folder: Path) -> Iterator[bool]:
    """Yield whether we are the only writer. The folder itself is locked, so a kill leaves no trace."""
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        alone = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            alone = False
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield alone
    finally:
        os.close(descriptor)


def commit(folder: Path, deletions: Iterable[str]) -> None:
    staging = folder / STAGING
    (staging / _DELETIONS).write_text("\n".join(deletions), encoding="utf-8")
    for file in staging.rglob("*"):
        if file.is_file():
            # A board loses power without warning: the data must be on disk before the rename is.
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
    staging.rename(folder / COMMIT)
    finish(folder)


def finish(folder: Path) -> None:
    """Carry out a pending commit. The caller holds the lock. It is safe to interrupt and repeat."""
    pending = folder / COMMIT
    if not pending.is_dir():
        return
    deletions = pending / _DELETIONS
    if deletions.exists():
        for name in filter(_INSIDE.fullmatch, deletions.read_text(encoding="utf-8").splitlines()):
            (folder / name).unlink(missing_ok=True)
        deletions.unlink()
    names = (each.relative_to(pending).as_posix() for each in pending.rglob("*") if each.is_file())
    for name in sorted(filter(_INSIDE.fullmatch, names), key=lambda name: name == MANIFEST):
        (folder / name).parent.mkdir(exist_ok=True)
        (pending / name).replace(folder / name)
    shutil.rmtree(pending)


def settle(folder: Path) -> None:
    """For readers: wait for a commit in progress, or finish one whose writer died."""
    while (folder / COMMIT).is_dir():
        with lock(folder) as alone:
            if alone:
                finish(folder)
                return
        time.sleep(0.05)
