"""What the `add` of each precision is told."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vitexport.data.calibration import CalibrationData
from vitexport.errors import InputError, opt
from vitexport.stages.held_out import HeldOut
from vitexport.targets import FIRST_OPSET_WITH_FP8

if TYPE_CHECKING:
    from vitexport.precision.int8.search import Candidate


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
