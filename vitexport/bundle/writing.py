"""Changing a bundle: everything is staged and checked first, then committed as one step."""

import json
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitexport.bundle import journal
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import FASTEST, MANIFEST, Precision
from vitexport.bundle.reading import Bundle, StrPath, bundle_folder, open_bundle, sha256
from vitexport.bundle.records import Check, File, Record, Step
from vitexport.bundle.variants import ALL_PARTS, FP32, OWN_FILES, weights_name
from vitexport.errors import DISK_FULL, GateError, InputError, MachineError, first_line, warn

_log = logging.getLogger(__name__)


@dataclass
class Draft(Bundle):
    """A bundle as it will be: staged files hide the ones they are to replace."""

    _last_done: float = field(default_factory=time.monotonic, repr=False, compare=False)

    def stage(self, name: str) -> Path:
        """Where to write the new version of a file."""
        path = self.path / journal.STAGING / name
        path.parent.mkdir(exist_ok=True)
        return path

    def write_json(self, name: str, record: Record) -> None:
        self.stage(name).write_text(record.model_dump_json(indent=1) + "\n", encoding="utf-8")

    def is_staged(self, name: str) -> bool:
        return (self.path / journal.STAGING / name).exists()

    def locate(self, name: str) -> Path:
        return self.stage(name) if self.is_staged(name) else self.path / name

    def update(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def add_step(self, step: Step) -> None:
        self.manifest = self.manifest.after(step)

    def keep_float(self, precision: Precision, names: Sequence[str]) -> None:
        asked = {**self.manifest.keep_float, precision: tuple(names)}
        self.update(keep_float={key: each for key, each in asked.items() if each})

    def record(self, name: str) -> None:
        """List a staged file, and its external weights if it has any, in the manifest."""
        files = {**self.manifest.files, name: self._describe(name)}
        weights = weights_name(name)
        files.pop(weights, None)
        if self.is_staged(weights):
            files[weights] = self._describe(weights)
        self.update(files=files)

    def remove(self, name: str) -> None:
        """Take a file out of the bundle, with its external weights."""
        names = (name, weights_name(name))
        for each in names:
            self.stage(each).unlink(missing_ok=True)
        self.update(files={key: file for key, file in self.manifest.files.items() if key not in names})

    def annotate(self, name: str, check: Check, reference_noise: float | None = None) -> None:
        file = self.manifest.files[name].model_copy(
            update={"check": check, "reference_noise": reference_noise}
        )
        self.update(files={**self.manifest.files, name: file})
        started, self._last_done = self._last_done, time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0) + self._last_done - started

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """For new files that the bundle can do without: if a gate fails, the draft goes on as it was."""
        before = self.manifest
        try:
            yield
        except GateError as error:
            _log.info("Left out. %s", error.cause)
            for name in self.manifest.files.keys() - before.files.keys():
                self.stage(name).unlink()
            self.manifest = before

    def commit(self) -> Bundle:
        stale = {name for name in OWN_FILES if ".onnx" in name and name not in self.manifest.files}
        lost = []
        for part in ALL_PARTS:
            if part.onnx in stale or self.is_staged(part.onnx):
                stale |= {part.engine, part.engine_manifest}
                if (self.path / part.engine).exists():  # The race that it ran in no longer holds.
                    stale.add(FASTEST)
                    lost += [part] * (not self.is_staged(part.engine))
                if not part.encoder:
                    stale.add(part.engine_log())
        self.update(format_version=max(self.manifest.format_version, self.manifest.oldest_format))
        self.write_json(MANIFEST, self.manifest)
        journal.commit(self.path, sorted(stale))
        if lost:
            calls = dict.fromkeys(self.call_to_build(each.precision, each.form) for each in lost)
            warn(
                f"Deleted {', '.join(each.engine for each in lost)}, built from the earlier ONNX files. "
                f"Build again with: {' and '.join(calls)}"
            )
        return Bundle(self.path, self.manifest, seconds=self.seconds)

    def _describe(self, name: str) -> File:
        path = self.stage(name)
        file = File(sha256=sha256(path), size=path.stat().st_size)
        self._intact.add((name, file.sha256))
        return file


@contextmanager
def editing(path: StrPath) -> Iterator[Draft]:
    """A draft of an existing bundle. It is thrown away unless it is committed."""
    folder = bundle_folder(path)
    with _staging(folder):
        yield Draft(folder, open_bundle(folder).manifest)


@contextmanager
def creating(folder: Path, manifest: Manifest) -> Iterator[Draft]:
    """A draft of a new bundle, which replaces any earlier one in the folder."""
    require_free(folder)
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        with _staging(folder):
            yield Draft(folder, manifest)
    finally:
        for parent in made:
            with suppress(OSError):  # Only empty folders go.
                parent.rmdir()


def require_free(folder: Path) -> None:
    """Refuse a folder in which we would overwrite or delete files that are not a bundle's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(
            f"{folder} is a file, and a bundle is a folder.", "Choose another place with `output`."
        )
    journal.settle(folder)
    taken = sorted(name for name in OWN_FILES if (folder / name).exists())
    if taken and not _holds_bundle(folder):
        raise InputError(
            f"{folder} is not a bundle, and its {taken[0]} would be lost.",
            "Choose another folder with `output`, or move that file.",
        )


def _holds_bundle(folder: Path) -> bool:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except OSError:
        return False
    except ValueError:
        # A damaged bundle may be exported over; somebody else's file of the same name may not.
        return (folder / FP32.onnx).exists()
    return isinstance(content, dict) and "vitexport_version" in content


@contextmanager
def _staging(folder: Path) -> Iterator[None]:
    staging = folder / journal.STAGING
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with journal.lock(folder) as alone:
            if not alone:
                raise InputError(f"Another command is writing {folder}.", "Wait for it, then try again.")
            journal.finish(folder)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        cause = f"Cannot write {folder}: {first_line(error)}."
        if error.errno in DISK_FULL:
            raise MachineError(cause, "Free some disk space, there and in TMPDIR, and try again.") from error
        raise InputError(cause, "Use a folder that you can write to.") from error
