"""Perceptual fingerprints, which survive recompression and resizing, and a test for blank images."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitexport.bundle import Floats
from vitexport.media.bands import Picture, as_rgb

_SIDE, _LENGTH, _HASH_BYTES = 16, 16, 8
_SAME_FRACTION, _SAME_LEVELS = 0.05, 1.0
"""Thumbnails are nearly the same within this fraction of their contrast, or this many levels of 255."""
_FLAT_SIDE, _FLAT_LEVELS = 56, 2.0
"""At this size a sensor's noise has averaged out, and a fine texture has not."""
_FAINT_LEVELS, _SMOOTH_LEVELS = 16.0, 1.0
"""A gradient or a vignette this faint, with so little on it, is as empty as a flat colour."""


def fingerprint(clip: Sequence[Picture]) -> str:
    """Of an image, or of a clip's first, middle and last frame.

    A hash tells an exact copy. A random projection of the thumbnails keeps their RMS distances, and is too
    short to show them.
    """
    frames = [clip[place] for place in sorted({0, len(clip) // 2, len(clip) - 1})]
    digest = hashlib.sha256(b"".join(each.tobytes() for each in frames)).digest()[:_HASH_BYTES]
    thumbnails = np.array([_shrunk(each, _SIDE) for each in frames]).ravel()
    projection = (thumbnails - thumbnails.mean()) @ _directions(len(thumbnails))
    return (digest + projection.astype("<f2").tobytes()).hex()


def is_flat(image: Picture) -> bool:
    pixels = _shrunk(image, _FLAT_SIDE).reshape(-1, 3)
    y, x = np.indices((_FLAT_SIDE, _FLAT_SIDE)).reshape(2, -1) / _FLAT_SIDE
    smooth = np.stack([x**0, x, y, x * x, x * y, y * y], axis=1)
    detail = pixels - smooth @ np.linalg.lstsq(smooth, pixels, rcond=None)[0]
    contrast = pixels.std(axis=0).max()
    return bool(contrast < (_FAINT_LEVELS if detail.std(axis=0).max() < _SMOOTH_LEVELS else _FLAT_LEVELS))


class Seen:
    """A set of fingerprints, which also holds whatever is nearly the same as one of them."""

    def __init__(self, fingerprints: Iterable[str] = ()) -> None:
        self._rows = np.array(list(map(_projection, fingerprints)), np.float32).reshape(-1, _LENGTH)

    def __contains__(self, fingerprint: str) -> bool:
        row = _projection(fingerprint)
        near = max(_SAME_FRACTION * float(np.linalg.norm(row)), _SAME_LEVELS)
        return bool((np.linalg.norm(self._rows - row, axis=1) <= near).any())

    def add(self, fingerprint: str) -> bool:
        """Whether it was new."""
        if is_new := fingerprint not in self:
            self._rows = np.vstack([self._rows, _projection(fingerprint)])
        return is_new


def _shrunk(image: Picture, side: int) -> NDArray[np.float64]:
    return np.asarray(as_rgb(image).resize((side, side), Image.Resampling.BOX), np.float64)


@cache
def _directions(size: int) -> NDArray[np.float64]:
    # From a hash, since NumPy does not promise the same random numbers in every version.
    bits = np.frombuffer(hashlib.shake_256(b"vitexport").digest(size * _LENGTH), np.uint8) & 1
    return (2.0 * bits.reshape(size, _LENGTH) - 1) / np.sqrt(bits.size)


def _projection(fingerprint: str) -> Floats:
    return np.frombuffer(bytes.fromhex(fingerprint), "<f2", offset=_HASH_BYTES).astype(np.float32)
