"""The runnable forms of a bundle's model, and the files of each."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from vitexport.bundle.names import FASTEST, MANIFEST, PRECISIONS, REFERENCE, TIMING_CACHE, Precision

Encoder = Literal["spatial", "temporal"]
"""Of ViViT's factorised encoder: from a time step's frames to its vector, and from the vectors to logits."""
ENCODERS: tuple[Encoder, ...] = get_args(Encoder)
Form = Literal["unmerged", "attention"]
"""Neither merges tokens, though the bundle's other files may. The second also has its attention in INT8."""


@dataclass(frozen=True)
class Variant:
    precision: Precision
    part: Literal["whole", "streaming", Encoder] = "whole"
    """`streaming` is both encoders, run apart. Its files are the first one's, which keeps their check."""
    form: Form | None = None
    fallback: bool = False
    """Another file for the same INT8 engine, in which the layers that read attention stay FP16."""

    @property
    def name(self) -> str:
        return f"{self.precision}-{self.form}" if self.form else self.precision

    @property
    def streaming(self) -> bool:
        return self.part == "streaming"

    @property
    def parts(self) -> list["Variant"]:
        """One for each ONNX file that it runs."""
        return [replace(self, part=each) for each in ENCODERS] if self.streaming else [self]

    @property
    def encoder(self) -> Encoder | None:
        return None if self.part == "whole" else ENCODERS[0] if self.part == "streaming" else self.part

    @property
    def is_quantized(self) -> bool:
        return self.precision not in ("fp32", "fp16")

    @property
    def onnx(self) -> str:
        whole = "unmerged" if self == UNMERGED else self.name + "-fallback" * self.fallback
        return f"{self._stem(whole)}.onnx"

    @property
    def cpu_onnx(self) -> str:
        """CPU kernels need INT8 in another form than TensorRT does."""
        return f"{self._stem('int8-cpu')}.onnx" if self.name == "int8" else self.onnx

    @property
    def engine(self) -> str:
        return f"engines/{self._stem(self.name)}.engine"

    @property
    def engine_manifest(self) -> str:
        return f"engines/{self._stem(self.name)}.json"

    def engine_log(self, *, failed: bool = False) -> str:
        """One log covers all of a precision's engines."""
        return f"engines/{self.name}{'.failed' * failed}.log"

    def onnx_for(self, backend: str) -> str:
        return self.onnx if backend == "tensorrt" else self.cpu_onnx

    def _stem(self, whole: str) -> str:
        return f"{whole}-{self.encoder}" if self.encoder else whole


def weights_name(onnx_file: str) -> str:
    """Where a model too large for one file keeps its weights."""
    return f"{onnx_file}.data"


FP32, UNMERGED = Variant("fp32"), Variant("fp32", form="unmerged")
CANDIDATES = (
    Variant("fp16", form="unmerged"),
    Variant("int8", form="unmerged"),
    Variant("int8", form="attention"),
)
"""What `tune` may store for TensorRT alone, since only the board can tell whether they are faster."""
WHOLE_MODELS = [
    each
    for precision in PRECISIONS
    for each in (Variant(precision), *CANDIDATES)
    if each.precision == precision
]
"""All that an engine can be built of, the most exact precision first."""
ALL_PARTS = [*WHOLE_MODELS, *(part for each in PRECISIONS for part in Variant(each, "streaming").parts)]
_FALLBACKS = [replace(each, fallback=True) for each in ALL_PARTS if each.name == "int8"]
_MODELS = {name for each in (UNMERGED, *ALL_PARTS, *_FALLBACKS) for name in (each.onnx, each.cpu_onnx)}
OWN_FILES = frozenset(
    {MANIFEST, REFERENCE, FASTEST, TIMING_CACHE, *_MODELS, *map(weights_name, _MODELS)}
    | {name for each in ALL_PARTS for name in (each.engine, each.engine_manifest)}
    | {each.engine_log(failed=failed) for each in ALL_PARTS for failed in (False, True)}
)
"""Every name that vitexport ever writes or deletes in a bundle."""
