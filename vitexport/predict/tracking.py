"""Identities for one video's or camera's boxes, by ByteTrack (Zhang et al., arXiv:2110.06864)."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vitexport.bundle import Array
from vitexport.extras import require
from vitexport.tasks.average_precision import box_ious
from vitexport.tasks.prediction import NO_TRACK, Detections
from vitexport.tasks.suppression import unsuppressed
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


@dataclass(eq=False)
class Track:
    id: int
    boxes: list[list[float]] = field(default_factory=list)
    """Where it has been seen since the last frame: nowhere, once, or for a new track twice."""
    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each class, the sum of its scores."""
    index: int = 0
    label: str = ""
    is_wanted: bool = True
    """Whether the class that leads is one of those that are kept."""


class Tracker:
    _seen: Array
    """The last frame's boxes that have tracks."""

    def __init__(self, task: Task, ids: Iterator[int]) -> None:
        self._task, self._ids, self._library = task, ids, require("trackers", extra="track")
        self._restart()

    @property
    def tracks(self) -> list[Track]:
        """Those that are alive, though perhaps not seen at present."""
        return list(self._tracks.values())

    def update(self, found: Detections, time: float) -> Detections:
        """From boxes of every class, some under the threshold, to those that are kept, with their tracks."""
        self._advance(time)
        found = found[unsuppressed(found.boxes, np.zeros(len(found)), _SAME_OBJECT)]
        if (is_weak := found.scores <= self._task.threshold).any():
            is_weak[is_weak] = (box_ious(found.boxes[is_weak], self._seen) < _STILL_THERE).all(axis=1)
            found = found[~is_weak]
        keys, classes, tracks = self._match(found), found.classes.copy(), np.full(len(found), NO_TRACK)
        for place in np.flatnonzero(keys != NO_TRACK).tolist():
            track = self._tracks[keys[place]]
            track.boxes.append(found.boxes[place].tolist())
            self._vote(track, int(classes[place]), float(found.scores[place]))
            classes[place], tracks[place] = track.index, track.id
        self._seen = found.boxes[tracks != NO_TRACK]
        labels = np.array([self._task.labels[each] for each in classes], object)
        is_kept = ((tracks != NO_TRACK) | (found.scores > self._task.threshold)) & self._task.wanted[classes]
        return replace(found, classes=classes, labels=labels, tracks=tracks)[is_kept]

    def _restart(self) -> None:
        threshold, iou = self._task.threshold, self._library.BIoU(_BUFFER)
        self._byte_track = self._library.ByteTrackTracker(
            track_activation_threshold=threshold, high_conf_det_threshold=threshold, iou=iou
        )
        self._tracks: dict[int, Track] = {}
        self._unconfirmed: dict[Any, tuple[list[float], int, float]] = {}
        self._seen = np.empty((0, 4))
        self._time, self._step, self._clock = -np.inf, np.inf, 0.0

    def _advance(self, time: float) -> None:
        if time < self._time:  # It is another recording.
            self._restart()
        step = max(time - self._time, _SHORTEST_STEP)
        # By the shorter of two steps, so that a pause is not taken for a slow camera.
        patience = max(_LOST_SECONDS, _LOST_FRAMES * min(step, self._step))
        self._byte_track.maximum_time_without_update = patience
        self._time, self._step, self._clock = time, step, self._clock + (step if step < np.inf else 0)

    def _match(self, found: Detections) -> Array:
        """Each box's key in `_tracks`. Its second box confirms a track, which then also gets its first."""
        given = require("supervision", extra="track").Detections(
            found.boxes, confidence=found.scores, data={"place": np.arange(len(found))}
        )
        matched, keys = self._byte_track.update(given, timestamp=self._clock), np.full(len(found), NO_TRACK)
        keys[matched.data.get("place", [])] = matched.tracker_id
        earlier, firsts, self._tracks, self._unconfirmed = self._tracks, self._unconfirmed, {}, {}
        for tracklet in self._byte_track.tracks:
            if (key := tracklet.tracker_id) == NO_TRACK:
                place = np.abs(found.boxes - tracklet.get_state_bbox()).sum(axis=1).argmin()
                first = found.boxes[place].tolist(), int(found.classes[place]), float(found.scores[place])
                self._unconfirmed[tracklet] = first
            elif key in earlier:
                self._tracks[key], earlier[key].boxes = earlier[key], []
            else:
                box, index, score = firsts[tracklet]
                self._tracks[key] = Track(next(self._ids), [box])
                self._vote(self._tracks[key], index, score)
        return keys

    def _vote(self, track: Track, index: int, score: float) -> None:
        track.votes[index] += score
        track.index = max(track.votes, key=track.votes.__getitem__)
        track.label, track.is_wanted = self._task.labels[track.index], self._task.wanted[track.index]
