"""The configurations that `tune` has measured, and which of them are worth having."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import truediv
from statistics import median
from typing import Any, cast

from vitexport.bundle import Check, Form, Tuning, Variant
from vitexport.names import Backend, CpuBackend, Outcome, Precision
from vitexport.results import Result

WORTHWHILE = 1.05
"""A smaller speed-up is too near the timing's own scatter to give up accuracy for."""
_A_TIE = 1.02
_BUDGET_FOR_TIME = 3
"""Near its limit, merging takes about 3% of the budget to save 1% of the time."""


@dataclass(frozen=True)
class Point(Result):
    precision: Precision
    backend: Backend
    float_layers: int
    """How many INT8 keeps in float."""
    merge_tokens: int
    """A block, from block `merge_from` on. For a schedule, that is the mean."""
    merge_from: int
    speedup: float
    """Over the unmerged FP32 model in ONNX Runtime, or over a bundle's first variant, timed in turns."""
    p50_ms: float
    top1_agreement: float
    cosine: float
    noise: float
    """The relative error."""
    passed: bool
    """Whether it holds the budget, as far as the held-out images show."""
    verdict: Outcome | None = None
    merge_schedule: str | None = None
    form: Form | None = None
    bfloat16: bool = False
    """Whether OpenVINO computes in that between the INT8 layers."""
    cpu_only_layers: int = 0
    """How many small layers, such as the patch embedding, are INT8 as well."""
    pruning: str | None = None
    """What is left of a detector, in words."""

    @classmethod
    def of(cls, check: Check, times: list[float], baseline: list[float], **lossy: Any) -> "Point":
        """Both lists of times are from the same rounds."""
        same = ("precision", "backend", "top1_agreement", "cosine", "noise", "passed", "verdict", "form")
        timed = {"speedup": median(map(truediv, baseline, times)), "p50_ms": median(times)}
        return cls(**check.model_dump(include=set(same)), **timed, **lossy)

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, self.form)

    @property
    def name(self) -> str:
        return self.variant.name

    def as_tuning(self, threads: int | None) -> Tuning:
        backend = cast(CpuBackend, self.backend)
        return Tuning(
            precision=self.precision, backend=backend, threads=threads, speedup=round(self.speedup, 3)
        )

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not (self.merge_tokens or self.merge_schedule or self.pruning)


def frontier(points: Sequence[Point]) -> list[Point]:
    """Slowest first. A point is left out if another is as fast and as good, by error and by the budget."""

    def beats(one: Point, other: Point) -> bool:
        is_as_good = one.noise <= other.noise and one.passed >= other.passed
        return one != other and one.speedup >= other.speedup and is_as_good

    unbeaten = (point for point in points if not any(beats(other, point) for other in points))
    return sorted(unbeaten, key=lambda point: point.speedup)


def ranked(points: Sequence[Point]) -> list[Point]:
    """Those that hold the budget, the best first. Of those nearly tied for speed, the least error wins."""
    left, order = sorted((point for point in points if point.passed), key=lambda point: -point.speedup), []
    while left:
        near = (it for it in left if it.speedup * (WORTHWHILE if it.is_exact else _A_TIE) >= left[0].speedup)
        order.append(min(near, key=lambda point: 0 if point.is_exact else point.noise))
        left.remove(order[-1])
    return order


def is_worth_its_error(lossier: Point, point: Point, error_limit: float) -> bool:
    """Whether what it adds to the error buys more speed than merging would. Errors add as squares."""
    spent = (lossier.noise**2 - point.noise**2) / error_limit**2
    return lossier.passed and _BUDGET_FOR_TIME * (lossier.speedup / point.speedup - 1) > max(spent, 0)


def largest_passing(passes: Callable[[int], bool], most: int) -> int:
    """Of 1 to `most`, by bisection. 0 if none passes."""
    good, bad = 0, most + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if passes(middle) else (good, middle)
    return good
