"""What a TensorRT release, on a given GPU, can take."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vitexport.importers import IMPORTERS, Importer

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
"""The two libraries, by their import names."""
TURING = "7.5"
"""TensorRT-RTX builds for all of its later generations at once, and for this one only if asked."""
BLACKWELL = "12.0"
"""What TensorRT-RTX builds FP8 for where there is no GPU."""
_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Target:
    """The limits default to TensorRT 10.3's, which every later release is taken to meet."""

    library: str
    version: str
    compute_capability: str | None = None
    opset: int = 20
    importers: Mapping[str, Importer] = field(default_factory=lambda: IMPORTERS, repr=False, compare=False)
    """By operator, the types and attribute values that its parser honours. It lacks any other operator."""
    most_axes: int = 8
    largest_top_k: int = 3839

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.library == RTX else 'TensorRT'} {self.version}"

    @property
    def is_rtx_on_turing(self) -> bool:
        return (self.library, self.compute_capability) == (RTX, TURING)

    @property
    def missing_precisions(self) -> tuple[str, ...]:
        """Those in which it has no matrix product."""
        return ("fp32", "int8") if self.is_rtx_on_turing else ()

    @property
    def lacks_fp8(self) -> bool:
        generation = self.compute_capability
        return generation is not None and tuple(map(int, generation.split("."))) < _FIRST_WITH_FP8

    @property
    def miscompiles_transformers(self) -> bool:
        return self.library == STANDARD and f"{self.version}.".startswith(("10.3.", "10.4."))

    @property
    def miscompiles_int8_after_attention(self) -> bool:
        """It fuses the output projection's quantizer into FP16 attention, which then gives wrong values."""
        return self.library == STANDARD and int(self.version.split(".")[0]) >= 11

    def loads_engines_of(self, builder: "Target") -> bool:
        """An RTX plan is finished on the GPU that loads it. A standard one is tied to its GPU generation."""
        generations = {self.compute_capability, builder.compute_capability}
        same_gpu = len(generations) == 1 or (self.library == RTX and TURING not in generations)
        return (self.library, self.version) == (builder.library, builder.version) and same_gpu


OLDEST = Target(STANDARD, "10.3")
"""JetPack 6's. Every ONNX file is written for it, since the workstation does not know the board."""
OPSETS = range(17, OLDEST.opset + 1)
FIRST_OPSET_WITH_FP8 = 19
