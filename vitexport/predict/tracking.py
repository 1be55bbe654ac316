"""Identities for one video's or camera's boxes, by ByteTrack (Zhang et al., arXiv:2110.06864)."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from vitexport.bundle import Array, Size
from vitexport.extras import require
from vitexport.tasks.average_precision import box_ious
from vitexport.tasks.prediction import NO_TRACK, Detections
from vitexport.tasks.task import Task

_SAME_OBJECT = 0.7
"""The IoU of two boxes that are one object's, whatever their classes."""
_STILL_THERE = 0.5
"""The IoU that a box under the threshold needs with one of the last frame's, as in the paper."""
_BUFFER = 0.3
"""Boxes are matched as if each side reached so much further, so that a track survives skipped frames."""
_LOST_SECONDS, _LOST_FRAMES = 2.0, 2.5
"""A track waits for its object for the longer of the two."""
_SHORTEST_STEP = 1 / 60
"""A network delivers frames in bursts, and a program may push a recording at any speed."""
_CLEAR_LEAD = 6
"""In votes."""
_SIZE_KEPT, _SLACK = 0.8, 1.4
"""How much of a track's size is remembered after a second, and how much larger its object may be."""


class _Sighting(NamedTuple):
    box: list[float]
    class_index: int
    score: float


@dataclass(eq=False)
class Track:
    id: int
    boxes: list[list[float]] = field(default_factory=list)
    """Where it has been seen since the last frame: nowhere, once, or for a new track twice."""
    last: list[float] = field(default_factory=list)
    sides: tuple[float, float] = (0, 0)
    """Its largest recent width and height. A box shrinks as its object goes behind something."""
    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each class, the sum of its scores."""
    index: int = 0
    label: str = ""
    is_wanted: bool = True
    """Whether the class that leads is one of those that are kept."""
    is_ruled_out: bool = False
    """Whether all of those are far behind it."""

    def may_emerge_as(self, sighting: _Sighting, predicted: Array) -> bool:
        """Whether that is on its way from where it was last seen, allowing for the part that was hidden."""
        path, (start, end) = np.reshape([self.last, predicted], (4, 2)), np.reshape(sighting.box, (2, 2))
        largest = np.multiply(self.sides, _SLACK)
        hidden = largest - (path[1] - path[0])
        shared = np.minimum(path.max(axis=0) + hidden, end) - np.maximum(path.min(axis=0) - hidden, start)
        fits = (shared > (end - start) / 4).all() and (end - start < largest).all()
        return bool(fits) and sighting.class_index in self.votes


class Tracker:
    _seen: Array
    """The last frame's boxes that have tracks."""

    def __init__(self, task: Task, ids: Iterator[int]) -> None:
        self._task, self._ids = task, ids
        libraries = (require(each, extra="track") for each in ("trackers", "supervision", "cv2"))
        self._trackers, self._supervision, self._opencv = libraries
        self._restart()

    @property
    def tracks(self) -> list[Track]:
        """Those that are alive, though perhaps not seen at present."""
        return list(self._tracks.values())

    def update(self, found: Detections, time: float, size: Size) -> Detections:
        """From boxes of every class, some under the threshold, to those that are kept, with their tracks."""
        self._advance(time)
        found = found[self._candidates(found)]
        classes, tracks = found.classes.copy(), np.full(len(found), NO_TRACK)
        for place, track in self._match(found, size).items():
            classes[place], tracks[place] = track.index, track.id
        self._seen = found.boxes[tracks != NO_TRACK]
        labels = np.array([self._task.labels[each] for each in classes.tolist()], object)
        is_kept = ((tracks != NO_TRACK) | (found.scores > self._task.threshold)) & self._task.wanted[classes]
        return replace(found, classes=classes, labels=labels, tracks=tracks)[is_kept]

    def _candidates(self, found: Detections) -> Array:
        """The places of each object's best box, if that is over the threshold or continues a track."""
        sized = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
        places = np.array(self._opencv.dnn.NMSBoxes(sized, found.scores, 0, _SAME_OBJECT), np.intp)
        if (is_weak := found.scores[places] <= self._task.threshold).any():
            is_weak[is_weak] = (box_ious(found.boxes[places[is_weak]], self._seen) < _STILL_THERE).all(axis=1)
        return places[~is_weak]

    def _restart(self) -> None:
        from vitexport.predict.kalman import BoxFilter

        self._byte_track = self._trackers.ByteTrackTracker(
            frame_rate=1,
            track_activation_threshold=self._task.threshold,
            high_conf_det_threshold=self._task.threshold,
            state_estimator_class=BoxFilter,
            iou=self._trackers.BIoU(_BUFFER),
        )
        self._tracks: dict[Any, Track] = {}
        """By the library's tracklet, as are the first boxes of those that wait for a second."""
        self._firsts: dict[Any, _Sighting] = {}
        self._seen, self._clock, self._usual_step = np.empty((0, 4)), 0.0, 0.0
        self._time: float | None = None

    def _advance(self, time: float) -> None:
        """The library's clock counts usual steps, since its filter rings if they are far longer than 1."""
        if self._time is not None and time < self._time - _LOST_SECONDS:  # It is another recording.
            self._restart()
        if self._time is not None:
            step = max(time - self._time, _SHORTEST_STEP)
            usual = self._usual_step or step
            self._clock += step / usual
            self._byte_track.maximum_time_without_update = max(_LOST_SECONDS / usual, _LOST_FRAMES)
            self._usual_step = usual + (min(step, 3 * usual) - usual) / 10  # A pause is not a slow camera.
        self._time = time

    def _match(self, found: Detections, size: Size) -> dict[int, Track]:
        """By its place, each box's track."""
        # The library reorders the boxes, and ignores their classes, so those can carry their places.
        given = self._supervision.Detections(found.boxes, None, found.scores, np.arange(len(found)))
        matched = self._byte_track.update(given, timestamp=self._clock)
        places = dict(zip(matched.tracker_id.tolist(), matched.class_id.tolist(), strict=True))
        sightings = list(map(_Sighting, found.boxes.tolist(), found.classes.tolist(), found.scores.tolist()))
        alive, firsts, self._firsts = self._byte_track.tracks, self._firsts, {}
        self._tracks = {each: self._tracks[each] for each in alive if each in self._tracks}
        seen: dict[int, Track] = {}
        for track in self._tracks.values():
            track.boxes = []
        for each in alive:
            if each.tracker_id == NO_TRACK:
                self._firsts[each] = sightings[
                    np.abs(found.boxes - each.get_state_bbox()).sum(axis=1).argmin()
                ]
            elif (place := places.get(each.tracker_id)) is not None:
                if each in firsts:
                    self._tracks[each] = self._emerged(firsts[each]) or Track(next(self._ids))
                    self._add(self._tracks[each], firsts[each])
                self._add(seen.setdefault(place, self._tracks[each]), sightings[place])
        for each, predicted in self._lost():
            centre = (predicted[:2] + predicted[2:]) / 2
            if (centre < 0).any() or (centre > size[::-1]).any():  # The next to come in is another.
                del self._tracks[each]
        self._byte_track.tracks = [*self._tracks, *self._firsts]
        return seen

    def _lost(self) -> list[tuple[Any, Array]]:
        return [(each, each.get_state_bbox()) for each in self._tracks if each.time_since_update > 1]

    def _emerged(self, first: _Sighting) -> Track | None:
        """The lost track that a new one continues. The library cannot match the slivers on either side."""
        fitting = [(it, box) for it, box in self._lost() if self._tracks[it].may_emerge_as(first, box)]
        nearest = min(fitting, key=lambda each: np.abs(each[1] - first.box).sum(), default=None)
        return nearest and self._tracks.pop(nearest[0])

    def _add(self, track: Track, sighting: _Sighting) -> None:
        (left, top, right, bottom), kept = sighting.box, _SIZE_KEPT**self._usual_step
        track.sides = max(right - left, kept * track.sides[0]), max(bottom - top, kept * track.sides[1])
        track.boxes.append(sighting.box)
        track.last, votes, wanted = sighting.box, track.votes, self._task.wanted
        votes[sighting.class_index] += sighting.score
        track.index = max(votes, key=votes.__getitem__)
        track.label, track.is_wanted = self._task.labels[track.index], wanted[track.index]
        track.is_ruled_out = not track.is_wanted and all(
            votes[track.index] - each > _CLEAR_LEAD * sighting.score
            for each in (0, *(vote for index, vote in votes.items() if wanted[index]))
        )
