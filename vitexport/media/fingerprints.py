"""Knowing an image again after it was renamed, recompressed or resized, and knowing an empty one."""

import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from vitexport.bundle.reading import Floats

_SIDE, _LENGTH = 16, 16
_SAME_FRACTION, _SAME_LEVELS = 0.05, 1.0
"""Thumbnails are the same within this fraction of their contrast, or this many levels of 255."""
_FLAT_SIDE, _FLAT_LEVELS = 56, 2.0
"""At this size a sensor's noise has averaged out, and a fine texture has not."""

# From a hash, since NumPy does not promise the same random numbers in every version.
_BITS = np.frombuffer(hashlib.shake_256(b"vitexport").digest(3 * _SIDE**2 * _LENGTH), np.uint8) & 1
_DIRECTIONS = (2.0 * _BITS.reshape(-1, _LENGTH) - 1) / np.sqrt(_BITS.size)


def fingerprint(image: Image.Image) -> str:
    """A thumbnail's random projection. It keeps RMS distances, and is too short to show the image."""
    thumbnail = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BOX), np.float64).ravel()
    projection = (thumbnail - thumbnail.mean()) @ _DIRECTIONS
    return projection.astype("<f2").tobytes().hex()


def is_flat(image: Image.Image) -> bool:
    small = np.asarray(image.resize((_FLAT_SIDE, _FLAT_SIDE), Image.Resampling.BOX), np.float64)
    return bool(small.std(axis=(0, 1)).max() < _FLAT_LEVELS)


class Seen:
    """A set of fingerprints, which also holds whatever is nearly the same as one of them."""

    def __init__(self, fingerprints: Iterable[str] = ()) -> None:
        self._rows = np.array(list(map(_decoded, fingerprints)), np.float32).reshape(-1, _LENGTH)

    def __contains__(self, fingerprint: str) -> bool:
        row = _decoded(fingerprint)
        near = max(_SAME_FRACTION * float(np.linalg.norm(row)), _SAME_LEVELS)
        return bool((np.linalg.norm(self._rows - row, axis=1) <= near).any())

    def add(self, fingerprint: str) -> bool:
        """Whether it was new."""
        if is_new := fingerprint not in self:
            self._rows = np.vstack([self._rows, _decoded(fingerprint)])
        return is_new


def _decoded(fingerprint: str) -> Floats:
    return np.frombuffer(bytes.fromhex(fingerprint), "<f2").astype(np.float32)
