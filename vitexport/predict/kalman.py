"""The tracker's Kalman filter, without its matrices, which took half of the library's time."""

import numpy as np
from trackers.utils.state_representations import XYXYStateEstimator

from vitexport.bundle import Array


class BoxFilter(XYXYStateEstimator):
    """A box's sides move independently and are measured alike, so they share one covariance of 2 by 2."""

    def __init__(self, bbox: Array) -> None:
        super().__init__(bbox)
        self._sides, self._speeds = bbox.tolist(), [0.0] * 4
        self._covariance = 1.0, 0.0, 1.0
        """Of a side with itself, of it with its speed, and of that with itself."""

    def predict(self, frame_step: float = 1.0, frame_rate: float | None = None) -> None:
        (side, both, speed), step = self._covariance, frame_step
        noise = self.kf.process_noise.item(-1) * step * step  # From a random acceleration.
        self._sides = [at + step * rate for at, rate in zip(self._sides, self._speeds, strict=True)]
        self._covariance = (
            side + step * (2 * both + step * (speed + noise / 4)),
            both + step * (speed + noise / 2),
            speed + noise,
        )

    def update(self, bbox: Array | None) -> None:
        assert bbox is not None
        side, both, speed = self._covariance
        variance = side + self.kf.measurement_noise.item(0)
        side_gain, speed_gain = side / variance, both / variance
        for index, seen in enumerate(bbox.tolist()):
            error = seen - self._sides[index]
            self._sides[index] += side_gain * error
            self._speeds[index] += speed_gain * error
        self._covariance = side - side_gain * side, both - side_gain * both, speed - speed_gain * both

    def state_to_bbox(self) -> Array:
        return np.array(self._sides)
