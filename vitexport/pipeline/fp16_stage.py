"""fp32.onnx to a checked fp16.onnx."""

import math
from itertools import islice

from vitexport import progress
from vitexport.bundle.names import onnx_name
from vitexport.bundle.reading import Bundle, Pixels
from vitexport.bundle.writing import Draft
from vitexport.graph import files
from vitexport.media.calibration import CalibrationData
from vitexport.pipeline.staging import write_model
from vitexport.pipeline.verification import check_on_references, enforce, in_batches, rounding_runner
from vitexport.precision.fp16 import convert_to_fp16

_OWN_PICTURES = 16


def range_pictures(bundle: Bundle, data: CalibrationData | None) -> list[Pixels]:
    """What FP16's ranges are measured on: the stored pictures, and some of the user's."""
    size = bundle.manifest.input.shape[0]
    own = islice(data.calibration, math.ceil(_OWN_PICTURES / size)) if data and not data.is_built_in else ()
    return [*in_batches(bundle.references()[0], range(size, size + 1)), *own]


def add_fp16(draft: Draft, data: CalibrationData | None) -> None:
    name = onnx_name("fp16")
    model = files.load(draft.file(onnx_name("fp32")))
    convert_to_fp16(model, progress.track(range_pictures(draft, data), "Measuring ranges"))
    write_model(draft, name, model)
    del model
    with rounding_runner(draft, "fp16") as runner:
        check = check_on_references(draft, runner)
    draft.annotate(name, enforce(check, "This model needs more precision than FP16 has: use FP32."))
