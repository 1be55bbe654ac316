"""`vitexport.quantize`."""

from collections.abc import Sequence
from pathlib import Path

from vitexport.api.options import parse_names
from vitexport.bundle import Bundle, StrPath, conversion_step, editing, one_precision
from vitexport.errors import InputError, opt
from vitexport.names import Precision
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import Conversion
from vitexport.stages.precision import add_precision
from vitexport.verify.gates import require_reachable


def quantize(
    bundle: StrPath,
    *,
    calib: StrPath | None = None,
    min_agreement: float | None = None,
    fp16: bool = False,
    keep_float: str | Sequence[str] | None = None,
    fp8: bool = False,
    precision: Precision | None = None,
) -> Bundle:
    """Add INT8 to a bundle, calibrated on a folder of images.

    The images and the budget are by default the bundle's own, or else the built-in photos and 0.97.
    With `fp16`, `fp8` or another `precision`, that is added in place of INT8.
    `keep_float` names layers to leave out.
    """
    require_reachable(min_agreement)
    precision = one_precision("int8", precision, fp16=fp16, fp8=fp8)
    if precision == "fp32":
        raise InputError("Every bundle has FP32.", f"Name another {opt.precision}.")
    if precision == "fp16" and min_agreement is not None:
        raise InputError(
            "FP16 has a fixed gate, and no budget.", f"Leave out {opt.min_agreement}, or {opt.fp16}."
        )
    with editing(bundle) as draft:
        data = None if calib is None else read_calibration(draft, Path(calib))
        add_precision(draft, precision, Conversion(data, min_agreement, parse_names(keep_float)))
        draft.add_step(conversion_step(draft.manifest, precision, calib, min_agreement))
        return draft.commit()
