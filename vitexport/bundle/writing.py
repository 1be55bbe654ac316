"""Changing a bundle: everything is staged and checked first, then committed as one step."""

import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitexport.bundle import journal
from vitexport.bundle.graphs import Graph
from vitexport.bundle.manifest import FORMAT_VERSION, Manifest
from vitexport.bundle.reading import Bundle, StrPath, bundle_folder, open_bundle, read_manifest, sha256
from vitexport.bundle.records import Check, File, Record, Step
from vitexport.bundle.reuse import Reuse
from vitexport.bundle.variants import Variant
from vitexport.errors import DISK_FULL, GateError, InputError, MachineError, first_line, opt, warn
from vitexport.names import ANSWERS, FASTEST, MANIFEST, Precision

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

    def record(self, name: str, weights: str | None = None) -> None:
        """List a staged file in the manifest, with the staged file of its external weights."""
        self._drop_reuse(name)
        beside = {weights: self._describe(weights)} if weights else {}
        self._list(self.manifest.files | {name: self._describe(name, weights)} | beside)

    def add_reuse(self, name: str, reuse: Reuse) -> None:
        """For that ONNX file. The files of its graphs have been recorded."""
        self.update(reuse=self.manifest.reuse | {name: reuse})
        if reuse.check and reuse.patches:
            self.annotate(reuse.files(name), reuse.check)

    def _drop_reuse(self, name: str) -> None:
        """It was made from the file as it was, and gated so."""
        for each in self.manifest.reuse_files(name):
            self.remove(each)
        self.update(reuse={key: each for key, each in self.manifest.reuse.items() if key != name})

    def remove(self, name: str) -> None:
        self._drop_reuse(name)
        self._list({key: file for key, file in self.manifest.files.items() if key != name})

    def _list(self, files: dict[str, File]) -> None:
        """Weights go with the last file that reads them."""
        before, after = ({each.weights for each in it.values()} for it in (self.manifest.files, files))
        self.update(files={name: file for name, file in files.items() if name not in before - after})

    def annotate(self, names: Sequence[str], check: Check, reference_noise: float | None = None) -> None:
        """Of files that ran together. The first is given the time that they took."""
        found, files = {"check": check, "reference_noise": reference_noise}, self.manifest.files
        self._list(files | {name: files[name].model_copy(update=found) for name in names})
        started, self._last_done = self._last_done, time.monotonic()
        self.seconds[names[0]] = self.seconds.get(names[0], 0) + self._last_done - started

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """For new files that the bundle can do without: if a gate fails, the draft goes on as it was."""
        before = self.manifest
        try:
            yield
        except GateError as error:
            _log.info("Left out. %s", error.cause)
            self.manifest = before

    def commit(self) -> Bundle:
        """Only listed files are kept, and only those that the earlier manifest listed may be lost."""
        for path in (self.path / journal.STAGING).iterdir():
            if path.is_file() and path.name not in self.manifest.files:
                path.unlink()
        owned, engines = self._earlier()
        _refuse_to_replace(self.path, filter(self.is_staged, self.manifest.files.keys() - owned))
        stale, lost = owned - self.manifest.files.keys(), {}
        for graph, variant in engines:
            engine, source = graph.engine(variant), graph.onnx(variant)
            if source not in self.manifest.files or self.is_staged(source):
                stale |= {engine, graph.engine_record(variant), variant.engine_log()}
                if (self.path / engine).exists():
                    stale.add(FASTEST)  # The race that it ran in no longer holds.
                    if not self.is_staged(engine):
                        lost[engine] = self.call_to_build(variant.precision, variant.form)
        self.update(format_version=FORMAT_VERSION)
        self.write_json(MANIFEST, self.manifest)
        journal.commit(self.path, sorted(stale))
        if lost:
            warn(
                f"Deleted {', '.join(lost)}, built from the earlier ONNX files. "
                f"Build again with: {' and '.join(dict.fromkeys(lost.values()))}"
            )
        return Bundle(self.path, self.manifest, seconds=self.seconds)

    def _earlier(self) -> tuple[set[str], list[tuple[Graph, Variant]]]:
        """The files and possible engines of the bundle that is there. A damaged one is taken to have ours."""
        if not _holds_bundle(self.path):
            return set(), []
        try:
            earlier = read_manifest(self.path)
        except InputError:
            return _possible_files(self.manifest), self.manifest.possible_engines
        return set(earlier.files), earlier.possible_engines

    def _describe(self, name: str, weights: str | None = None) -> File:
        path = self.stage(name)
        file = File(sha256=sha256(path), size=path.stat().st_size, weights=weights)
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
    require_free(folder, manifest)
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        with _staging(folder):
            yield Draft(folder, manifest)
    finally:
        for parent in made:
            with suppress(OSError):  # Only empty folders go.
                parent.rmdir()


def require_free(folder: Path, manifest: Manifest | None = None) -> None:
    """Refuse a folder in which we would overwrite or delete files that are not a bundle's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(
            f"{folder} is a file, and a bundle is a folder.", f"Choose another place with {opt.output}."
        )
    journal.settle(folder)
    if not _holds_bundle(folder):
        _refuse_to_replace(folder, [MANIFEST])
        if manifest:
            engines = (graph.engine(variant) for graph, variant in manifest.possible_engines)
            _refuse_to_replace(folder, {*_possible_files(manifest), *engines})


def _possible_files(manifest: Manifest) -> set[str]:
    text = manifest.text.files if manifest.text else ()
    return {ANSWERS, *text}.union(*(each.possible_files() for each in manifest.graphs))


def _refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    if taken := sorted(name for name in names if (folder / name).exists()):
        raise InputError(
            f"{folder} holds a file that is no bundle's, and its {taken[0]} would be lost.",
            f"Move that file, or choose another folder with {opt.output}.",
        )


def _holds_bundle(folder: Path) -> bool:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except OSError:
        return False
    except ValueError:
        # A damaged bundle may be exported over; somebody else's file of the same name may not.
        return any(folder.glob("fp32*.onnx"))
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
