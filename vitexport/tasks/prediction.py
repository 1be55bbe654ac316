"""What the predictor gives for one sample."""

from dataclasses import asdict, dataclass, field
from typing import Any

from vitexport.bundle.outputs import Array
from vitexport.bundle.reading import Floats
from vitexport.bundle.records import Size


@dataclass(frozen=True)
class Score:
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


@dataclass(frozen=True)
class Area:
    index: int
    label: str
    area: int
    """In the image's pixels."""


@dataclass(frozen=True)
class Prediction:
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
    boxes: list[Box] | None = None
    """From a detector, the best first."""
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

    def to_dict(self) -> dict[str, Any]:
        """Its line of `predict --json`. Arrays are not in it, but the file that one was saved in is."""
        found: dict[str, Any] = vars(self) | {"top": self.top or None, "embedding": None, "file": None}
        found |= {name: self.file for name in ("mask", "depth", "outputs") if found[name] is not None}
        found |= {name: round(found[name], 6) for name in ("time", "end") if found[name]}
        found |= {name: list(map(asdict, found[name])) for name in ("top", "boxes", "classes") if found[name]}
        return {name: each for name, each in found.items() if each is not None}
