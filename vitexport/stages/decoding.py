"""Recording whether fast decoding holds for a model, which is what `decode="auto"` goes by."""

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle import Draft
from vitexport.data.calibration import CalibrationData, stored_inputs
from vitexport.verify.decoding import check_fast_decoding

_MOST_IMAGES, _MOST_CLIPS = 24, 6


def add_decoding_checks(draft: Draft, data: CalibrationData | None) -> None:
    """A failure stops nothing: such inputs are then decoded exactly."""
    preprocessing = draft.manifest.preprocessing
    paths = data.calibration.paths if data and not data.is_built_in else ()
    paths = [*paths, *stored_inputs(preprocessing).paths][
        : _MOST_CLIPS if preprocessing.frames else _MOST_IMAGES
    ]
    with open_pipeline(draft, RunSpec(draft.manifest.exact)) as pipeline:
        draft.update(fast_decoding=check_fast_decoding(draft, pipeline, paths, is_new=True))
