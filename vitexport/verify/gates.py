"""How much drift each precision may have. docs/gates.md gives the reasons for the figures."""

import math
from dataclasses import dataclass, replace

from vitexport.errors import GateError, InputError
from vitexport.names import Outcome
from vitexport.verify.drift import Drift
from vitexport.verify.intervals import images_to_narrow, images_to_settle

FP32_MAX_ERROR = 1e-4
"""Of the largest output. Every other limit on error is on `Drift.relative_error`."""
FP16_ERROR = 0.04
ERROR_PER_DISAGREEMENT = 4.0
"""A budget of 3% disagreement allows a relative error of 0.12."""
BACKSTOP = 2
"""How many times its usual limit a figure may be, where another figure is the evidence."""
REFERENCE_SLACK = 1.5
"""Another kernel rounds the same INT8 file differently, which gives another error of the same size."""
FLOOR_ERROR, FLOOR_COSINE = 0.5, 0.9
"""No lossy file may miss both on the built-in photos. The error alone would be unfair to a specialised model,
whose outputs hardly differ between photos that are all foreign to it."""


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    basis: str
    more_images: int | None = None
    """How many would settle one that is inconclusive."""

    @classmethod
    def of(cls, holds: bool, basis: str) -> "Verdict":
        return cls("pass" if holds else "fail", basis)

    @property
    def passed(self) -> bool:
        return self.outcome != "fail"


def judge_fp32(drift: Drift) -> Verdict:
    spared = drift.agreement.tied_fraction
    error, peak, output = drift.largest_error(spared)
    limit = FP32_MAX_ERROR * peak
    basis = f"largest error {error:.1e}{output} (at most {limit:.1e})"
    if not spared:
        return Verdict.of(error <= limit, basis)
    rest = f"relative error {drift.relative_error:.4f} (at most {FP16_ERROR})"
    holds = error <= limit and drift.relative_error <= FP16_ERROR
    return Verdict.of(holds, f"{basis} on {1 - spared:.0%} of the images, and {rest} on all")


def judge_fp16(drift: Drift) -> Verdict:
    error = drift.relative_error
    holds = error <= FP16_ERROR
    basis = f"relative error {error:.4f}{drift.worst_output} (at most {FP16_ERROR})"
    if cosine := drift.agreement.fp16_cosine:
        holds = holds and drift.cosine >= cosine
        basis = f"cosine {drift.cosine:.6f} (at least {cosine}) and {basis}"
    if drift.agreement.has_many_ties:
        return Verdict.of(holds and drift.clear_agreement == 1, basis + _clear_cases(drift, 1))
    return Verdict.of(holds, basis)


def require_reachable(min_agreement: float | None) -> None:
    if min_agreement is not None and not 0 < min_agreement <= 1:
        raise InputError(
            f"An agreement of {min_agreement} is not a fraction.", "Pass one between 0 and 1, such as 0.97."
        )
    if min_agreement == 1:
        raise GateError(
            "Every lossy model misses the budget of 100%: any rounding can flip a near tie.",
            "Ask for less, such as 0.99.",
        )


def _clear_cases(drift: Drift, wanted: float) -> str:
    if not drift.clear_samples:
        return ""
    agreement = f"{drift.clear_agreement:.1%} agreement (at least {wanted:.1%})"
    return f"; {agreement} on the {drift.clear_samples} with a clear {drift.agreement.unit}"


