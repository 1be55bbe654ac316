"""How much drift each precision may have. docs/precision.md gives the reasons for the figures."""

import math
from dataclasses import dataclass

from vitexport.errors import GateError, InputError
from vitexport.evaluate.drift import Drift

FP32_RELATIVE_ERROR = 1e-4
FP16_COSINE = 0.999
FP16_EMBEDDING_COSINE = 0.9995
FP16_NOISE = 0.04
NOISE_PER_DISAGREEMENT = 4.0
"""A budget of 3% disagreement allows noise of 0.12."""
EMBEDDING_DISTANCE_PER_DISAGREEMENT = 1 / 3
"""A budget of 3% disagreement asks embeddings for a mean cosine of 0.99."""
REFERENCE_SLACK = 1.5
"""Another kernel rounds the same INT8 file differently, which gives other noise of the same size."""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    basis: str


def judge_fp32(drift: Drift) -> Verdict:
    limit = FP32_RELATIVE_ERROR * drift.peak
    basis = f"largest error {drift.max_abs_error:.1e} (at most {limit:.1e})"
    return Verdict(drift.max_abs_error <= limit, basis)


def judge_fp16(drift: Drift) -> Verdict:
    cosine = FP16_EMBEDDING_COSINE if drift.embeddings else FP16_COSINE
    basis = (
        f"cosine {drift.cosine:.6f} (at least {cosine}) and noise {drift.noise:.4f} (at most {FP16_NOISE})"
    )
    passed = drift.cosine >= cosine and drift.noise <= FP16_NOISE
    if drift.embeddings:
        return Verdict(passed and drift.clear_agreement == 1, basis + _neighbours(drift, 1))
    return Verdict(passed, basis)


def judge_on_references(drift: Drift, recorded_noise: float, floor: float = 0.0) -> Verdict:
    """The stored pictures may be unlike the user's, so a lossy file is held to what it gave on them."""
    limit = max(REFERENCE_SLACK * recorded_noise, floor)
    basis = f"noise {drift.noise:.3f} (at most {limit:.3f}, from {recorded_noise:.3f} when it was made)"
    return Verdict(drift.noise <= limit, basis)


def require_reachable(min_agreement: float | None) -> None:
    if min_agreement is not None and not 0 < min_agreement <= 1:
        raise InputError(
            f"An agreement of {min_agreement} is not a share.", "Pass one between 0 and 1, such as 0.97."
        )
    if min_agreement == 1:
        raise GateError(
            "Every lossy model misses the budget of 100%: any rounding can flip a near tie.",
            "Ask for less, such as 0.99.",
        )


def _neighbours(drift: Drift, wanted: float) -> str:
    if not drift.clear_samples:
        return "; no picture has a clear nearest neighbour"
    agreement = f"{drift.clear_agreement:.1%} nearest-neighbour agreement (at least {wanted:.1%})"
    return f"; and {agreement} on the {drift.clear_samples} with a clear one"


@dataclass(frozen=True)
class Budget:
    """The gate of INT8 and of token merging."""

    min_agreement: float
    random_weights: bool

    @property
    def noise_limit(self) -> float:
        return NOISE_PER_DISAGREEMENT * (1 - self.min_agreement)

    def can_count_on(self, samples: int) -> bool:
        """Whether there are enough pictures for three to disagree within the budget, and at least 100."""
        return not self.random_weights and samples >= 100 and samples * (1 - self.min_agreement) >= 3 - 1e-9

    def judge_new(self, drift: Drift) -> Verdict:
        """For a model being made. Doubt counts against it, so that it also passes on other pictures."""
        return self._judge(drift, drift.noise_bound, "noise, at 95% confidence, up to", self.noise_limit)

    def judge(self, drift: Drift) -> Verdict:
        if self.can_count_on(drift.samples) or drift.embeddings:
            return self._judge(drift, drift.noise, "noise", REFERENCE_SLACK * self.noise_limit)
        return self._judge(drift, drift.noise, "noise", self.noise_limit)

    def _judge(self, drift: Drift, noise: float, noise_name: str, limit: float) -> Verdict:
        basis = f"{noise_name} {noise:.3f} (at most {limit:.3f})"
        wanted = f"(at least {self.min_agreement:.1%})"
        if drift.embeddings:
            cosine = 1 - EMBEDDING_DISTANCE_PER_DISAGREEMENT * (1 - self.min_agreement)
            basis = f"cosine {drift.cosine:.4f} (at least {cosine:.4f}), {basis}"
            passed = drift.cosine >= cosine and noise <= limit and drift.clear_agreement >= self.min_agreement
            return Verdict(passed, basis + _neighbours(drift, self.min_agreement))
        if self.random_weights:
            agreement, basis = math.inf, f"{basis} alone, since top-1 means nothing with random weights"
        elif self.can_count_on(drift.samples):
            agreement = drift.top1_agreement
            basis = f"top-1 agreement {agreement:.1%} {wanted} and {basis}"
        else:
            agreement = drift.clear_agreement
            basis = f"{basis}, since {drift.samples} samples are too few to measure agreement"
            if drift.clear_samples:
                clear = f"the {drift.clear_samples} with a clear answer"
                basis += f"; and {agreement:.1%} agreement {wanted} on {clear}"
        return Verdict(noise <= limit and agreement >= self.min_agreement, basis)
