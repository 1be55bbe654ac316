"""Which frames make a clip. To an image model, a clip is one frame.

A video that is too short for a clip is padded by holding its last frame.
"""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from vitexport.errors import InputError, opt, warn
from vitexport.media.bands import Picture

T = TypeVar("T")

MAX_VIEWS = 100
_PAN_WINDOW = 0.85
_CLIPS_BY_CROPS = re.compile(r"(\d{1,3})(?:[x\N{MULTIPLICATION SIGN}](\d{1,3}))?")


@dataclass(frozen=True)
class Views:
    """One prediction for a video is the mean over clips spread along it, each cropped along its long side."""

    clips: int = 1
    crops: int = 1

    @classmethod
    def parse(cls, given: str | int | Sequence[int]) -> "Views":
        text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        found = _CLIPS_BY_CROPS.fullmatch(text.lower().replace(" ", ""))
        views = cls(int(found[1]), int(found[2] or 1)) if found else None
        if views is None or not 0 < views.clips * views.crops <= MAX_VIEWS:
            raise InputError(
                f"{opt.views(text)} is not clips by crops, with 1 to {MAX_VIEWS} views in all.",
                f"Write {opt.views('4x3')}",
            )
        return views


def spread(count: int) -> list[float]:
    """Places from 0 to 1, with both ends among them. A single one is the middle."""
    return [index / (count - 1) for index in range(count)] if count > 1 else [0.5]


def first_frame(total: int, length: int, stride: int, place: float) -> int:
    """Of the clip at that place in a video of `total` frames."""
    return round(place * max(total - (length - 1) * stride - 1, 0))


def padded(frames: Sequence[T], length: int) -> list[T]:
    return [*frames, *[frames[-1]] * (length - len(frames))]


def panned(image: Picture, length: int) -> list[Picture]:
    """A clip in which a window moves across an image. A still would not show a model's sense of time."""
    width, height = (max(round(_PAN_WINDOW * side), 1) for side in image.size)
    corners = (
        (round(at * (image.width - width)), round(at * (image.height - height))) for at in spread(length)
    )
    return [image.crop((left, top, left + width, top + height)) for left, top in corners]


def note_if_short(name: str, frames: int, length: int) -> None:
    if frames < length:
        warn(f"{name} fills only {frames} of a clip's {length} frames, so its last frame is held.")


class Window(Generic[T]):
    """A clip every `hop` frames, and a last one that ends with the video. Only one clip's frames are held."""

    def __init__(self, length: int, hop: int, stride: int = 1) -> None:
        """One in `stride` frames is used, and only those count for the other two."""
        self._frames: deque[T] = deque(maxlen=length)
        self._length, self._hop, self._stride, self._pushed = length, hop, stride, 0
        self._count, self._due, self._has_unseen = 0, length, False

    @property
    def uses_next(self) -> bool:
        return self._pushed % self._stride == 0

    def push(self, frame: T) -> list[T] | None:
        is_used, self._pushed = self.uses_next, self._pushed + 1
        if not is_used:
            return None
        self._frames.append(frame)
        self._count += 1
        self._has_unseen = self._count != self._due
        if self._has_unseen:
            return None
        self._due += self._hop
        return list(self._frames)

    def last(self) -> list[T] | None:
        # A hop longer than a clip leaves frames out on purpose.
        is_wanted = self._hop <= self._length or self._due == self._length
        return padded(list(self._frames), self._length) if self._has_unseen and is_wanted else None
