"""Opening a bundle. No file leaves here without its hash having been compared."""

import hashlib
import json
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from vitexport.bundle import journal
from vitexport.bundle.graphs import Graph
from vitexport.bundle.manifest import FORMAT_VERSION, Manifest
from vitexport.bundle.preprocessing import format_size
from vitexport.bundle.records import Size, first_fault
from vitexport.bundle.variants import Form, Variant, quantize_options
from vitexport.errors import InputError, call, first_line, require_choice, warn
from vitexport.names import EXPORTS, INPUT, MANIFEST, OUTPUT, PACK_CHECK, PRECISIONS, Precision
from vitexport.results import Result

StrPath = str | PathLike[str]
Floats = NDArray[np.float32]
Pixels = NDArray[Any]
"""What a model takes: normalised float32, or with `uint8_input` the bytes, channels last."""

RANDOM_WEIGHTS = "This bundle has random weights: it is good for timing, and its predictions mean nothing."


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@dataclass
class Bundle(Result):
    """A bundle on disk: its `path`, and its bundle.json as `manifest`."""

    path: Path
    manifest: Manifest
    seconds: dict[str, float] = field(default_factory=dict, repr=False, compare=False, kw_only=True)
    """How long each file took to make and check, if this call made it. It is not saved."""
    _intact: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def outline(self) -> dict[str, Any]:
        """What the JSON of each command that changes it says of it."""
        return {"bundle": self.path, "random_weights": self.manifest.random_weights, "seconds": self.seconds}

    def json_fields(self) -> dict[str, Any]:
        return self.outline | {"manifest": self.manifest}

    def locate(self, name: str) -> Path:
        return self.path / name

    def file(self, name: str) -> Path:
        """The path of a file that is whole, as are its external weights."""
        if problem := self.damage(name):
            raise _damaged(self.path, problem)
        return self.locate(name)

    def damage(self, name: str) -> str | None:
        return next(filter(None, map(self._damage, self.manifest.with_weights(name))), None)

    def _damage(self, name: str) -> str | None:
        record, path = self.manifest.files.get(name), self.locate(name)
        if record is None or not path.is_file():
            return f"{name} is missing"
        if (name, record.sha256) not in self._intact:
            if (size := path.stat().st_size) != record.size:
                return f"{name} has {size:,} bytes, not {record.size:,}"
            if sha256(path) != record.sha256:
                return f"{name} is not the file that was checked (its hash differs)"
            self._intact.add((name, record.sha256))
        return None

    def fingerprint(self, precision: Precision | None = None) -> str:
        """Of all that the predictions depend on, at one precision or at any."""
        files, used = (
            self.manifest.files,
            {"graphs", "preprocessing", "postprocessing", "labels", "scores", "reuse"},
        )
        hashes = {name: file.sha256 for name, file in files.items() if name.startswith(precision or "")}
        settings = self.manifest.model_dump(include=used)
        return hashlib.sha256(json.dumps([sorted(hashes.items()), settings]).encode()).hexdigest()

    def source_sha256(self, graph: Graph, variant: Variant) -> str | None:
        """Of what an engine is built from: an ONNX file, or the settings behind a frame's graph."""
        if graph.frame:
            settings = self.manifest.nearest(graph.frame).description.model_dump_json(
                exclude={"labels", "class_ids"}
            )
            return hashlib.sha256((settings + graph.model_dump_json()).encode()).hexdigest()
        file = self.manifest.files.get(graph.onnx(variant))
        return file.sha256 if file else None

    def references(self, size: Size | None = None) -> tuple[Pixels, Floats]:
        """The stored inputs, and PyTorch's outputs for them, in thinned rows."""
        with np.load(self.file(self.manifest.at(size).graph.reference), allow_pickle=False) as stored:
            return stored[INPUT], stored[OUTPUT]

    def require(self, precision: Precision) -> None:
        require_choice("precision", precision, PRECISIONS)
        if precision not in self.manifest.precisions:
            raise InputError(
                f"{self.path} has no {precision} model.",
                f"Add it on the workstation with {self.call_to_add(precision)}",
            )

    def call_to_add(self, precision: Precision) -> str:
        """For a message, as is `call_to_build`."""
        images = {"calib": "DIR"} if Variant(precision).is_quantized else {}
        return call("quantize", str(self.path), **quantize_options(precision), **images)

    def call_to_build(
        self,
        precision: Precision,
        form: Form | None = None,
        size: Size | None = None,
        frame: Size | None = None,
    ) -> str:
        only = {"size": format_size(size)} if size else {}
        only |= {"frame": f"{frame[1]}x{frame[0]}"} if frame else {}
        if form:
            return call("tune", str(self.path), backend="tensorrt", **only)
        return call("build_engine", str(self.path), precision=precision, **only)


