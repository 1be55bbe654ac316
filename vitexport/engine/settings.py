"""The builder's settings, and which of them to try next when an engine is wrong."""

import re

from vitexport.bundle.names import Precision
from vitexport.bundle.records import Record
from vitexport.engine.device import Gpu
from vitexport.engine.library import STANDARD, Library
from vitexport.errors import InputError, MachineError

_LEVELS = range(6)
_MOST_WORKSPACE_MB = 1 << 20


class Settings(Record):
    weak_typing: bool = False
    workspace_mb: int | None = None
    optimization_level: int | None = None

    @classmethod
    def parse(cls, weak_typing: bool, workspace: int | str | None, level: int | None) -> "Settings":
        if level is not None and level not in _LEVELS:
            raise InputError(f"There is no optimization level {level}.", "They are 0 to 5; the default is 3.")
        megabytes = None if workspace is None else _megabytes(str(workspace))
        return cls(weak_typing=weak_typing, workspace_mb=megabytes, optimization_level=level)

    def fitted(self, library: Library, gpu: Gpu | None) -> "Settings":
        """As they will be used on this machine."""
        if self.weak_typing and not library.has_weak_typing:
            raise MachineError(f"{library} has no weak typing: only TensorRT 10 does.", "Drop --weak-typing.")
        if self.workspace_mb is None and gpu and gpu.integrated and gpu.memory_mb:
            # TensorRT's default is all of it, which on a Jetson gets the build killed.
            return self.model_copy(update={"workspace_mb": gpu.memory_mb // 4})
        return self

    def source(self, precision: Precision) -> Precision:
        """The file to build from. With weak typing, TensorRT itself chooses what becomes FP16."""
        return "fp32" if self.weak_typing and precision == "fp16" else precision

    def what_to_try(self, library: Library, precision: Precision) -> str:
        """After an engine that is wrong. Each gets TensorRT to pick other kernels."""
        tries = []
        if library.has_weak_typing:
            tries.append("without --weak-typing" if self.weak_typing else "--weak-typing")
        tries.append(f"--optimization-level {3 if self.optimization_level == 0 else 0}")
        if precision != "fp32":
            tries.append("--fp16" if precision == "int8" else "--fp32")
        return f"Try {', or '.join(tries)}. {known_fault(library) or 'A newer TensorRT may also help.'}"


def known_fault(library: Library) -> str | None:
    if library.name == STANDARD and library.version.startswith(("10.3.", "10.4.")):
        return f"{library} is known to build some transformers wrongly; JetPack 7 has a newer one."
    return None


def _megabytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(?:([MG])(?:I?B)?)?", text.strip().upper())
    megabytes = round(float(found[1]) * (1024 if found[2] == "G" else 1)) if found else 0
    if not 1 <= megabytes <= _MOST_WORKSPACE_MB:
        raise InputError(
            f"--workspace {text} is not a size from 1M to 1024G.", "Write megabytes, as in 2048, or 2G."
        )
    return megabytes
