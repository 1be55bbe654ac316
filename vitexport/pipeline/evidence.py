"""Which of the images given to a check are evidence: not copies, and not those that INT8 was fitted to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vitexport.bundle.records import Manifest
from vitexport.errors import InputError, warn
from vitexport.media.calibration import BUILT_IN, fingerprints_in
from vitexport.media.fingerprints import Seen

_MOST_NAMED = 3


@dataclass(frozen=True)
class LeftOut:
    duplicates: list[str] = field(default_factory=list)
    calibration: list[str] = field(default_factory=list)


class Evidence:
    def __init__(self, manifest: Manifest, *, has_int8: bool) -> None:
        self.left_out = LeftOut()
        self._seen = Seen()
        self._calibration = Seen(_calibration_fingerprints(manifest) if has_int8 else ())

    def sort(self, path: Path, fingerprint: str) -> Literal["new", "duplicate", "calibration"]:
        if not self._seen.add(fingerprint):
            self.left_out.duplicates.append(str(path))
            return "duplicate"
        if fingerprint in self._calibration:
            self.left_out.calibration.append(str(path))
            return "calibration"
        return "new"

    def note(self, has_new: bool) -> None:
        if copies := self.left_out.duplicates:
            warn(f"Copies and near copies count once, so {len(copies)} are left out: {_named(copies)}.")
        if known := self.left_out.calibration:
            fate = "are left out" if has_new else "cannot show that it holds"
            warn(f"INT8 was calibrated on {len(known)} of these images, which {fate}: {_named(known)}.")


def _calibration_fingerprints(manifest: Manifest) -> Sequence[str]:
    made = manifest.quantization
    assert made is not None
    if made.fingerprints:
        return made.fingerprints
    # Earlier releases recorded only the folder.
    with suppress(InputError):
        return fingerprints_in(
            None if made.calibration == BUILT_IN else Path(made.calibration), manifest.preprocessing
        )
    warn(f"{made.calibration} is not here, so any of these images that INT8 was calibrated on go unnoticed.")
    return ()


def _named(paths: list[str]) -> str:
    return ", ".join(paths[:_MOST_NAMED]) + f" and {len(paths) - _MOST_NAMED} more" * (
        len(paths) > _MOST_NAMED
    )