def read_bundle(path: StrPath) -> Bundle:
    """Without the notes on its weights."""
    folder = bundle_folder(path)
    return Bundle(folder, read_manifest(folder))


def open_bundle(path: StrPath) -> Bundle:
    """Open a bundle in order to use it."""
    bundle = read_bundle(path)
    if bundle.manifest.random_weights:
        warn(RANDOM_WEIGHTS)
    warn_untrained(bundle.manifest)
    return bundle


def reopen_bundle(path: Path, fingerprint: str, precision: Precision | None = None) -> Bundle:
    """For another process, which must not predict with another model."""
    bundle = read_bundle(path)
    if bundle.fingerprint(precision) != fingerprint:
        raise InputError(
            f"{path} is not the bundle that this model was loaded from.",
            "Load it again, or copy the same bundle to every machine.",
        )
    return bundle


def warn_untrained(manifest: Manifest) -> None:
    if manifest.untrained and not manifest.random_weights:
        warn(
            f"This model was started from an image model, and is not trained in its "
            f"{' and '.join(manifest.untrained)}: it is good for timing, and its predictions mean little."
        )


def bundle_folder(path: StrPath) -> Path:
    folder = Path(path)
    journal.settle(folder)
    if (folder / MANIFEST).is_file():
        return folder
    if folder.is_file() and (folder.parent / MANIFEST).is_file():
        raise InputError(f"{folder} is one file of a bundle.", f"Name its folder: {folder.parent}")
    if folder.is_file() and folder.suffix.lower() == ".onnx":
        raise InputError(
            f"{folder} is an ONNX file, and not a bundle.", f"Make one of it: {call('export', str(folder))}"
        )
    if (folder / PACK_CHECK).is_file():
        raise InputError(
            f"{folder} is a pack, and not a bundle.", f"Check it with {call('check_pack', str(folder))}"
        )
    if not folder.is_absolute() and (EXPORTS / folder / MANIFEST).is_file():
        raise InputError(f"There is no bundle at {folder}.", f"Did you mean {EXPORTS / folder}?")
    problem = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
    raise InputError(f"{folder} is not a bundle: {problem}.", f"Make one with {call('export', 'MODEL')}")


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({first_line(error)})") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise _damaged(folder, f"{MANIFEST} has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this vitexport reads up to {FORMAT_VERSION}.",
            "Upgrade vitexport on this machine.",
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise _damaged(folder, f"{MANIFEST} is wrong at {first_fault(error)}") from error
    if not manifest.complete:
        raise _damaged(folder, f"{MANIFEST} does not list all of its files")
    return manifest


def newest_bundle() -> Path:
    for pending in EXPORTS.glob(f"*/{journal.COMMIT}"):
        journal.settle(pending.parent)
    manifests = list(EXPORTS.glob(f"*/{MANIFEST}"))
    if not manifests:
        raise InputError(
            f"There is no bundle under ./{EXPORTS}.", f"Name one, or make one with {call('export', 'MODEL')}"
        )
    return max(manifests, key=lambda manifest: manifest.stat().st_mtime_ns).parent


def _damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"The bundle {folder} is damaged: {problem}.", "Copy it again, or export it again.")
