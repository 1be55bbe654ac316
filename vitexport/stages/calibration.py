"""Which images INT8 is calibrated on, and whether the model finds enough in them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.backends.pipeline import Pipeline
from vitexport.bundle import Bundle, Floats, Graph, Pixels, Tensors
from vitexport.data.calibration import BETTER_CALIBRATION, CalibrationData, calibration_data
from vitexport.errors import InputError, opt, warn
from vitexport.names import BUILT_IN
from vitexport.tasks import task_of
from vitexport.verify.checks import rows

LEAST_VARIETY = 0.2
"""docs/gates.md has the sets on either side of it."""
_FEWEST_FOR_VARIETY, _FIRST_FOR_VARIETY, _MOST_FOR_VARIETY = 4, 12, 100


@dataclass(frozen=True)
class GraphFeeds:
    """Batches of samples, as all of a graph's inputs."""

    graph: Graph
    batches: progress.Counted[Pixels]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Tensors]:
        return map(self.graph.feeds, self.batches)


def read_calibration(bundle: Bundle, folder: Path | None) -> CalibrationData:
    return calibration_data(folder, bundle.manifest.preprocessing, bundle.manifest.input.shape[0])


def recorded_calibration(bundle: Bundle) -> CalibrationData:
    """What the bundle's INT8 was calibrated on, so that the user's images are never replaced unasked."""
    made = bundle.manifest.quantization
    if made is None and (fp8 := bundle.manifest.fp8) and fp8.calibration != BUILT_IN:
        raise InputError(
            f"FP8 was made with {fp8.calibration}.", f"Name those images, or others, with {opt.calib('DIR')}."
        )
    if made is None or made.calibration == BUILT_IN:
        return read_calibration(bundle, None)
    folder = Path(made.calibration)
    if not folder.exists():
        raise InputError(
            f"INT8 was calibrated on {folder}, which is not here.",
            f"Name those images, or others, with {opt.calib('DIR')}.",
        )
    data = read_calibration(bundle, folder)
    if data.sha256 != made.calibration_sha256:
        raise InputError(
            f"INT8 was calibrated on {folder}, whose images have changed since.",
            f"To use them as they are now, pass {opt.calib(made.calibration)}",
        )
    warn(f"Calibrating on {folder}, as before. For other images, pass {opt.calib('DIR')}.")
    return data


def require_variety(bundle: Bundle, exact: Pipeline, data: CalibrationData) -> None:
    """Where the model gives every image the same outputs, so does a broken one, and the gate sees nothing."""
    manifest, images = bundle.manifest, replace(data.calibration, views=1)
    task = task_of(manifest)
    is_exempt = (manifest.random_weights or not task.needs_varied_outputs) and not data.are_nearly_the_same
    if data.is_built_in or is_exempt or len(images.paths) < _FEWEST_FOR_VARIETY:
        return
    stored, outputs = _spread(bundle.references()[1]), np.empty((0, task.flat.thinned.width), np.float32)
    # Most sets show it at once. A rare class may take longer. A specialised model may give wild outputs on
    # the built-in photos, which dwarf those on its own, so the spread is not the only sign.
    first = replace(images, paths=images.paths[:_MOST_FOR_VARIETY])
    for batch in progress.track(first, "Judging the images"):
        outputs = np.concatenate([outputs, task.flat.thin(rows(exact, batch))])
        has_enough = len(outputs) >= min(_FIRST_FOR_VARIETY, len(images.paths))
        if has_enough and (_spread(outputs) >= LEAST_VARIETY * stored or task.tells_apart(outputs)):
            return
    alike = "they are nearly the same, and " * data.are_nearly_the_same
    raise InputError(
        f"The calibration images in {data.source} are no evidence: {alike}"
        "the model hardly tells them apart. "
        f"Its outputs vary {_spread(outputs) / stored:.0%} as much as on the built-in photos, "
        f"and {LEAST_VARIETY:.0%} is needed.",
        BETTER_CALIBRATION,
    )


def _spread(outputs: Floats) -> float:
    return math.sqrt(outputs.var(axis=0, ddof=1, dtype=np.float64).sum())
