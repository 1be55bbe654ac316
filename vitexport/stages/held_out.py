"""Judging a lossy model by the accuracy budget, on images that it was not fitted to."""

from dataclasses import dataclass, field, replace

import numpy as np

from vitexport import progress
from vitexport.backends.choice import open_runner
from vitexport.backends.runner import Runner, RunSpec
from vitexport.bundle.reading import Bundle, Floats, Pixels
from vitexport.bundle.records import Check, Merging
from vitexport.bundle.variants import Variant
from vitexport.bundle.writing import Draft
from vitexport.data.calibration import CalibrationData
from vitexport.stages.calibration import require_variety
from vitexport.verify import budgets, checks
from vitexport.verify.drift import Drift
from vitexport.verify.gates import Budget


@dataclass(frozen=True)
class HeldOut:
    budget: Budget
    inputs: progress.Counted[Pixels]
    outputs: Floats
    """What the unmerged float model gives on them."""
    anchors: Floats | None
    """The stored outputs, unless those are `outputs` themselves."""
    data: CalibrationData | None = None
    _smoothed: list["HeldOut"] = field(default_factory=list, repr=False, compare=False)

    @classmethod
    def prepare(cls, bundle: Bundle, data: CalibrationData | None, min_agreement: float) -> "HeldOut":
        """On the held-out images, or without any on the stored ones."""
        budget, (stored, wanted) = budgets.budget(bundle.manifest, min_agreement), bundle.references()
        if data is None:
            batches = list(checks.in_batches(stored, bundle.manifest.input.batches))
            return cls(budget, batches, wanted, None)
        with open_runner(bundle, RunSpec(bundle.manifest.exact)) as runner:
            require_variety(bundle, runner, data)
            return cls(budget, data.held_out, _run(bundle, runner, data.held_out), wanted, data)

    def fitting(self, bundle: Bundle, merging: Merging | None) -> "HeldOut":
        """For a model that merges so. The smoothed disagreement is taken over more views of each image."""
        budget = budgets.budget(bundle.manifest, self.budget.min_agreement, merging)
        if budget == self.budget or self.data is None:
            return replace(self, budget=budget)
        if not self._smoothed:
            data = replace(self.data, held_out=self.data.held_out.with_more_views())
            with open_runner(bundle, RunSpec(bundle.manifest.exact)) as runner:
                self._smoothed.append(
                    HeldOut(budget, data.held_out, _run(bundle, runner, data.held_out), self.anchors, data)
                )
        return self._smoothed[0]

    @property
    def has_own_images(self) -> bool:
        return bool(self.data and not self.data.is_built_in)

    def measure(self, bundle: Bundle, runner: Runner) -> Drift:
        drift = checks.new_drift(bundle, self.anchors, self.data.held_out.views if self.data else 1)
        if self.data:
            drift.rest_on(self.data.different_held_out)
        return checks.measure(runner, self.inputs, self.outputs, drift)

    def judge(self, bundle: Bundle, runner: Runner) -> Check:
        fitting = self.fitting(bundle, runner.merging)
        drift = fitting.measure(bundle, runner)
        reference = bundle.manifest.exact.onnx
        if self.anchors is None:
            reference = budgets.stored_reference(bundle.manifest)
        return checks.to_check(runner, reference, drift, fitting.budget.judge_new(drift))

    def check_files(self, draft: Draft, variant: Variant, *, for_cpu: bool) -> Check:
        """It is the very files that would be kept that run. A pass is recorded with them."""
        with (open_runner if for_cpu else checks.rounding_runner)(draft, RunSpec(variant)) as runner:
            if not (check := self.judge(draft, runner)).passed:
                return check
            drift = checks.measure_on_references(draft, runner)
        budget = self.fitting(draft, runner.merging).budget
        stored = budget.judge_stored(drift, for_own_images=self.has_own_images)
        if not stored.passed:
            failed = checks.to_check(runner, budgets.stored_reference(draft.manifest), drift, stored)
            return failed.model_copy(update={"basis": f"on the built-in photos, {stored.basis}"})
        name = variant.cpu_onnx if for_cpu else variant.onnx
        draft.annotate(name, check, reference_noise=drift.relative_error)
        return check


def _run(bundle: Bundle, exact: Runner, inputs: progress.Counted[Pixels]) -> Floats:
    thin = bundle.manifest.layout.thin
    return np.concatenate([thin(exact.run(batch)) for batch in progress.track(inputs, "Running fp32")])
