"""The float model to checked FP16 files."""

import numpy as np

from vitexport import progress
from vitexport.backends.runner import specs_of
from vitexport.bundle import Bundle, Draft, Form, Size, Variant
from vitexport.data.calibration import CalibrationData
from vitexport.errors import InputError, opt, warn
from vitexport.graph.files import load_fp32
from vitexport.precision import layer_names
from vitexport.precision.fp16 import convert_to_fp16
from vitexport.stages.calibration import recorded_calibration
from vitexport.stages.conversion import Conversion
from vitexport.stages.staging import check_files, range_feeds, write_model
from vitexport.tasks import task_of
from vitexport.verify.checks import open_rounding

_HARDLY = 0.02
"""FP16 rounds by 1 part in 2,000, so a few roundings then come to the gate's whole limit."""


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
        check_files(draft, spec, _cause_of_drift(draft, spec.size), open_rounding)


def _cause_of_drift(bundle: Bundle, size: Size | None) -> str:
    """Error is measured against how much the outputs vary, so where they hardly do, any rounding is large."""
    outputs = task_of(bundle.manifest.at(size)).flat.thinned.split(bundle.references(size)[1]).values()
    spreads = (np.sqrt(each.var(axis=0).mean() / np.square(each).mean()) for each in outputs if each.any())
    if (spread := min(spreads, default=0)) < _HARDLY:
        return (
            f"Its outputs hardly vary between the built-in photos, by {spread:.1e} of their size, which is "
            "little more than FP16's rounding. Check that it is trained, and its preprocessing. Or use FP32."
        )
    return f"This model needs more precision than FP16 has: use FP32, or {opt.keep_float}."


def _recorded_images(bundle: Bundle) -> CalibrationData | None:
    """FP16 takes only a few ranges from the images, and can do without them."""
    try:
        return recorded_calibration(bundle) if bundle.manifest.quantization else None
    except InputError as error:
        warn(f"FP16's ranges are measured on the built-in photos alone. {error.cause}")
        return None
