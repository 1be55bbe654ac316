"""fp32.onnx to a checked fp16.onnx."""

import math
from collections.abc import Sequence
from itertools import islice

from vitexport import progress
from vitexport.bundle.reading import Bundle, Pixels
from vitexport.bundle.variants import Form, Variant
from vitexport.bundle.writing import Draft
from vitexport.data.calibration import CalibrationData
from vitexport.errors import InputError, warn
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.fp16 import convert_to_fp16
from vitexport.stages.calibration import recorded_calibration
from vitexport.stages.precision import Conversion
from vitexport.stages.staging import check_file, inputs_by_part, write_model
from vitexport.verify.checks import in_batches, rounding_runner

_OWN_IMAGES, _OWN_CLIPS = 16, 4


def range_images(bundle: Bundle, data: CalibrationData | None) -> list[Pixels]:
    """What FP16's ranges are measured on: the stored images, and some of the user's."""
    size = bundle.manifest.input.shape[0]
    count = _OWN_CLIPS if bundle.manifest.preprocessing.frames else _OWN_IMAGES
    own = islice(data.calibration, math.ceil(count / size)) if data and not data.is_built_in else ()
    return [*in_batches(bundle.references()[0], range(size, size + 1)), *own]


def add(draft: Draft, conversion: Conversion, form: Form | None = None) -> None:
    images = range_images(draft, conversion.data or _recorded_images(draft))
    for variant in draft.manifest.variants("fp16", form):
        for part, inputs in inputs_by_part(draft, variant, images).items():
            _write(draft, part, inputs, conversion.keep_float)
        fix = "This model needs more precision than FP16 has: use FP32, or `keep_float`."
        check_file(draft, variant, fix, rounding_runner)


def _recorded_images(bundle: Bundle) -> CalibrationData | None:
    """FP16 takes only a few ranges from the images, and can do without them."""
    try:
        return recorded_calibration(bundle) if bundle.manifest.quantization else None
    except InputError as error:
        warn(f"FP16's ranges are measured on the built-in photos alone. {error.cause}")
        return None


def _write(draft: Draft, part: Variant, inputs: list[Pixels], keep_float: Sequence[str]) -> None:
    model = load_fp32(draft, part)
    if not part.encoder:
        layer_names.require_known(model, keep_float)
    kept = layer_names.named_nodes(model, keep_float)
    convert_to_fp16(model, progress.track(inputs, "Measuring ranges"), kept)
    write_model(draft, part.onnx, model)
