"""The builder's settings, and which of them to try next when an engine is wrong."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vitexport.backends.gpu import Gpu
from vitexport.backends.tensorrt.library import Library, requirement
from vitexport.bundle import Record, Variant
from vitexport.errors import InputError, MachineError, Option, opt
from vitexport.targets import STANDARD, Target

_LEVELS = range(6)
_DEFAULT_LEVEL, _LOWER_LEVELS = 3, (3, 2, 0)
_MOST_WORKSPACE_MB = 1 << 20


class Settings(Record):
    weak_typing: bool = False
    workspace_mb: int | None = None
    optimization_level: int | None = None
    fallback_file: bool = False

    @classmethod
    def parse(cls, weak_typing: bool, workspace: int | str | None, level: int | None) -> "Settings":
        if level is not None and level not in _LEVELS:
            raise InputError(f"There is no optimization level {level}.", "They are 0 to 5; the default is 3.")
        megabytes = None if workspace is None else _megabytes(str(workspace))
        return cls(weak_typing=weak_typing, workspace_mb=megabytes, optimization_level=level)

    def fitted(self, library: Library, gpu: Gpu | None) -> "Settings":
        """As they will be used on this machine."""
        if self.weak_typing and not library.has_weak_typing:
            raise MachineError(
                f"{library} has no weak typing: only TensorRT 10 does.", f"Leave out {opt.weak_typing}."
            )
        if self.workspace_mb is None and gpu and gpu.integrated and gpu.memory_mb:
            # TensorRT's default is all of it, which on a Jetson gets the build killed.
            return self.model_copy(update={"workspace_mb": gpu.memory_mb // 4})
        return self

    def source(self, variant: Variant) -> Variant:
        """The file to build from. With weak typing, TensorRT itself chooses what becomes FP16."""
        if self.weak_typing and variant.precision == "fp16":
            return replace(variant, precision="fp32")
        return replace(variant, fallback=self.fallback_file)

    def fallbacks(self, target: Target, *, may_weaken: bool, has_fallback_file: bool) -> list["Settings"]:
        """Each gets TensorRT to pick other kernels. Those that should cost the least speed come first."""
        level = _DEFAULT_LEVEL if self.optimization_level is None else self.optimization_level
        lower = [
            self.model_copy(update={"optimization_level": each}) for each in _LOWER_LEVELS if each < level
        ]

        def at_both_ends(change: str) -> list[Settings]:
            return [each.model_copy(update={change: True}) for each in (self, *lower[-1:])]

        weak = at_both_ends("weak_typing") if may_weaken and not self.weak_typing else []
        other = at_both_ends("fallback_file") if has_fallback_file and not self.fallback_file else []
        if target.miscompiles_int8_after_attention:
            return [*other[:1], *lower, *other[1:]]
        return [*weak[:1], *lower, *weak[1:], *other]

    def __str__(self) -> str:
        changed = self.model_dump(include={"weak_typing", "optimization_level"}, exclude_defaults=True)
        words = ["int8-fallback.onnx"] * self.fallback_file
        words += [Option(name)(value) for name, value in changed.items()]
        return " and ".join(words) or "the default settings"


def what_to_try(target: Target, wider: str | None, untried: Sequence[Settings]) -> str:
    """`wider` is how to build the engine of the next wider precision."""
    # No option asks for the fallback file: only a retry comes to it.
    others = ("again with retries" if each.fallback_file else str(each) for each in untried[:2])
    tries = [*dict.fromkeys(others), *filter(None, [wider])]
    advice = f"Try {', or '.join(tries)}. " if tries else ""
    newer = known_fault(target) or "A newer TensorRT may help."
    return f"{advice}If memory ran out, change {opt.workspace}. {newer}"


def known_fault(target: Target) -> str | None:
    if target.miscompiles_transformers:
        return f"{target} is known to build some transformers wrongly; JetPack 7 has a newer one."
    if missing := " or ".join(map(str.upper, target.missing_precisions)):
        return (
            f"On Turing, {target} has no {missing} matrix product, and a classifier's head is FP32. "
            f"TensorRT has both: pip install {requirement(STANDARD)}"
        )
    return None


def _megabytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(?:([MG])(?:I?B)?)?", text.strip().upper())
    megabytes = round(float(found[1]) * (1024 if found[2] == "G" else 1)) if found else 0
    if not 1 <= megabytes <= _MOST_WORKSPACE_MB:
        raise InputError(
            f"A workspace of {text} is not a size from 1M to 1024G.", "Write megabytes, as in 2048, or 2G."
        )
    return megabytes
