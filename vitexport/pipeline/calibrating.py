"""Which images INT8 is calibrated on, and whether the model finds enough in them."""

import math
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.bundle.reading import Bundle, Floats
from vitexport.errors import InputError, warn
from vitexport.media.calibration import BETTER_CALIBRATION, BUILT_IN, CalibrationData, calibration_data
from vitexport.runtime.runner import Runner

LEAST_VARIETY = 0.2
"""docs/precision.md has the sets on either side of it."""
_IMAGES_FOR_VARIETY, _CLIPS_FOR_VARIETY, _FEWEST_FOR_VARIETY = 16, 6, 4


def read_calibration(bundle: Bundle, folder: Path | None) -> CalibrationData:
    return calibration_data(folder, bundle.manifest.preprocessing, bundle.manifest.input.shape[0])


def recorded_calibration(bundle: Bundle) -> CalibrationData:
    """What the bundle's INT8 was calibrated on, so that the user's images are never replaced unasked."""
    made = bundle.manifest.quantization
    if made is None or made.calibration == BUILT_IN:
        return read_calibration(bundle, None)
    folder = Path(made.calibration)
    if not folder.exists():
        raise InputError(
            f"INT8 was calibrated on {folder}, which is not here.",
            "Name those images, or others, with --calib DIR.",
        )
    data = read_calibration(bundle, folder)
    if data.sha256 != made.calibration_sha256:
        raise InputError(
            f"INT8 was calibrated on {folder}, whose images have changed since.",
            f"To use them as they are now, add --calib {shlex.quote(made.calibration)}",
        )
    warn(f"Calibrating on {folder}, as before. For other images, pass --calib DIR.")
    return data


def recorded_for_fp16(bundle: Bundle) -> CalibrationData | None:
    """FP16 takes only a few ranges from the images, and can do without them."""
    try:
        return recorded_calibration(bundle)
    except InputError as error:
        warn(f"FP16's ranges are measured on the built-in photos alone. {error.cause}")
        return None


def require_variety(bundle: Bundle, exact: Runner, data: CalibrationData) -> None:
    """Where the model gives every image the same outputs, so does a broken one, and the gate sees nothing."""
    manifest, paths = bundle.manifest, data.calibration.paths
    # A regression model's error is measured against its spread on these very images.
    if data.is_built_in or manifest.task == "regress" or len(paths) < _FEWEST_FOR_VARIETY:
        return
    count = min(len(paths), _CLIPS_FOR_VARIETY if manifest.preprocessing.frames else _IMAGES_FOR_VARIETY)
    batches = replace(data.calibration, paths=paths[:count], views=1)
    outputs = np.concatenate([exact.run(each) for each in progress.track(batches, "Judging the calibration")])
    own, stored = _spread(outputs), _spread(bundle.references()[1])
    if own < LEAST_VARIETY * stored:
        raise InputError(
            f"The calibration images are no evidence: the model hardly tells those in {data.source} apart. "
            f"Its outputs vary {own / stored:.0%} as much as on the built-in photos, "
            f"and {LEAST_VARIETY:.0%} is needed.",
            BETTER_CALIBRATION,
        )


def _spread(outputs: Floats) -> float:
    return math.sqrt(outputs.var(axis=0, ddof=1, dtype=np.float64).sum())
