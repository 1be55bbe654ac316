"""How an image becomes a model's input, as bundle.json records it."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from vitexport.bundle.names import (
    Interpolation,
)
from vitexport.bundle.records import MAX_FRAMES, Record, Size


class Preprocessing(Record):
    """Resize, crop the centre to `size`, and normalise."""

    size: Size
    short_side: PositiveInt | None
    """Resize to this, keeping the proportions."""
    cover: Size | None = None
    """Or resize, keeping the proportions, until this box is just covered."""
    squash: Size | None = None
    """Or resize to exactly this. Without any of the three, it is `size`."""
    crop_rounding: Literal["nearest", "down"] = "nearest"
    """Where an odd margin puts the crop: torchvision rounds to nearest, and transformers down."""
    interpolation: Interpolation
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    normalise_in_graph: bool = False
    """The model takes the bytes themselves, channels last."""
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] | None = None
    """For a video model, how many make a clip."""
    frame_stride: PositiveInt = 1
    """A clip takes one in so many of a video's frames."""
    bit_depth: Annotated[int, Field(ge=8, le=32)] | None = None
    """How many bits are in use in images that are stored in 16 or more, and do not say."""

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (*self._time_axis, *self.size, 3) if self.normalise_in_graph else self.normalised_shape

    @property
    def normalised_shape(self) -> tuple[int, ...]:
        """A sample as PyTorch takes it."""
        return (*self._time_axis, 3, *self.size)

    @property
    def _time_axis(self) -> tuple[int, ...]:
        return (self.frames,) if self.frames else ()

    @property
    def dtype(self) -> Literal["float32", "uint8"]:
        return "uint8" if self.normalise_in_graph else "float32"

    def __str__(self) -> str:
        box = self.cover or self.squash or self.size
        resize = f"{'to cover' if self.cover else 'to'} {format_size(box)}"
        if self.short_side:
            resize = f"of the short side to {self.short_side}"
        crop = f", centre crop to {format_size(self.size)}"
        squashed = not (self.short_side or self.cover) and box == self.size
        mean, std = (",".join(f"{value:.6g}" for value in values) for values in (self.mean, self.std))
        depth = f"{self.bit_depth}-bit images, " if self.bit_depth else ""
        return (
            f"{depth}{self.interpolation} resize {resize}{'' if squashed else crop}, mean {mean}, std {std}"
        )


def format_size(size: tuple[int, int]) -> str:
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
