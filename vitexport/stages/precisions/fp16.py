"""The float model to checked FP16 files."""

from vitexport import progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import Bundle, Draft, Form, Variant
from vitexport.data.calibration import CalibrationData
from vitexport.errors import InputError, opt, warn
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.fp16 import convert_to_fp16
from vitexport.stages.calibration import recorded_calibration
from vitexport.stages.conversion import Conversion
from vitexport.stages.staging import check_files, range_feeds, write_model
from vitexport.verify.checks import open_rounding


def add(draft: Draft, conversion: Conversion, form: Form | None = None) -> None:
    data = conversion.data or _recorded_images(draft)
    for spec in specs_of(draft.manifest, Variant("fp16", form)):
        for graph, feeds in range_feeds(draft, spec, data):
            model = load_fp32(draft, graph, spec.variant)
            if graph == draft.manifest.graph:
                layer_names.require_known(model, conversion.keep_float)
            kept = layer_names.named_nodes(model, conversion.keep_float)
            convert_to_fp16(model, progress.track(feeds, "Measuring ranges"), kept)
            write_model(draft, graph, spec.variant, model)
            del model, kept
        fix = f"This model needs more precision than FP16 has: use FP32, or {opt.keep_float}."
        check_files(draft, spec, fix, open_rounding)


def _recorded_images(bundle: Bundle) -> CalibrationData | None:
    """FP16 takes only a few ranges from the images, and can do without them."""
    try:
        return recorded_calibration(bundle) if bundle.manifest.quantization else None
    except InputError as error:
        warn(f"FP16's ranges are measured on the built-in photos alone. {error.cause}")
        return None
