"""Lines and zones, as users write them, in the pixels of the upright image."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from vitexport.bundle import Array, Size
from vitexport.errors import InputError, Option
from vitexport.extras import require
from vitexport.tasks.prompting import FIX_IF_OUTSIDE, Numbers, is_inside

Regions = str | Iterable[str] | Mapping[str, Numbers | Iterable[Numbers]]
"""Such as "door=0,200,640,200", a list of those, or {"door": (0, 200, 640, 200)}."""
Point = tuple[float, float]

_LONGEST_NAME, _MOST_POINTS = 64, 256


@dataclass(frozen=True)
class Region(ABC):
    name: str
    points: tuple[Point, ...]
    camera: int | None = None
    """The only one that it is for."""

    kind: ClassVar[str]
    form: ClassVar[str]
    counts: ClassVar[tuple[str, ...]]
    """Its keys in a prediction's `counts`."""
    events: ClassVar[Mapping[str, str]]
    """The kind of its event, for each direction."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"

    @classmethod
    def parse(cls, given: Regions | None) -> Iterator["Region"]:
        if isinstance(given, Mapping):
            yield from (cls._of(str(name), numbers) for name, numbers in given.items())
        elif given is not None:
            for text in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
                name, _, numbers = str(text).rpartition("=")
                yield cls._of(name, numbers)

    @classmethod
    def _of(cls, name: str, given: Any) -> "Region":
        fix = f"Pass {Option(cls.kind)(f'NAME={cls.form}')}, in pixels from the image's top left."
        numbered = re.fullmatch("([0-9]{1,9}):(.*)", name := name.strip())
        camera, name = (int(numbered[1]), numbered[2].strip()) if numbered else (None, name)
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise InputError(f"A {cls.kind} needs a name, of up to {_LONGEST_NAME} printable letters.", fix)
        try:
            points = np.array(given.split(",") if isinstance(given, str) else given, float).reshape(-1, 2)
        except (TypeError, ValueError):
            raise InputError(f"The {cls.kind} {name!r} is not pairs of numbers.", fix) from None
        region = cls(name, tuple(map(tuple, points.tolist())), camera)
        if not (np.abs(points) < 1e6).all() or (points.size and np.abs(points).max() <= 1):
            raise InputError(f"The {region} is not in an image's pixels.", fix)
        if fault := region._fault():
            raise InputError(f"The {region} {fault}.", fix)
        return region

    def require_inside(self, size: Size, source: str | None) -> None:
        for x, y in self.points:
            if not is_inside((x, y), size):
                raise InputError(
                    f"The {self} has the point {x:g},{y:g} outside {source or 'the image'}, "
                    f"which is {size[1]} across by {size[0]} down.",
                    FIX_IF_OUTSIDE,
                )

    @abstractmethod
    def _fault(self) -> str | None: ...

    @abstractmethod
    def depth(self, point: Point) -> float:
        """The distance to its edge, which is negative on the side that is out."""


class Line(Region):
    """Looking from its first point to its second, the side that is in lies on the left."""

    kind, form, counts = "line", "X0,Y0,X1,Y1", ("in", "out")
    events: ClassVar = {"in": "cross", "out": "cross"}

    def _fault(self) -> str | None:
        return None if len(self.points) == len(set(self.points)) == 2 else "needs two different points"

    def depth(self, point: Point) -> float:
        first, second = self.points
        return _left_of(first, second, point) / math.dist(first, second)

    def lies_across(self, start: Point, end: Point) -> bool:
        """Whether a step from one side to the other goes between its ends, and not round them."""
        first, second = self.points
        return _left_of(start, end, first) * _left_of(start, end, second) <= 0


class Zone(Region):
    kind, form, counts = "zone", "X,Y,X,Y,X,Y,...", ("inside",)
    events: ClassVar = {"in": "enter", "out": "leave"}

    def _fault(self) -> str | None:
        if not 3 <= len(self.points) <= _MOST_POINTS:
            return f"needs 3 to {_MOST_POINTS} corners"
        return None if np.linalg.matrix_rank(self._corners - self._corners[0]) == 2 else "has no area"

    def depth(self, point: Point) -> float:
        return float(_opencv().pointPolygonTest(self._corners, point, True))

    @cached_property
    def _corners(self) -> Array:
        return np.array(self.points, np.float32)


@cache
def _opencv() -> Any:
    return require("cv2", extra="track")


def _left_of(start: Point, end: Point, point: Point) -> float:
    """Twice the area of their triangle. It is positive on the left, since y grows downwards."""
    return (end[1] - start[1]) * (point[0] - start[0]) - (end[0] - start[0]) * (point[1] - start[1])
