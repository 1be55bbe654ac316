"""Objects whose true paths are known: as a detector's noisy boxes, and as squares that a model can find."""

from dataclasses import dataclass
from itertools import count

import numpy as np
from PIL import Image, ImageDraw

from tests.support.datasets import manifest_of
from vitexport import Detections, Prediction
from vitexport.predict.analytics import Analytics, Scene
from vitexport.tasks import task_of

SIZE = (1080, 1920)
LABELS = ("car", "truck", "person")
MIDDLE, BLOCK = "middle=960,0,960,1080", "block=600,0,1300,0,1300,1080,600,1080"
GATE, LEFT = "gate=96,0,96,128", "left=0,0,64,0,64,128,0,128"
"""For `squares`."""
COLOURS = ("red", "green", "blue")


def scene_of(*, line=None, zone=None, classes=None, anchor="middle"):
    task = task_of(manifest_of(LABELS))
    task = task.keeping(task.named(classes)) if classes else task
    return Scene(Analytics.parse(task, True, line, zone, anchor, None, 0), task, None)


def frame_of(rows, time):
    """A row is a box's centre, its width and height, its class and its score."""
    rows = np.array(sorted(rows, key=lambda row: -row[5]), float).reshape(-1, 6)
    boxes, classes = (
        np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]),
        rows[:, 4].astype(int),
    )
    found = Detections(classes, rows[:, 5], boxes, np.array(LABELS, object)[classes])
    return Prediction(None, [], time=time, size=SIZE, detections=found)


@dataclass
class Road:
    """Ten lanes, which go right and left in turn. Each always shows two cars, of 160 by 80 pixels."""

    seed: int = 0
    speed: float = 320
    """The fastest lane's, in pixels a second."""
    noise: float = 0.03
    """The deviation of a box's place and size, as a share of its size."""
    misses: float = 0.05
    flickers: float = 0.2
    """The share of boxes that call a car a truck."""

    def __post_init__(self):
        self._random = np.random.default_rng(self.seed)
        self._speeds = np.repeat(self.speed * self._random.uniform(0.5, 1, 10) * np.resize([1, -1], 10), 2)
        self._starts = np.repeat(self._random.uniform(0, 960, 10), 2) + np.resize([0, 960], 20)

    def rows(self, time):
        x, y = (self._starts + self._speeds * time) % 1920, np.repeat(np.arange(10) * 108 + 54, 2)
        boxes = np.column_stack([x, y, np.tile([160, 80], (20, 1))])
        boxes += self._random.normal(0, self.noise, (20, 4)) * (160, 80, 160, 80)
        rows = np.column_stack(
            [boxes, self._random.random(20) < self.flickers, self._random.uniform(0.6, 0.9, 20)]
        )
        return rows[self._random.random(20) >= self.misses]

    def frames(self, rate):
        """At uneven times, as a camera's are when some are skipped."""
        for index in count():
            time = (index + self._random.uniform(0, 0.5) * bool(index)) / rate
            yield frame_of(self.rows(time), time)

    def crossings(self, time):
        """Of MIDDLE, by then."""
        first, last = ((self._starts + self._speeds * at - 960) // 1920 for at in (0, time))
        return {"in": int((last - first).clip(min=0).sum()), "out": int((first - last).clip(min=0).sum())}


def squares(**centres):
    """192 by 128 pixels, with a square of 32 for each colour that is named."""
    image = Image.new("RGB", (192, 128))
    for colour, (x, y) in centres.items():
        level = tuple(255 * (each == colour) for each in COLOURS)
        ImageDraw.Draw(image).rectangle((x - 16, y - 16, x + 15, y + 15), level)
    return image


def passing_squares():
    """In 20 frames red goes right, green goes left, and blue stands still."""
    return [squares(red=(20 + 8 * at, 20), green=(172 - 8 * at, 64), blue=(40, 108)) for at in range(20)]
