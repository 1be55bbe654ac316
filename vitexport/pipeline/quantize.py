"""`vitexport.quantize`."""

from pathlib import Path

from vitexport.bundle.names import DEFAULT_MIN_AGREEMENT
from vitexport.bundle.reading import Bundle, StrPath
from vitexport.bundle.writing import editing
from vitexport.errors import GateError, InputError
from vitexport.media.calibration import calibration_data
from vitexport.pipeline import tooling


def quantize(
    bundle: StrPath, *, calib: StrPath | None = None, min_agreement: float = DEFAULT_MIN_AGREEMENT
) -> Bundle:
    """Add INT8 to a bundle, calibrated on a folder of pictures or else on the built-in photos."""
    if not 0 < min_agreement <= 1:
        raise InputError(
            f"An agreement of {min_agreement} is not a share.", "Pass one between 0 and 1, such as 0.97."
        )
    if min_agreement == 1:
        raise GateError(
            "Every INT8 model misses the budget of 100%: any rounding can flip a near tie.",
            "Ask for less, such as 0.99.",
        )
    with editing(bundle) as draft:
        tooling.require_onnx_tooling()
        from vitexport.pipeline.int8_stage import add_int8

        pictures = None if calib is None else Path(calib)
        data = calibration_data(pictures, draft.manifest.preprocessing, draft.manifest.input.shape[0])
        add_int8(draft, data, min_agreement)
        return draft.commit()
