"""A second model, which runs on each of a detector's boxes."""

from collections.abc import Iterator, MutableMapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vitexport.bundle import Array, Size
from vitexport.errors import InputError, opt, warn
from vitexport.media.bands import Picture, as_rgb
from vitexport.media.frames import Frame
from vitexport.media.sources import Reader, Still
from vitexport.predict.run import Stream
from vitexport.predict.scheduler import Sample
from vitexport.predict.tracking import Track
from vitexport.tasks.prediction import Detections, Prediction, pixels_of
from vitexport.tasks.prompting import Prompt
from vitexport.tasks.task import Task

if TYPE_CHECKING:
    from vitexport.predict.predictor import Predictor

MOST_BOXES = 100
_FRESH_SECONDS, _MOST_GROWTH = 1.0, 1.5
"""A track is classified again after so long, or once its box has so many times the area."""
_WITHOUT_CROP = {"short_side": None, "cover": None, "squash": None}


class Earlier(NamedTuple):
    """A classifier's last result for a track."""

    prediction: Prediction
    area: float

    def holds(self, time: float | None, area: float) -> bool:
        age = (time or 0) - (self.prediction.time or 0)
        return age < _FRESH_SECONDS and area < _MOST_GROWTH * self.area


class SecondModel:
    def __init__(self, predictor: "Predictor", top: int, first: Task) -> None:
        run = predictor.configure(top)
        task, preprocessing = run.task, run.reader.preprocessing
        if preprocessing.frames or (task.is_spatial and "box" not in task.takes) or task.suffix:
            what = "takes clips" if preprocessing.frames else f"gives {task}"
            raise InputError(
                f"The model for {opt.then} {what}.",
                "Pass a classifier, an embedder or a regressor of images, ViTPose or SAM.",
            )
        if preprocessing.takes_bands or first.manifest.preprocessing.takes_bands:
            raise InputError(
                f"{opt.then} is for grey or RGB images, and one of these models takes a sensor's bands.",
                "Crop the boxes yourself, and pass those to predict().",
            )
        # The box has already chosen what to look at.
        uncropped = [each.model_copy(update=_WITHOUT_CROP) for each in run.reader.sizes]
        self.predictor, self.run = predictor, replace(run, reader=Reader(uncropped))

    def with_top(self, top: int) -> "SecondModel":
        model = copy(self)
        model.run = replace(self.run, top=top)
        return model

    def on_boxes(
        self,
        frame: Frame,
        found: Detections,
        time: float | None,
        tracks: Sequence[Track],
        earlier: MutableMapping[Track, Earlier],
    ) -> Array:
        """A prediction for each box, or None for one that shows nothing of the image."""
        results, task = np.full(len(found), None, object), self.run.task
        boxes = found.boxes.clip(0, frame.size[::-1] * 2)
        areas = (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)
        by_id = {each.id: each for each in tracks if task.ranks_classes}
        due: dict[int, Track | None] = {}
        if len(found) > MOST_BOXES:
            warn(f"{opt.then} runs on only the best {MOST_BOXES} boxes of an image. Raise {opt.threshold}.")
        for place in np.flatnonzero(areas[:MOST_BOXES]).tolist():
            track = None if found.tracks is None else by_id.get(found.tracks[place])
            if track and track in earlier and earlier[track].holds(time, areas[place]):
                results[place] = earlier[track].prediction
            else:
                due[place] = track
        if due:
            samples = self._samples(as_rgb(frame.read()), boxes[list(due)].tolist(), time)
            for (place, track), each in zip(due.items(), self.run.in_batches(samples), strict=True):
                results[place] = replace(each, prompt=Prompt(), drawn_by=task if task.is_spatial else None)
                if track:
                    earlier[track] = Earlier(results[place], areas[place])
        return results

    def needed_bytes(self, size: Size) -> int:
        """The most, for an image of that size: itself, a crop, a batch, and the results as JSON."""
        task, sample = self.run.task, 4 * int(np.prod(self.run.reader.preprocessing.sample_shape))
        values = task.manifest.embedding_size or min(self.run.top, task.flat.width)
        one = 200 * max(size) if task.is_spatial else 1000 * values
        results = task.result_bytes(size, saved=False) + MOST_BOXES * one
        return 9 * size[0] * size[1] + 3 * self.run.scheduler.batch * sample + results

    def _samples(self, picture: Picture, boxes: list[list[float]], time: float | None) -> Iterator[Sample]:
        into, whole = Prediction(None, [], time=time), Still(picture)
        for box in boxes:
            if not self.run.task.takes:
                yield Stream(self.run, into).middle(Still(picture.crop(pixels_of(box, whole.size))))
            else:  # ViTPose cuts its own crop. SAM's input is the same for every box, and is encoded once.
                frame = Still(picture) if self.run.reader.preprocessing.box_margin else whole
                yield Stream(replace(self.run, prompt=Prompt(box=tuple(box))), into).middle(frame)
