"""fp32.onnx to both INT8 files, with layers put back to float until both hold the budget."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vitexport import progress
from vitexport.bundle.names import INT8_CPU, onnx_name
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Check, Quantization
from vitexport.bundle.writing import Draft
from vitexport.errors import GateError, warn
from vitexport.evaluate.gates import Budget
from vitexport.graph import files
from vitexport.media.calibration import CalibrationData, Inputs
from vitexport.pipeline import verification
from vitexport.pipeline.fp16_stage import range_pictures
from vitexport.precision.cpu_form import cpu_form
from vitexport.precision.int8 import candidates
from vitexport.precision.integer_model import make_integer_model
from vitexport.precision.tensorrt_form import tensorrt_form
from vitexport.runtime.choice import open_runner


def add_int8(draft: Draft, data: CalibrationData, min_agreement: float) -> None:
    with open_runner(draft, "fp32", "cpu") as runner:
        logits = np.concatenate(
            [runner.run(batch) for batch in progress.track(data.held_out, "Running fp32")]
        )
    trial = _Trial(draft, Budget(min_agreement, draft.manifest.random_weights), data.held_out, logits)

    model = files.load(draft.file(onnx_name("fp32")))
    for candidate in candidates(model, data.calibration.halves()):
        integer_model = make_integer_model(model, candidate.grids)
        check = trial.write_and_check(INT8_CPU, cpu_form(integer_model))
        if check.passed:
            pictures = progress.track(range_pictures(draft, data), "Measuring ranges")
            check = trial.write_and_check(onnx_name("int8"), tensorrt_form(integer_model, pictures))
        del integer_model
        if check.passed:
            break
    else:
        raise GateError(
            f"Even one INT8 layer misses the budget of {min_agreement:.1%} agreement: "
            f"{check.basis}. Nothing was written.",
            "Lower --min-agreement, calibrate on more pictures like the real ones, or use FP16.",
        )

    if candidate.integer_share < 0.5:
        warn(f"Only {candidate.integer_share:.0%} of the multiply-adds are INT8: it gains little or nothing.")
    elsewhere = draft.manifest.files[INT8_CPU].reference_noise or 0.0
    if elsewhere > trial.budget.noise_limit:
        warn(
            f"INT8 holds the budget on the held-out pictures, but not on the stored photos "
            f"(noise {elsewhere:.2f}). Use it only on pictures like the calibration's."
        )
    draft.update(
        quantization=Quantization(
            calibration=data.source,
            calibration_sha256=data.sha256,
            calibration_pictures=len(data.calibration.paths),
            held_out_pictures=len(data.held_out.paths),
            min_agreement=min_agreement,
            int8_layers=tuple(candidate.grids),
            float_layers=tuple(candidate.float_layers),
            int8_share=round(candidate.integer_share, 3),
        )
    )


@dataclass(frozen=True)
class _Trial:
    """The held-out pictures, and the logits that fp32.onnx, itself checked against PyTorch, gives on them."""

    draft: Draft
    budget: Budget
    inputs: Inputs
    logits: Floats

    def write_and_check(self, name: str, model: ir.Model) -> Check:
        """It is the very file that would be kept that runs."""
        draft = self.draft
        files.save(model, draft.stage(name))
        del model
        files.validate(draft.stage(name))
        draft.record(name)
        for_cpu = name == INT8_CPU
        runner = open_runner(draft, "int8", "cpu") if for_cpu else verification.rounding_runner(draft, "int8")
        with runner:
            drift = verification.new_drift(draft, anchors=draft.references()[1])
            verification.measure(runner, self.inputs, self.logits, drift)
            check = verification.to_check(runner, verification.FP32_FILE, drift, self.budget.judge_new(drift))
            if check.passed:
                noise = verification.measure_on_references(draft, runner).noise
                if not np.isfinite(noise):
                    return check.model_copy(update={"passed": False, "basis": "NaN on the stored pictures"})
                draft.annotate(name, check, reference_noise=noise)
        return check
