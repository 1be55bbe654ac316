"""How much each of the images given to a check can show."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from vitexport.bundle import Manifest
from vitexport.data.calibration import fingerprints_in
from vitexport.data.datasets import Sample
from vitexport.data.fingerprints import Seen
from vitexport.errors import InputError, warn
from vitexport.names import BUILT_IN
from vitexport.phrases import first_few

T = TypeVar("T")
Kind = Literal["new", "similar", "calibration", "duplicate"]
"""A similar image is measured, since a small defect may be all that matters in it. But it may also be a
recompressed copy, so it brings a pass no nearer."""


@dataclass(frozen=True)
class LeftOut:
    duplicates: list[str] = field(default_factory=list)
    calibration: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Each one's error, which names it."""


class Evidence:
    def __init__(self, manifest: Manifest, *, has_int8: bool) -> None:
        self.left_out = LeftOut()
        self._similar: list[str] = []
        self._files = set[tuple[str, int | None]]()
        self._by_label = defaultdict[int | None, Seen](Seen)
        self._calibration = frozenset(_calibration_fingerprints(manifest) if has_int8 else ())
        self._like_calibration = Seen(self._calibration)

    def unless_unreadable(self, result: T | InputError) -> T:
        if isinstance(result, InputError):
            self.left_out.unreadable.append(str(result))
            raise result
        return result

    def sort(self, sample: Sample, fingerprint: str) -> Kind:
        if (fingerprint, sample.label) in self._files:
            self.left_out.duplicates.append(str(sample.path))
            return "duplicate"
        self._files.add((fingerprint, sample.label))
        if fingerprint in self._calibration:
            self.left_out.calibration.append(str(sample.path))
            return "calibration"
        if fingerprint in self._like_calibration or not self._by_label[sample.label].add(fingerprint):
            self._similar.append(str(sample.path))
            return "similar"
        return "new"

    def note(self, has_others: bool) -> None:
        if copies := self.left_out.duplicates:
            warn(f"Duplicates count once. Left out: {first_few(copies)}.")
        if known := self.left_out.calibration:
            fate = "are left out" if has_others else "cannot show that it holds"
            warn(f"INT8 was calibrated on {len(known)} of these images, which {fate}: {first_few(known)}.")
        if similar := self._similar:
            what = "another" + " or as a calibration image" * bool(self._calibration)
            warn(
                f"Images that are nearly the same as {what} "
                f"are measured, but are no further evidence for a pass: {first_few(similar)}."
            )


def _calibration_fingerprints(manifest: Manifest) -> Sequence[str]:
    if (made := manifest.quantization) is None:
        return manifest.candidate_fingerprints
    if made.fingerprints:
        return made.fingerprints
    # Earlier releases recorded only the folder.
    folder = None if made.calibration == BUILT_IN else Path(made.calibration)
    with suppress(InputError):
        return fingerprints_in(folder, manifest.preprocessing)
    warn(f"{made.calibration} is not here, so any of these images that INT8 was calibrated on go unnoticed.")
    return ()
