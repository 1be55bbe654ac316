"""What the user asks to have exported. This file imports no torch, so that a mistake is refused at once."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vitexport.bundle.records import Size
from vitexport.errors import InputError
from vitexport.models.registry import find_model

Kind = Literal["built-in", "timm", "hf", "file", "module"]


@dataclass(frozen=True)
class Source:
    kind: Kind
    name: str
    """A model's name, a repository, or the absolute path of a folder or file."""
    callable_name: str = ""

    @classmethod
    def of(cls, model: object) -> "Source":
        return cls.parse(model) if isinstance(model, str) else cls("module", type(model).__name__)

    @classmethod
    def parse(cls, text: str) -> "Source":
        scheme, _, name = text.partition(":")
        if scheme in ("timm", "hf") and not name:
            raise InputError(f"{text} names no model.", "Write timm:NAME or hf:REPO_OR_FOLDER.")
        if scheme == "timm":
            return cls("timm", name)
        if scheme == "hf":
            folder = Path(name).expanduser()
            return cls("hf", str(folder.resolve()) if folder.exists() else name)
        if found := re.fullmatch(r"(.*\.py)(?::([^:]*))?", text, re.DOTALL):
            file = Path(found[1]).expanduser()
            if not file.is_file():
                raise InputError(f"{file} does not exist.", "Check the path.")
            if not found[2]:
                raise InputError(
                    f"{text} does not say what in the file makes the model.", f"Write {file}:CALLABLE."
                )
            return cls("file", str(file.resolve()), found[2])
        if Path(text).is_dir() and (Path(text) / "config.json").is_file():
            raise InputError(f"{text} is a transformers folder.", f"Write hf:{text}")
        if Path(text).suffix in (".pth", ".pt", ".tar", ".ckpt", ".bin", ".safetensors"):
            raise InputError(
                f"{text} holds weights, and does not say what the model is.",
                f"Name the model, and add --checkpoint {text}",
            )
        return cls("built-in", find_model(text).name)

    def __str__(self) -> str:
        if self.kind in ("timm", "hf"):
            return f"{self.kind}:{self.name}"
        return f"{self.name}:{self.callable_name}" if self.kind == "file" else self.name

    @property
    def folder_name(self) -> str:
        """For the bundle, under ./exports."""
        path, name = Path(self.name), str(self)
        if path.is_absolute():
            name = f"{path.stem}_{self.callable_name}" if self.kind == "file" else f"{self.kind}_{path.name}"
        return re.sub(r"[^\w.-]+", "_", name)


@dataclass(frozen=True)
class Request:
    source: Source
    checkpoint: Path | None = None
    entry: str | None = None
    random_weights: bool = False
    size: Size | None = None
    features: bool = False
    trust_checkpoint: bool = False
    trust_remote_code: bool = False
    offline: bool = False
    """Use only what has been downloaded before."""

    def __post_init__(self) -> None:
        if self.checkpoint and self.random_weights:
            raise InputError("--checkpoint and --random-weights contradict each other.", "Pass one of them.")
        if self.source.kind == "module" and (self.checkpoint or self.random_weights):
            raise InputError("A module brings its own weights.", "Load them into it, and pass no checkpoint.")
        if not self.checkpoint and (self.entry or self.trust_checkpoint):
            option = "--entry" if self.entry else "--trust-checkpoint"
            raise InputError(f"{option} applies to a checkpoint.", "Add --checkpoint FILE, or leave it out.")

    @property
    def runs_code(self) -> bool:
        """Whether loading the model runs code that is neither ours nor an installed library's."""
        return self.source.kind == "file" or self.trust_checkpoint or self.trust_remote_code
