"""What a pack holds: the model, and a reference by which it is checked where it is served."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import ValidationError, model_validator

from vitexport.atomic import replacing
from vitexport.backends.tensorrt.manifest import EngineManifest
from vitexport.bundle import MODEL, Bundle, Form, Graph, Manifest, Record, Variant, first_fault, sha256
from vitexport.errors import InputError, call, opt
from vitexport.names import PACK_CHECK, PackTarget, Precision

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


def as_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def write(contents: Contents, folder: Path) -> None:
    """An earlier pack is replaced only if nobody has changed it."""
    _require_replaceable(folder, contents)
    with replacing(folder) as new:
        for name, content in contents.files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, new / name)
            else:
                data = content.encode(errors="replace") if isinstance(content, str) else content
                (new / name).write_bytes(data)
        hashes = {name: sha256(new / name) for name in _names(new)}
        (new / _RECORD).write_text(json.dumps(hashes, indent=1) + "\n")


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


class Packed(Record):
    """Which of a bundle's models a pack serves. The manifest holds the limits of its gate."""

    target: PackTarget
    precision: Precision
    form: Form | None
    for_tensorrt: bool
    manifest: Manifest
    graph: str = MODEL

    @property
    def served(self) -> Graph:
        return next(each for each in self.manifest.graphs if each.name == self.graph)

    @property
    def reference(self) -> str:
        return self.manifest.at(self.served.size).graph.reference

    @model_validator(mode="after")
    def _has_its_graph(self) -> "Packed":
        if self.graph not in (each.name for each in self.manifest.graphs):
            raise ValueError("the manifest has no such graph")
        return self

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, self.form)

    def files(self, bundle: Bundle) -> dict[str, str | Path]:
        return {
            PACK_CHECK: self.model_dump_json(indent=1) + "\n",
            self.reference: bundle.file(self.reference),
        }


def read_pack(folder: Path) -> tuple[Packed, Bundle]:
    """With the pack as a bundle that has only its reference."""
    again = f"Copy it again, or write it again with {call('pack', 'BUNDLE')}."
    try:
        packed = Packed.model_validate_json((folder / PACK_CHECK).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(
            f"{folder} is not a pack with a reference: it has no {PACK_CHECK}.",
            f"Name a folder that {call('pack', 'BUNDLE')} wrote. "
            "A pack of an earlier release must be written again.",
        ) from error
    except ValidationError as error:
        raise InputError(f"{folder / PACK_CHECK} is wrong at {first_fault(error)}.", again) from error
    bundle = Bundle(folder, packed.manifest)
    if problem := bundle.damage(packed.reference):
        raise InputError(f"The pack {folder} is damaged: {problem}.", again)
    return packed, bundle