@dataclass(frozen=True)
class Budget:
    """How often a file must agree with its reference, and the limits on its error that follow from that.

    Missing a limit fails. Holding them all is not yet a pass: only the agreement's interval can show that.
    """

    min_agreement: float
    random_weights: bool
    is_smoothed: bool = False
    """Whether the smoothed disagreement is the evidence, and the relative error only a backstop.

    Merging by a schedule mostly moves the logits of unlikely classes, so its error says little.
    """

    @property
    def error_limit(self) -> float:
        return ERROR_PER_DISAGREEMENT * (1 - self.min_agreement) * (BACKSTOP if self.is_smoothed else 1)

    @property
    def far(self) -> float:
        """With more error than this on the built-in photos, a file is not fit for images in general."""
        return max(REFERENCE_SLACK * self.error_limit, FP16_ERROR)

    def can_count_on(self, samples: int) -> bool:
        """Whether there are enough images for three to disagree within the budget, and at least 100."""
        return not self.random_weights and samples >= 100 and samples * (1 - self.min_agreement) >= 3 - 1e-9

    def judge_new(self, drift: Drift) -> Verdict:
        """For a model being made. Doubt counts against it, so that it also holds on other images."""
        if self.is_smoothed:
            return self.with_agreement(self._smoothed_limits(drift, is_new=True), drift)
        verdict = self._limits(
            drift, drift.relative_error_bound, "relative error, at 95% confidence, up to", self.error_limit
        )
        is_short = self._can_count(drift) and drift.top1_agreement < self.min_agreement
        if smoothed := self._second_opinion(drift):
            is_short = is_short or smoothed[0] > 1 - self.min_agreement
        verdict = self.with_agreement(verdict, drift)
        return Verdict.of(False, verdict.basis) if is_short and not drift.agreement.has_many_ties else verdict

    def distrusts(self, drift: Drift) -> bool:
        """Whether its agreement alone cannot speak for a file."""
        return drift.agreement.is_biased and not self.random_weights

    def confirm(self, verdict: Verdict, drift: Drift) -> Verdict:
        """The verdict on a new file whose agreement it distrusts, after the `drift` on more views.

        A search keeps the first file that gets through, which may be a lucky one. So doubt counts against it.
        """
        if not (smoothed := self._second_opinion(drift)):
            return verdict
        (estimate, margin), allowed = smoothed, 1 - self.min_agreement
        basis = (
            f"{verdict.basis}; on {drift.samples} views, smoothed disagreement {estimate:.3f}, "
            f"at 95% confidence up to {estimate + margin:.3f} (at most {allowed:.3f})"
        )
        return replace(verdict, basis=basis) if estimate + margin <= allowed else Verdict("fail", basis)

    def judge(self, drift: Drift) -> Verdict:
        if self.is_smoothed:
            return self.with_agreement(self._smoothed_limits(drift, is_new=False), drift)
        slack = REFERENCE_SLACK if self._can_count(drift) or drift.agreement.has_many_ties else 1
        return self.with_agreement(
            self._limits(drift, drift.relative_error, "relative error", slack * self.error_limit), drift
        )

    def judge_stored(
        self, drift: Drift, *, for_own_images: bool, made_with: float = math.inf, least: float = 0
    ) -> Verdict:
        """On the built-in photos, by absolute limits and by the error that the file was `made_with`.

        A file that was judged on the user's own images may be far off on these, down to the floor.
        The relative limit is never under `least`.
        """
        limits = [(max(REFERENCE_SLACK * made_with, least), f"from {made_with:.3f} when it was made")]
        if not for_own_images:
            limits.append((self.far, "for this budget"))
        if not drift.cosine >= FLOOR_COSINE:
            limits.append((FLOOR_ERROR, f"the floor for any file whose cosine is under {FLOOR_COSINE}"))
        limit, reason = min(limits)
        basis = f"relative error {drift.relative_error:.3f} (at most {limit:.3f}, {reason})"
        return self.with_agreement(Verdict.of(drift.relative_error <= limit, basis), drift, stored=True)

    def judge_float(self, verdict: Verdict, drift: Drift, *, stored: bool) -> Verdict:
        """FP32's and FP16's limits are tight enough to pass on, unless a prediction says otherwise."""
        if drift.top1_agreement >= self.min_agreement:
            return verdict
        return self.with_agreement(verdict, drift, stored=stored)

    def with_agreement(self, verdict: Verdict, drift: Drift, *, stored: bool = False) -> Verdict:
        """The verdict on its error, with what its agreement adds. `stored` is for the built-in photos."""
        agreement, (low, high) = drift.top1_agreement, drift.agreement_interval
        basis = (
            f"{verdict.basis}; {drift.agreement.name} {agreement:.1%} "
            f"(from {low:.1%} to {high:.1%}, against a budget of {self.min_agreement:.1%})"
        )
        is_disproved = high < self.min_agreement
        if smoothed := self._second_opinion(drift):
            estimate, margin = smoothed
            is_disproved |= max(agreement, 1 - estimate + margin) < self.min_agreement
            basis += f", smoothed disagreement {estimate:.3f} (give or take {margin:.3f})"
        if not verdict.passed:
            return Verdict("fail", basis)
        if low >= self.min_agreement:
            return self._borne_out(basis, drift) if self.distrusts(drift) else Verdict("pass", basis)
        if stored:  # They are no sample of the user's images, and half are textures that fit no class.
            return Verdict("inconclusive", basis, images_to_settle(1, self.min_agreement))
        if agreement < self.min_agreement and self.random_weights:
            return Verdict("inconclusive", f"{basis}, though top-1 means nothing with random weights")
        if agreement < self.min_agreement and drift.agreement.has_many_ties:
            return Verdict("inconclusive", f"{basis}, though that counts near ties between neighbours")
        if is_disproved:
            return Verdict("fail", basis)
        rate, images = drift.evidence if agreement > self.min_agreement else (agreement, drift.images)
        if images < drift.images:
            basis += f", where {images} of the {drift.images} images are not nearly the same as another"
        return Verdict("inconclusive", basis, images_to_settle(rate, self.min_agreement, images))

    def as_calibrated_on(self, verdict: Verdict) -> Verdict:
        """The images that a file was fitted to can show that it fails, but not that it holds."""
        if not verdict.passed:
            return verdict
        basis = f"{verdict.basis}; but all are calibration images, which are no evidence"
        return Verdict("inconclusive", basis, images_to_settle(1, self.min_agreement))

    def _can_count(self, drift: Drift) -> bool:
        return self.can_count_on(drift.samples) or (drift.agreement.is_evidence and not self.random_weights)

    def _second_opinion(self, drift: Drift) -> tuple[float, float] | None:
        """The smoothed disagreement and its margin, where they are needed and have enough to rest on."""
        return drift.smoothed_disagreement if self.distrusts(drift) and drift.agreement.is_evidence else None

    def _borne_out(self, basis: str, drift: Drift) -> Verdict:
        """A pass, if the smoothed disagreement shows it too."""
        if not (smoothed := self._second_opinion(drift)):
            return Verdict("inconclusive", f"{basis}, but the images have too few objects")
        room, margin = 1 - self.min_agreement - smoothed[0], smoothed[1]
        if margin <= room:
            return Verdict("pass", basis)
        more = images_to_narrow(margin, room, drift.images)
        return Verdict("inconclusive", f"{basis}, which may be over the budget", more)

    def _smoothed_limits(self, drift: Drift, *, is_new: bool) -> Verdict:
        (estimate, margin), allowed = drift.smoothed_disagreement, 1 - self.min_agreement
        limits = [("smoothed disagreement", estimate, allowed if is_new else allowed + margin)]
        if is_new:
            limits.append(("at 95% confidence up to", estimate + margin, BACKSTOP * allowed))
        limits.append(("relative error", drift.relative_error, self.error_limit))
        basis = ", ".join(f"{name} {value:.3f} (at most {limit:.3f})" for name, value, limit in limits)
        return Verdict.of(all(value <= limit for _, value, limit in limits), basis)

    def _limits(self, drift: Drift, error: float, name: str, limit: float) -> Verdict:
        holds, basis = error <= limit, f"{name} {error:.3f}{drift.worst_output} (at most {limit:.3f})"
        if fall := drift.agreement.cosine_per_disagreement:
            cosine = 1 - fall * (1 - self.min_agreement)
            holds = holds and drift.cosine >= cosine
            basis = f"cosine {drift.cosine:.4f} (at least {cosine:.4f}), {basis}"
        elif self.random_weights or self.can_count_on(drift.samples):
            return Verdict.of(holds, basis)
        holds = holds and drift.clear_agreement >= self.min_agreement
        return Verdict.of(holds, basis + _clear_cases(drift, self.min_agreement))
