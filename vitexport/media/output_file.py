"""A file that grows during a run. However the run ends, neither it nor an earlier file is lost."""

from contextlib import suppress
from io import FileIO
from pathlib import Path

from vitexport.bundle.atomic import claim
from vitexport.errors import unwritable, warn
from vitexport.media.authorship import in_the_way, is_free


class OutputFile:
    """It has a visible name from the start, since nothing can be renamed after a kill.

    That is the target's, or if it is taken NAME-2, and then only a whole run replaces the earlier file.
    """

    def __init__(self, target: Path, option: str, overwrite: bool, *, takes_empty: bool = False) -> None:
        """`option` is the one that names it. An empty file may be another run's, which has just begun."""
        self._target, self._overwrite = target, overwrite
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_held = takes_empty and target.is_file() and not target.stat().st_size
            self.path = target if is_held else claim(target)
        except OSError as error:
            raise unwritable(target, error, option) from error

    def settle(self, *, has_results: bool, is_whole: bool) -> None:
        if not has_results:
            self.path.unlink(missing_ok=True)
        elif self.path == self._target:
            return
        elif not is_whole:
            outcome = f"{self._target} is left as it was. Its results are in {self.path}."
            warn(f"This run was not whole, so {outcome}")
        elif self._overwrite or is_free(self._target):
            self.path.replace(self._target)
        else:
            raise in_the_way(self._target, f" This run's results are in {self.path}.")


def append(file: FileIO, record: bytes) -> None:
    """All of it or none, also on a full disk. Nothing waits in a buffer, where a kill would lose it."""
    start, rest = file.seek(0, 2), memoryview(record)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        with suppress(OSError):
            file.truncate(start)
        raise
