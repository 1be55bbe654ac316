"""Interpolation along one axis, as PyTorch and OpenCV do it. Pillow's cubic is another, and it blurs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_CUBIC = -0.75
_SIGMAS = 4
"""Where SciPy cuts a Gaussian off."""


class Taps(NamedTuple):
    """Each has a row for each tap of the filter, and a column for each pixel of the result."""

    cells: NDArray[Any]
    weights: NDArray[np.float32]

    @classmethod
    def at(cls, places: NDArray[Any], *, cubic: bool) -> "Taps":
        """Its cells may lie beyond the edges."""
        cells = np.floor(places) + np.array((-1, 0, 1, 2) if cubic else (0, 1))[:, None]
        far = np.abs(cells - places)
        weights = 1 - far
        if cubic:
            inner = ((_CUBIC + 2) * far - (_CUBIC + 3)) * far * far + 1
            weights = np.where(far <= 1, inner, _CUBIC * (((far - 5) * far + 8) * far - 4))
        return cls(cells.astype(np.intp), weights.astype(np.float32))

    @classmethod
    def resizing(cls, before: int, after: int) -> "Taps":
        """Linear, from one length to another."""
        return cls.at((np.arange(after) + 0.5) * before / after - 0.5, cubic=False).clamped(before)

    @classmethod
    def nearest(cls, before: int, after: int) -> "Taps":
        """PyTorch's takes the cell at a pixel's near edge, and finds it in float32."""
        places = np.arange(after, dtype=np.float32) * (np.float32(before) / np.float32(after))
        return cls(places.astype(np.intp)[None], np.ones((1, after), np.float32)).clamped(before)

    def then(self, later: "Taps") -> "Taps":
        """Both in one step."""
        cells, weights = self.cells[:, later.cells], self.weights[:, later.cells] * later.weights
        return Taps(cells.reshape(-1, cells.shape[-1]), weights.reshape(-1, cells.shape[-1]))

    def clamped(self, count: int) -> "Taps":
        return Taps(self.cells.clip(0, count - 1), self.weights)

    def mirrored(self, count: int) -> "Taps":
        """About the first and the last cell."""
        last = count - 1
        return Taps(last - np.abs(self.cells % max(2 * last, 1) - last), self.weights)

    def only(self, pixels: Any) -> "Taps":
        """For those pixels of the result, which may repeat."""
        return Taps(self.cells[:, pixels], self.weights[:, pixels])

    def after_gaussian(self, sigma: float) -> "Taps":
        """For linear taps, whose two cells are neighbours."""
        if (radius := int(_SIGMAS * sigma + 0.5)) < 1:
            return self
        kernel = np.exp(-0.5 * np.square(np.arange(-radius, radius + 1) / sigma))
        shifted = np.array([np.append(kernel, 0), np.append(0, kernel)]) / kernel.sum()
        cells = self.cells[0] + np.arange(-radius, radius + 2)[:, None]
        return Taps(cells, (shifted.T @ self.weights).astype(np.float32))

    def as_matrix(self, count: int) -> NDArray[np.float32]:
        """A row for each pixel of the result, and a column for each of so many cells."""
        matrix = np.zeros((self.cells.shape[1], count), np.float32)
        np.add.at(matrix, (np.arange(len(matrix)), self.cells), self.weights)
        return matrix

    def along(self, values: NDArray[Any], axis: int) -> NDArray[np.float32]:
        shape = (-1, *(1,) * (values.ndim - 1 - axis))
        terms = (values.take(cells, axis) * each.reshape(shape) for cells, each in zip(*self, strict=True))
        return np.asarray(sum(terms))
