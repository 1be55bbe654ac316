"""Events and running counts, from tracks that cross lines and enter zones.

supervision's counters are not used, since they debounce by frames. An object that stands on a line then
counts again and again, and one that is wider than the line never does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from vitexport.bundle import Size
from vitexport.names import Anchor
from vitexport.predict.tracking import Track
from vitexport.tasks.prediction import Counts, Event
from vitexport.tasks.regions import Line, Point, Region, Zone

_CLEARANCE = 0.25
"""Of the mean of a box's width and height. Nearer than that to an edge, it may only be jittering."""


def anchor_of(box: Sequence[float], anchor: Anchor, size: Size) -> Point:
    """The point that stands for the object. It is kept in the image, where a zone can reach it."""
    x, y = (box[0] + box[2]) / 2, box[3] if anchor == "bottom" else (box[1] + box[3]) / 2
    return min(max(x, 0), size[1]), min(max(y, 0), size[0])


@dataclass
class _Side:
    """Which side of an edge a track is on, with hysteresis.

    It changes as soon as the anchor crosses, if that was clear of the edge before. Otherwise it changes only
    once the anchor is clear on the other side. One that starts near the edge need only have moved.
    """

    start: Point | None
    """Until its first change."""
    point: Point
    depth: float
    is_in: bool
    was_clear: bool = False
    went_through: bool = False
    """Whether it last changed sides between a line's ends."""

    def changes(self, region: Region, point: Point, clearance: float) -> bool:
        depth = region.depth(point)
        if isinstance(region, Line) and (depth >= 0) != (self.depth >= 0):
            self.went_through = region.lies_across(self.point, point)
        self.point, self.depth, is_clear = point, depth, abs(depth) > clearance
        self.was_clear |= self.start is not None and math.dist(self.start, point) > clearance
        if changes := (depth >= 0) != self.is_in and (self.was_clear or is_clear):
            self.is_in, self.was_clear, self.start = not self.is_in, False, None
        self.was_clear |= is_clear
        return changes


class Counter:
    """For one video or camera. It outlives a connection, whose tracks then leave their zones."""

    def __init__(self, regions: Sequence[Region], anchor: Anchor) -> None:
        self._anchor: Anchor = anchor
        self._sides = [(each, WeakKeyDictionary[Track, _Side]()) for each in regions]
        self._counts = {each.name: dict.fromkeys(each.counts, 0) for each in regions}
        self._inside: dict[str, dict[int, str]] = {each.name: {} for each in regions}
        """For each zone, its tracks and the labels that they entered with."""

    @property
    def counts(self) -> Counts:
        return {name: each.copy() for name, each in self._counts.items()}

    def update(self, tracks: Sequence[Track], size: Size) -> list[Event]:
        steps = [
            (track, anchor_of(box, self._anchor, size), _CLEARANCE * (box[2] - box[0] + box[3] - box[1]) / 2)
            for track in tracks
            for box in track.boxes
        ]
        events = []
        for region, sides in self._sides:
            for track, point, clearance in steps:
                if (side := sides.get(track)) is None:
                    side = sides[track] = _Side(point, point, depth := region.depth(point), depth >= 0)
                if side.changes(region, point, clearance) and side.went_through and track.is_wanted:
                    direction = "in" if side.is_in else "out"
                    self._counts[region.name][direction] += 1
                    events.append(Event("cross", region.name, track.id, track.label, direction))
            if isinstance(region, Zone):
                events += self._visits(region.name, [it for it in tracks if sides[it].is_in])
        return events

    def _visits(self, name: str, tracks: Sequence[Track]) -> Iterator[Event]:
        before = self._inside[name]
        # A close vote must not take a parked car in and out.
        kept = (it for it in tracks if it.is_wanted or (it.id in before and not it.is_ruled_out))
        self._inside[name] = now = {each.id: before.get(each.id, each.label) for each in kept}
        self._counts[name]["inside"] = len(now)
        yield from (Event("leave", name, at, label, "out") for at, label in before.items() if at not in now)
        yield from (Event("enter", name, at, label, "in") for at, label in now.items() if at not in before)
