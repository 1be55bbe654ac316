"""What the predictor gives for one sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from vitexport.bundle import Array, Floats, Size
from vitexport.errors import InputError
from vitexport.extras import require
from vitexport.media.images import ImageLike, to_rgb
from vitexport.results import Result
from vitexport.tasks.masks import Mask
from vitexport.tasks.prompting import Prompt
from vitexport.tasks.regions import Region

if TYPE_CHECKING:
    import supervision

    from vitexport.tasks.task import Task

Counts = dict[str, dict[str, int]]
NO_TRACK = -1
_IN_PLACE_OF_TOP = ("error", "embedding", "values", "boxes", "classes", "depth", "outputs")
_PLACES = {"work": 4, "time": 6, "end": 6, "timestamp": 3, "latency_ms": 2}


@dataclass(frozen=True)
class Score(Result):
    index: int
    label: str
    score: float

    def __str__(self) -> str:
        """With the first of a label's synonyms."""
        return f"{self.label.partition(',')[0]} {self.score:.1%}"


@dataclass(frozen=True)
class Box(Score):
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the pixels of the upright image."""
    runs: Mask | None = field(default=None, repr=False)
    """Its mask as it is kept, which has an `area`, an `rle` and an `iou` without being decoded."""
    keypoints: Array | None = field(default=None, compare=False, repr=False)
    """A row of x, y and score for each."""
    track: int | None = None
    """Its identity in its video or camera, from 1. An object gets one when it is seen a second time."""
    then: "Prediction | None" = field(default=None, repr=False)
    """The second model's result for it."""

    def __str__(self) -> str:
        parts = [super().__str__()]
        if self.then:
            parts += [*map(str, self.then.top[:1]), *(f"{each:.4g}" for each in (self.then.values or ())[:3])]
        return f"#{self.track} " * bool(self.track) + ", ".join(parts)

    def crop(self, image: ImageLike) -> Any:
        """A copy of what it shows: an array of an array, and otherwise a Pillow image. It is never empty."""
        if not isinstance(image, np.ndarray):
            upright = to_rgb(image)
            return upright.crop(pixels_of(self.box, upright.size[::-1]))
        left, top, right, bottom = pixels_of(self.box, image.shape[:2])
        return image[top:bottom, left:right].copy()

    @property
    def mask(self) -> Array | None:
        """Booleans at the image's size. They are decoded each time, and not kept."""
        return self.runs.array if self.runs else None

    def json_fields(self) -> dict[str, Any]:
        keypoints = None if self.keypoints is None else self.keypoints.tolist()
        return vars(self) | {"runs": None, "mask": self.runs and self.runs.rle, "keypoints": keypoints}


def pixels_of(box: Sequence[float], size: Size) -> tuple[int, int, int, int]:
    """The whole pixels of an image that a box touches, or else the nearest."""
    (left, right), (top, bottom) = (
        (start := min(max(math.floor(low), 0), side - 1), min(max(math.ceil(high), start + 1), side))
        for low, high, side in zip(box[:2], box[2:], size[::-1], strict=True)
    )
    return left, top, right, bottom


@dataclass(frozen=True)
class Event(Result):
    kind: Literal["cross", "enter", "leave"]
    name: str
    """The line's or the zone's."""
    track: int
    label: str
    direction: str
    """`in` or `out`."""

    def __str__(self) -> str:
        return f"{self.name}: #{self.track} {self.label.partition(',')[0]} went {self.direction}"


@dataclass(frozen=True, eq=False)
class Detections:
    """The best first. Indexing it with a mask, indices or a slice gives those objects."""

    classes: Array
    scores: Array
    boxes: Array
    """Left, top, right and bottom."""
    labels: Array
    """Each object's class name."""
    masks: Array | None = None
    """Each object's `Mask`."""
    keypoints: Array | None = None
    """For each object and each of its keypoints: x, y and score."""
    tracks: Array | None = None
    """Each object's identity, or -1 while it has none."""
    then: Array | None = None
    """Each object's `Prediction` from the second model."""

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        """One after another, in their own order. All must have the same fields."""
        if not parts:
            return cls(np.empty(0, np.intp), np.empty(0), np.empty((0, 4)), np.empty(0, object))
        arrays = ([getattr(part, each.name) for part in parts] for each in fields(cls))
        found: list[Any] = [None if all(it is None for it in at) else np.concatenate(at) for at in arrays]
        return cls(*found)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Array | slice) -> "Detections":
        return Detections(**{name: each[which] for name, each in vars(self).items() if each is not None})

    def __eq__(self, other: object) -> bool:
        arrays = vars(self).items()
        return isinstance(other, Detections) and all(np.array_equal(it, vars(other)[at]) for at, it in arrays)


@dataclass(frozen=True)
class Area(Result):
    index: int
    label: str
    area: int
    """In the image's pixels."""


