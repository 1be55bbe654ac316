"""The precisions and forms in which a bundle may hold each of its graphs."""

from dataclasses import dataclass
from typing import Any, Literal, cast

from vitexport.errors import SWITCHES, InputError, require_choice
from vitexport.names import PRECISIONS, Precision

Form = Literal["unmerged", "attention"]
"""Neither merges tokens, though the bundle's other files may. The second also has its attention in INT8."""


@dataclass(frozen=True)
class Variant:
    precision: Precision
    form: Form | None = None
    fallback: bool = False
    """Another file for the same INT8 engine, in which the layers that read attention stay FP16."""

    @property
    def name(self) -> str:
        return f"{self.precision}-{self.form}" if self.form else self.precision

    @property
    def is_quantized(self) -> bool:
        return self.precision not in ("fp32", "fp16")

    def stem(self, *, for_cpu: bool = False) -> str:
        """Of its files' names. CPU kernels need INT8 in another form than TensorRT does."""
        if self.name == "int8":
            return "int8-cpu" if for_cpu else "int8-fallback" if self.fallback else "int8"
        return "unmerged" if self == UNMERGED else self.name

    def engine_log(self, *, failed: bool = False) -> str:
        """One log covers the engines of all the graphs."""
        return f"engines/{self.name}{'.failed' * failed}.log"


FP32, UNMERGED = Variant("fp32"), Variant("fp32", "unmerged")
INT8, INT8_FALLBACK = Variant("int8"), Variant("int8", fallback=True)
CANDIDATES = (Variant("fp16", "unmerged"), Variant("int8", "unmerged"), Variant("int8", "attention"))
"""What `tune` may store for TensorRT alone, since only the board can tell whether they are faster."""
BUILDABLE = [each for name in PRECISIONS for each in (Variant(name), *CANDIDATES) if each.precision == name]
"""All that an engine can be built of, the most exact precision first."""


def one_precision(default: Precision, named: Precision | None, **switches: bool) -> Precision:
    """A switch is short for the precision of its name."""
    asked = list(dict.fromkeys([*filter(None, [named]), *filter(switches.get, switches)])) or [default]
    if len(asked) > 1:
        raise InputError(f"One precision is made at a time, not {' and '.join(asked)}.", "Pass one of them.")
    require_choice("precision", asked[0], PRECISIONS)
    return cast(Precision, asked[0])


def quantize_options(precision: Precision) -> dict[str, Any]:
    """Those with which `quantize` adds it."""
    if precision == "int8":
        return {}
    return {precision: True} if precision in SWITCHES else {"precision": precision}
