"""An int8.onnx with FP16 scales, as earlier releases wrote it, to a checked one with FP32 scales."""

from vitexport.bundle.names import checked_half, onnx_name
from vitexport.bundle.writing import Draft
from vitexport.errors import warn
from vitexport.graph import files
from vitexport.pipeline import verification
from vitexport.pipeline.staging import write_model
from vitexport.precision.tensorrt_form import widen_scales


def upgrade_int8(draft: Draft) -> None:
    """The integers stay, so it needs no calibration images and is held to the old file's noise."""
    before = draft.manifest
    assert before.quantization is not None
    for half in (None, *before.halves):
        model = files.load(draft.file(onnx_name("int8", half)))
        widen_scales(model)
        write_model(draft, onnx_name("int8", half), model)
    for streams in (False, True) if before.halves else (False,):
        name = onnx_name("int8", checked_half(streams))
        with verification.rounding_runner(draft, "int8", streams=streams) as runner:
            drift = verification.measure_on_references(draft, runner)
            check = verification.check_as_made(before, runner, drift, name)
        verification.enforce(check, f"Make it anew: {draft.command_to_add('int8')}")
        draft.annotate(name, check, reference_noise=drift.noise)
    draft.update(quantization=before.quantization.model_copy(update={"scale_type": "fp32"}))
    warn("int8.onnx had FP16 scales, which overflow in TensorRT. It is rewritten with FP32 scales.")