@dataclass(frozen=True)
class Prediction(Result):
    source: str | None
    top: list[Score]
    time: float | None = None
    """For a frame, or a clip's first frame: seconds since its video began."""
    error: str | None = None
    """Only from `stream`: why the source could not be read. `top` is then empty."""
    embedding: Floats | None = field(default=None, compare=False, repr=False)
    """From a model without a classifier, in place of `top`."""
    row: int | None = None
    """Where `stream` has put the embedding in its `output`."""
    end: float | None = None
    """The time of a clip's last frame."""
    dropped: int | None = None
    """From a live source: the frames, or clips, that were passed over since the last prediction."""
    values: list[float] | None = None
    """From a regression model, in place of `top`: its outputs, untouched."""
    size: Size | None = None
    """The upright image's height and width, where the result is in its pixels."""
    detections: Detections | None = None
    """From a detector, as arrays. `boxes` has the same one by one."""
    classes: list[Area] | None = None
    """Those in `mask`, the largest first."""
    mask: Array | None = field(default=None, compare=False, repr=False)
    """From a segmenter: each pixel's class."""
    depth: Floats | None = field(default=None, compare=False, repr=False)
    """Each pixel's, in the model's own units."""
    outputs: dict[str, Array] | None = field(default=None, compare=False, repr=False)
    """From a raw model: every output by its name."""
    file: str | None = None
    """Where `stream` has saved the mask, the depth or the outputs."""
    camera: int | None = None
    """Its camera's place among those that were named, from 0."""
    timestamp: float | None = field(default=None, compare=False)
    """From a live source: the Unix time at which the frame, or a clip's last, arrived."""
    latency_ms: float | None = field(default=None, compare=False)
    """From then until this was ready."""
    prompt: Prompt = field(default=Prompt(), compare=False, repr=False)
    """The points and the box that it was given."""
    events: list[Event] | None = None
    """What happened at the lines and zones in this frame."""
    counts: Counts | None = None
    """By name: a line's running totals `in` and `out`, or how many are `inside` a zone."""
    work: float | None = None
    """With token reuse, the fraction of the frame's patches that were computed."""
    regions: tuple[Region, ...] = field(default=(), compare=False, repr=False)
    """Those lines and zones, in the same order."""
    drawn_by: "Task | None" = field(default=None, compare=False, repr=False)
    """For a second model's keypoints or mask, which the first model cannot draw."""

    @cached_property
    def boxes(self) -> list[Box] | None:
        """From a detector, the best first."""
        if (found := self.detections) is None:
            return None
        rows = (each.tolist() for each in (found.classes, found.labels, found.scores, found.boxes))
        tracks = (
            None if found.tracks is None else [it if it != NO_TRACK else None for it in found.tracks.tolist()]
        )
        optional = found.masks, found.keypoints, tracks, found.then
        more = ([None] * len(found) if each is None else each for each in optional)
        return [
            Box(index, label, score, tuple(box), *others)
            for index, label, score, box, *others in zip(*rows, *more, strict=True)
        ]

    def to_supervision(self) -> "supervision.Detections":
        """With any masks and tracks. Its `data` has `class_name`, and any `keypoints` and `then`."""
        if (found := self.detections) is None:
            raise InputError("This prediction has no boxes.", self.error or "Use a detector, or SAM.")
        data = {"class_name": found.labels.astype(str), "keypoints": found.keypoints, "then": found.then}
        masks = None
        if found.masks is not None and self.size:
            masks = np.array([each.array for each in found.masks], bool).reshape(-1, *self.size)
        return require("supervision", extra="track").Detections(
            found.boxes.astype(np.float32),
            masks,
            found.scores.astype(np.float32),
            found.classes.astype(int),
            None if found.tracks is None else found.tracks.copy(),
            {name: each.copy() for name, each in data.items() if each is not None},
        )

    @property
    def count_captions(self) -> list[str]:
        """Internal: a line of text for each line and zone."""
        return [
            f"{name}: {', '.join(f'{count} {key}' for key, count in each.items())}"
            for name, each in (self.counts or {}).items()
        ]

    @property
    def array_name(self) -> str | None:
        """Of the field that is too large for JSON, if it has one."""
        return next((name for name in ("mask", "depth", "outputs") if getattr(self, name) is not None), None)

    def rounded(self, name: str) -> Any:
        """A field, with a time to the places that it is written with."""
        value = getattr(self, name)
        return round(value, _PLACES[name]) if value and name in _PLACES else value

    def json_fields(self) -> dict[str, Any]:
        """A large array is not in it, but the file that it was saved in is."""
        found: dict[str, Any] = vars(self) | {"file": None, "detections": None, "boxes": self.boxes}
        del found["prompt"], found["regions"], found["drawn_by"]
        if any(found[name] is not None for name in _IN_PLACE_OF_TOP):
            found["top"] = None
        if self.embedding is not None:
            found["embedding"] = self.embedding.tolist() if self.row is None else None
        if self.array_name:
            found[self.array_name] = self.file
        return found | {name: self.rounded(name) for name in _PLACES}
