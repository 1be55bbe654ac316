"""What an engine really computes in, judged from its kernels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from vitexport.backends.tensorrt.kernels import Kernel, Tensor, first_profile
from vitexport.bundle import Record
from vitexport.names import PRECISIONS, Precision

_SPELLINGS = {
    "fp8": r"fp8|e4m3",
    "int8": r"(?<!u)int8|_i8i8",
    "fp16": r"fp16|half|_f16f16",
    "fp32": r"fp32|\bfloat\b|_f32f32",
}
# Narrowest first: an INT8 product also takes float scales and a bias.
_TYPES = {name: _SPELLINGS.get(name, name) for name in reversed(PRECISIONS)}
_PRODUCT_TYPE = re.compile(r"gemm|conv|correlation|matrixmultiply|fullyconnected", re.IGNORECASE)
_PRODUCT_KERNEL = re.compile(r"gemm|xmma|_Fc|_Corr|mha")
_NO_PRODUCT = re.compile(r"__myl_|.* (Reformat|Shuffle|reshape)$")
_OPAQUE_TYPE = re.compile(r"myelin|foreign", re.IGNORECASE)
_STREAM_EVENTS = ("signal", "wait")
_NOT_LAUNCHED = (*_STREAM_EVENTS, "NoOp", "Constant", "shape_call")


@dataclass(frozen=True)
class Network:
    """What the parser made of the ONNX file."""

    softmaxes: int
    multiply_adds: Mapping[str, int]
    """By the name of each matrix product and convolution."""


class Product(Record):
    """A kernel that multiplies matrices or convolves."""

    name: str
    takes: Precision
    gives: Precision | None
    multiply_adds: int
    """0 where the plan does not name its ONNX nodes."""


class Layers(Record):
    products: dict[Precision, int] = Field(default_factory=dict)
    """Matrix products and convolutions, by the type of their operands."""
    unreadable: int = 0
    """Layers whose contents the plan does not show."""
    fused_attention: int = 0
    quantized_attention: int = 0
    """How many of those are fused in INT8 or FP8."""
    softmaxes: int = 0
    """In the model. Each attention has one."""
    kernels: int | None = None
    stream_events: int = 0
    """The plan's signals and waits between CUDA streams, which launch no kernel."""
    work: dict[Precision, float] = Field(default_factory=dict)
    """The fraction of the model's multiply-adds that is known to be in each precision."""
    unscaled_sums: int = 0
    """INT8 products that store their sums in FP16 before any scale is applied."""
    product_types: tuple[Product, ...] = ()

    def lacks(self, precision: Precision) -> bool:
        """Only where that is certain."""
        return bool(self.products) and not self.unreadable and precision not in self.products

    def __str__(self) -> str:
        if not self.products:
            return "TensorRT does not show this engine's precisions, nor whether attention fused."
        work = ", ".join(f"{part:.1%} in {name.upper()}" for name, part in self.work.items() if part >= 5e-4)
        counts = ", ".join(f"{count} in {name.upper()}" for name, count in self.products.items())
        sentences = (
            f"{self.kernels} kernels." if self.kernels else "",
            f"Multiply-adds: {work}." if work else f"Matrix products and convolutions: {counts}.",
            f"Layers that TensorRT does not show: {self.unreadable}." if self.unreadable else "",
            self._attention,
        )
        return " ".join(filter(None, sentences))

    @property
    def _attention(self) -> str:
        if self.fused_attention:
            fused = f"Attention fused in {self.fused_attention} of the model's {self.softmaxes} softmaxes"
            quantized = f", {self.quantized_attention} of them in 8 bits" * bool(self.quantized_attention)
            return f"{fused}{quantized}."
        return "Attention did not fuse." if self.softmaxes and not self.unreadable else ""


def read_layers(plan: Sequence[Kernel], parsed: Network) -> Layers:
    """What cannot be read is counted, and never guessed."""
    if not plan:
        return Layers(unreadable=1, softmaxes=parsed.softmaxes)
    profile = first_profile(plan)
    kernels = [each for each in profile if each.kind not in _NOT_LAUNCHED]
    products, unreadable, unclaimed = [], 0, dict(parsed.multiply_adds)
    # A kernel that only prepares a product's operand may name it too, so the products' own go first.
    for kernel in sorted(kernels, key=lambda each: not _multiplies(each)):
        takes = _narrowest((*kernel.inputs, *(kernel.constants or ())), kernel.tactic)
        if kernel.kind is None or _OPAQUE_TYPE.search(kernel.kind):
            unreadable += 1
        elif _multiplies(kernel) or not unclaimed.keys().isdisjoint(kernel.nodes):
            work = sum(unclaimed.pop(node, 0) for node in kernel.nodes)
            if takes:
                gives = _narrowest(kernel.outputs)
                products.append(Product(name=kernel.name, takes=takes, gives=gives, multiply_adds=work))
            else:
                unreadable += 1
        elif takes in ("int8", "fp8") and not _NO_PRODUCT.match(f"{kernel.name} {kernel.kind}"):
            unreadable += 1  # It may be a product under a name that is not known here.
    counts, total = Counter(each.takes for each in products), sum(parsed.multiply_adds.values())
    by_type = {name: sum(each.multiply_adds for each in products if each.takes == name) for name in _TYPES}
    fused = [each for each in kernels if "mha" in _own_names(each)]
    return Layers(
        products={name: counts[name] for name in _TYPES if counts[name]},
        unreadable=unreadable,
        fused_attention=len(fused),
        quantized_attention=sum(_narrowest(each.inputs, each.tactic) in ("int8", "fp8") for each in fused),
        softmaxes=parsed.softmaxes,
        kernels=len(kernels),
        stream_events=sum(each.kind in _STREAM_EVENTS for each in profile),
        work={name: round(work / total, 4) for name, work in by_type.items() if work},
        unscaled_sums=sum(map(_stores_unscaled_sum, plan)),  # In any profile, it spoils the engine.
        product_types=tuple(products),
    )


def _own_names(kernel: Kernel) -> str:
    """A name without underscores before it is the model's own, and may hold any word."""
    return f"{kernel.tactic} {kernel.name if kernel.name.startswith('_') else ''}"


def _multiplies(kernel: Kernel) -> bool:
    return bool(_PRODUCT_TYPE.search(kernel.kind or "") or _PRODUCT_KERNEL.search(_own_names(kernel)))


def _stores_unscaled_sum(kernel: Kernel) -> bool:
    """Weights have a scale for each channel, so a kernel whose only floats are scalars has not applied it."""
    if kernel.kind not in ("gemm", "correlation") or kernel.constants is None:
        return False
    tensors = [each for each in (*kernel.inputs, *kernel.constants) if not each.is_scalar]
    return {_narrowest([each]) for each in tensors} == {"int8"} and _narrowest(kernel.outputs) == "fp16"


def _narrowest(tensors: Iterable[Tensor], tactic: str = "") -> Precision | None:
    text = " ".join([*(each.type for each in tensors), tactic]).lower()
    return next((name for name, pattern in _TYPES.items() if re.search(pattern, text)), None)
