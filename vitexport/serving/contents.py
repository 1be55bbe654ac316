"""What a pack holds, and writing that as one folder."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from vitexport.backends.tensorrt.manifest import EngineManifest
from vitexport.bundle.atomic import replacing
from vitexport.bundle.graphs import Graph
from vitexport.bundle.manifest import Manifest
from vitexport.bundle.names import Precision
from vitexport.bundle.reading import sha256
from vitexport.bundle.variants import Form
from vitexport.errors import InputError, opt

LABELS = "labels.txt"
_RECORD = "vitexport-pack.json"


@dataclass(frozen=True)
class Model:
    """The file to serve."""

    manifest: Manifest
    """At the graph's size."""
    graph: Graph
    precision: Precision
    files: list[Path]
    """An engine, or an ONNX file and any external weights."""
    engine: EngineManifest | None
    form: Form | None = None

    @property
    def labels(self) -> list[str]:
        """Each on one line, and none empty: servers count lines."""
        names = self.manifest.class_names
        return [" ".join(name.replace("\0", " ").split()) or str(index) for index, name in enumerate(names)]


@dataclass(frozen=True)
class Contents:
    config: str
    """Its name among the files."""
    files: Mapping[str, str | bytes | Path]
    """By name, the content or a file to copy."""
    caveats: list[str] = field(default_factory=list)
    cache: tuple[str, ...] = ()
    """Patterns for the files that the server adds to the folder. They go with the model they came from."""


def write(contents: Contents, folder: Path) -> None:
    """An earlier pack is replaced only if nobody has changed it."""
    _require_replaceable(folder, contents)
    with replacing(folder) as new:
        for name, content in contents.files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, new / name)
            else:
                (new / name).write_bytes(
                    content.encode(errors="replace") if isinstance(content, str) else content
                )
        (new / _RECORD).write_text(json.dumps(_hashes(new), indent=1) + "\n")


def _require_replaceable(folder: Path, contents: Contents) -> None:
    fix = f"Move it away, or choose another place with {opt.output} or {opt.name}."
    for path in (folder, *folder.parents):
        if folder.is_symlink() or (path.exists() and not path.is_dir()):
            raise InputError(f"{path} is in the way of the pack's folder.", fix)
    try:
        written = dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        written = {}
    for name in _names(folder):
        if contents.config in written and any(fnmatchcase(name, each) for each in contents.cache):
            continue
        if name not in written or written[name] != sha256(folder / name):
            problem = "has been changed" if name in written else "is not part of a pack"
            raise InputError(f"{folder / name} {problem}, and would be lost.", fix)
    if written and contents.config not in written:
        raise InputError(f"{folder} is a pack for another server, and would be lost.", fix)


def _hashes(folder: Path) -> dict[str, str]:
    return {name: sha256(folder / name) for name in _names(folder)}


def _names(folder: Path) -> list[str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    return [path.relative_to(folder).as_posix() for path in files if path != folder / _RECORD]


def model_name(given: str | None, bundle: Path) -> str:
    """By which a server's clients know the model. By default it is made of the bundle's own."""
    if given is None:
        return re.sub(r"[^\w.-]+", "_", bundle.resolve().name, flags=re.ASCII).strip("_.-")[:100] or "model"
    if not re.fullmatch(r"\w[\w.-]{0,99}", given, re.ASCII):
        raise InputError(
            f"{given!r} cannot be a model's name.",
            "Use up to 100 ASCII letters, digits and _, and after the first also . and -",
        )
    return given
