"""What a lossy step is given, and how it is judged: by a budget, on images that it was not fitted to."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from vitexport import progress
from vitexport.backends.choice import open_pipeline
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Bundle, Check, Draft, Floats, Size
from vitexport.data.calibration import CalibrationData, Inputs
from vitexport.errors import InputError, opt
from vitexport.stages.calibration import require_variety
from vitexport.targets import FIRST_OPSET_WITH_FP8
from vitexport.tasks import task_of
from vitexport.verify import checks
from vitexport.verify.drift import Drift

if TYPE_CHECKING:
    from vitexport.precision.int8.search import Candidate


class HeldOut:
    def __init__(self, bundle: Bundle, data: CalibrationData | None, min_agreement: float) -> None:
        """Without any data, the built-in photos judge."""
        self.budget, self.data = checks.budget(bundle.manifest, min_agreement), data
        self._exact: dict[tuple[Size, int], Floats] = {}
        """What the unmerged float model gives, by the input size and the views of each image."""
        if data:
            with open_pipeline(bundle, RunSpec(bundle.manifest.exact)) as exact:
                require_variety(bundle, exact, data)
                key = exact.manifest.preprocessing.size, data.held_out.views
                self._exact[key] = _run(exact, data.held_out)

    @property
    def has_own_images(self) -> bool:
        return bool(self.data and not self.data.is_built_in)

    def measure(self, bundle: Bundle, pipeline: Pipeline, *, with_more_views: bool = False) -> Drift:
        if self.data is None:
            return checks.measure_on_references(bundle, pipeline)
        size = pipeline.spec.size
        inputs = replace(self.data.held_out, preprocessing=pipeline.manifest.preprocessing)
        inputs = inputs.with_more_views() if with_more_views else inputs
        if (key := (inputs.preprocessing.size, inputs.views)) not in self._exact:
            with open_pipeline(bundle, RunSpec(bundle.manifest.exact, size=size)) as exact:
                self._exact[key] = _run(exact, inputs)
        drift = checks.new_drift(pipeline.manifest, bundle.references(size)[1], inputs.views)
        drift.rest_on(self.data.different_held_out)
        return checks.measure(pipeline, inputs, self._exact[key], drift)

    def judge(self, bundle: Bundle, pipeline: Pipeline) -> Check:
        """A smoothed disagreement is taken over more views of each image.

        A detector is slow, so it is spared those if it fails without them, as most of a search's do.
        """
        budget = checks.budget(bundle.manifest, self.budget.min_agreement, pipeline.merging)
        drift, sized = self.measure(bundle, pipeline, with_more_views=budget.is_smoothed), pipeline.manifest
        reference = sized.graph.onnx(bundle.manifest.exact) if self.data else checks.stored_reference(sized)
        verdict = budget.judge_new(drift)
        if verdict.passed and budget.distrusts(drift):
            has_more = self.data and self.data.held_out.with_more_views() != self.data.held_out
            more = self.measure(bundle, pipeline, with_more_views=True) if has_more else drift
            verdict = budget.confirm(verdict, more)
        return checks.to_check(pipeline, reference, drift, verdict)

    def check_files(self, draft: Draft, spec: RunSpec, *, for_cpu: bool) -> Check:
        """It is the very files that would be kept that run. A pass is recorded with them."""
        with (open_pipeline if for_cpu else checks.open_rounding)(draft, spec) as pipeline:
            if not (check := self.judge(draft, pipeline)).passed:
                return check
            drift = checks.measure_on_references(draft, pipeline)
        budget = checks.budget(draft.manifest, self.budget.min_agreement, pipeline.merging)
        stored = budget.judge_stored(drift, for_own_images=self.has_own_images)
        if not stored.passed:
            failed = checks.to_check(pipeline, checks.stored_reference(draft.manifest), drift, stored)
            return failed.model_copy(update={"basis": f"on the built-in photos, {stored.basis}"})
        names = [each.onnx(spec.variant, for_cpu=for_cpu) for each in spec.graphs(draft.manifest)]
        draft.annotate(names, check, reference_noise=drift.relative_error)
        return check


def _run(exact: Pipeline, inputs: Inputs) -> Floats:
    thin = task_of(exact.manifest).flat.thin
    return np.concatenate([thin(checks.rows(exact, each)) for each in progress.track(inputs, "Running fp32")])


@dataclass(frozen=True)
class Conversion:
    """How to make a precision. Images and a budget that are left out are those the bundle was made with."""

    data: CalibrationData | None = None
    min_agreement: float | None = None
    keep_float: tuple[str, ...] = ()
    held_out: HeldOut | None = None
    """If one has been prepared already, from the same images and budget."""
    candidate: "Candidate | None" = None
    """The INT8 layers and their scales, if a search has chosen them already."""


def require_fp8_opset(opset: int) -> None:
    if opset < FIRST_OPSET_WITH_FP8:
        raise InputError(
            f"Opset {opset} has no FP8.", f"Export with {opt.opset(FIRST_OPSET_WITH_FP8)} or later."
        )
