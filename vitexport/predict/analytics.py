"""What follows a detector: tracks, then lines and zones, then a second model on each box."""

from copy import copy
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, get_args
from weakref import WeakKeyDictionary

from vitexport.errors import InputError, Option, opt, require_choice
from vitexport.extras import require
from vitexport.media.frames import Frame
from vitexport.names import Anchor
from vitexport.predict.counting import Counter, anchor_of
from vitexport.predict.tracking import Track, Tracker
from vitexport.tasks.prediction import Prediction
from vitexport.tasks.regions import Line, Region, Regions, Zone
from vitexport.tasks.task import Task

if TYPE_CHECKING:
    from vitexport.predict.second_model import Earlier, SecondModel

_MOST_REGIONS = 256


@dataclass(frozen=True)
class Analytics:
    """One call's options. It is false if there are none."""

    track: bool = False
    regions: tuple[Region, ...] = ()
    anchor: Anchor = "middle"
    then: "SecondModel | None" = None

    def __bool__(self) -> bool:
        return bool(self.needs_tracks or self.then)

    @classmethod
    def parse(
        cls,
        task: Task,
        track: bool,
        line: Regions | None,
        zone: Regions | None,
        anchor: Anchor,
        then: object,
        cameras: int,
    ) -> "Analytics":
        """Still without its second model, which is slow to load."""
        regions = (*Line.parse(line), *Zone.parse(zone))
        asked = ["track"] * bool(track) + [each.kind for each in regions] + ["then"] * (then is not None)
        if asked and not task.finds_objects:
            raise InputError(
                f"{Option(asked[0])} needs boxes round objects, and this model gives {task}.",
                "Use a detector, such as DETR or OWL-ViT, or leave it out.",
            )
        if len(regions) > _MOST_REGIONS:
            raise InputError(f"There are {len(regions)} lines and zones.", f"Pass up to {_MOST_REGIONS}.")
        for each in regions:
            if each.camera is not None and each.camera >= cameras:
                raise InputError(
                    f"The {each} is for camera {each.camera}, and this run has {cameras or 'none'}.",
                    f"Cameras count from 0. To use it for every source, leave out the '{each.camera}:'.",
                )
        require_choice("anchor", anchor, get_args(Anchor))
        analytics = cls(track, regions, anchor)
        for each in regions:
            if (times := sum(it.name == each.name for it in analytics.regions_of(each.camera))) > 1:
                raise InputError(
                    f"{times} lines or zones are called {each.name!r}.", "Give each its own name."
                )
        if analytics.needs_tracks:
            require("trackers", extra="track")
        return analytics

    @property
    def needs_tracks(self) -> bool:
        return bool(self.track or self.regions)

    def regions_of(self, camera: int | None) -> tuple[Region, ...]:
        return tuple(each for each in self.regions if each.camera in (None, camera))


class Scene:
    """One image, video, session or camera, with all that is kept from one of its frames to the next."""

    def __init__(
        self, analytics: Analytics, task: Task, camera: int | None, *, is_still: bool = False
    ) -> None:
        self._analytics, self._task, self._ids = analytics, task, count(1)
        self.regions = analytics.regions_of(camera)
        if is_still and (analytics.track or any(isinstance(each, Line) for each in self.regions)):
            raise InputError(
                f"{opt.track} and {opt.line} follow objects from frame to frame, and this is a still image.",
                "Pass a video or a camera. To join frames into one: ffmpeg -i %04d.jpg clip.mp4",
            )
        self.tracker = Tracker(task, self._ids) if analytics.needs_tracks and not is_still else None
        self._counter = Counter(self.regions, analytics.anchor)
        self._earlier: WeakKeyDictionary[Track, Earlier] = WeakKeyDictionary()

    def after_a_break(self) -> "Scene":
        """With new tracks, whose ids and counts go on from its own."""
        scene = copy(self)
        scene.tracker = self.tracker and Tracker(self._task, self._ids)
        return scene

    def update(self, prediction: Prediction, frame: Frame | None) -> Prediction:
        """The frame is for the second model."""
        found, size, tracks = prediction.detections, prediction.size, []
        events = counts = None
        assert found is not None and size
        if self.tracker:
            found, tracks = self.tracker.update(found, prediction.time or 0.0, size), self.tracker.tracks
        if self.tracker and self.regions:
            events, counts = self._counter.update(tracks, size), self._counter.counts
        elif self.regions:
            points = [anchor_of(box, self._analytics.anchor, size) for box in found.boxes.tolist()]
            counts = {it.name: {"inside": sum(it.depth(at) >= 0 for at in points)} for it in self.regions}
        if frame and (then := self._analytics.then):
            found = replace(found, then=then.on_boxes(frame, found, prediction.time, tracks, self._earlier))
        return replace(prediction, detections=found, events=events, counts=counts, regions=self.regions)
