"""Where in an image a model is told to look: points on an object, points off it, and a box round it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any

from vitexport.bundle import Size
from vitexport.errors import InputError, opt

Numbers = str | Sequence[float]
"""Such as (120, 80), or as a command line has them: "120,80"."""

FIX_IF_OUTSIDE = "Pass pixels of the upright image: X from its left, then Y from its top."


@dataclass(frozen=True)
class Prompt:
    """In the pixels of the upright image. One without points or a box is false."""

    points: tuple[tuple[float, ...], ...] = ()
    not_points: tuple[tuple[float, ...], ...] = ()
    box: tuple[float, ...] | None = None
    """Left, top, right and bottom."""

    def __bool__(self) -> bool:
        return bool(self.given)

    @classmethod
    def parse(
        cls, points: Iterable[Numbers] | None, not_points: Iterable[Numbers] | None, box: Numbers | None
    ) -> "Prompt":
        corners = None if box is None else _numbers(box, "box", "X0,Y0,X1,Y1")
        if corners and not (corners[0] < corners[2] and corners[1] < corners[3]):
            raise InputError(
                f"The box {_shown(corners)} has no area.",
                "Pass its left, top, right and bottom, and not its width and height.",
            )
        prompt = cls(_points(points), _points(not_points), corners)
        if prompt.not_points and not (prompt.points or prompt.box):
            raise InputError(
                f"{opt.not_points} says only where the object is not.", f"Add {opt.points} or {opt.box}."
            )
        return prompt

    @property
    def given(self) -> list[str]:
        """The names of its parts that are there."""
        return [name for name, each in vars(self).items() if each]

    def scaled(self, size: Size) -> "Prompt":
        """From fractions of an image to its pixels."""

        def in_pixels(numbers: Sequence[float]) -> tuple[float, ...]:
            return tuple(map(mul, numbers, size[::-1] * 2))

        points, not_points = (tuple(map(in_pixels, each)) for each in (self.points, self.not_points))
        return Prompt(points, not_points, self.box and in_pixels(self.box))

    def require_inside(self, size: Size) -> None:
        """A box may reach past the edges, as a detector's often does."""
        (height, width), box = size, self.box
        points = (*self.points, *self.not_points)
        outside = [("point", it) for it in points if not is_inside(it, size)]
        if box and not _overlaps(box, size):
            outside.append(("box", box))
        for what, numbers in outside:
            raise InputError(
                f"The {what} {_shown(numbers)} is outside the image, of {width} across by {height} down.",
                FIX_IF_OUTSIDE,
            )


def objects_in(truth: Sequence[dict[str, Any]], size: Size) -> list[dict[str, Any]]:
    """Those of COCO's annotations whose boxes can be prompts."""

    def has_area(x: float, y: float, width: float, height: float) -> bool:
        return min(width, height) > 0 and _overlaps((x, y, x + width, y + height), size)

    return [each for each in truth if not each["iscrowd"] and has_area(*each["bbox"])]


def is_inside(point: Sequence[float], size: Size) -> bool:
    return 0 <= point[0] <= size[1] and 0 <= point[1] <= size[0]


def _overlaps(box: Sequence[float], size: Size) -> bool:
    return box[0] < size[1] and box[1] < size[0] and box[2] > 0 and box[3] > 0


def _points(given: Iterable[Numbers] | None) -> tuple[tuple[float, ...], ...]:
    listed: Any = () if given is None else [given] if isinstance(given, str) else given
    return tuple(_numbers(each, "point", "X,Y") for each in listed)


def _numbers(given: Any, what: str, form: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, given.split(",") if isinstance(given, str) else given))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != form.count(",") + 1 or not all(map(math.isfinite, numbers)):
        in_python = " Python takes a list of them, as in [(120, 80)]." * (what == "point")
        fix = f"Pass {form} in pixels.{in_python * (not isinstance(given, str))}"
        raise InputError(f"{str(given)[:60]!r} is not a {what}.", fix)
    return numbers


def _shown(numbers: Iterable[float]) -> str:
    return ",".join(f"{each:g}" for each in numbers)
