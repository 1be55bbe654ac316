"""The frames of one sample, from whatever holds them: an image, a video file, or an array."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vitexport.bundle.preprocessing import Preprocessing
from vitexport.bundle.reading import Pixels
from vitexport.errors import InputError, warn
from vitexport.media import clips
from vitexport.media.bands import Picture
from vitexport.media.encoded import File, file_of
from vitexport.media.fast import EXACT, Fast
from vitexport.media.frames import Frame
from vitexport.media.images import ImageLike, read_for
from vitexport.media.preprocess import sample_of
from vitexport.media.video import reading

T = TypeVar("T")
Footage = ImageLike | Sequence[ImageLike]
"""A sequence, or an array with a fourth axis, is a video's frames."""

_PAN_WINDOW = 0.85


def read_sample(path: Path, recipe: Preprocessing) -> Pixels:
    return sample_of(read_clip(path, recipe), recipe)


def read_clip(path: Path, recipe: Preprocessing, place: float = 0.5, fast: Fast = EXACT) -> list[Picture]:
    """A video's clip at that place, from 0 to 1. An image is held for a whole clip."""
    if not reading.is_video(path):
        return [read_for(recipe, fast, False, path)] * (recipe.frames or 1)
    index = reading.Index(path, bit_depth=recipe.bit_depth)
    return _clip_at(index, recipe, recipe.frame_stride, place, partial(_image, recipe, fast))


def clips_of(
    footage: Footage,
    recipe: Preprocessing,
    count: int,
    *,
    every: int = 1,
    bgr: bool = False,
    fast: Fast = EXACT,
    report: reading.Report = warn,
) -> Iterator[list[Picture]]:
    """Up to `count` clips, spread along it. Those that would be the same are given once."""
    length, stride = recipe.frames or 1, recipe.frame_stride * every
    read = partial(read_for, recipe, fast, bgr)
    if (file := file_of(footage)) and reading.is_video(file):
        yield from clips_in(file, recipe, count, partial(_image, recipe, fast), every, report)
    elif (frames := _frames_in(footage)) is not None:
        stride = 1 if len(frames) == length else stride  # That many are a clip already.
        note_if_short("The video", len(frames[::stride]), recipe)
        firsts = (clips.first_frame(len(frames), length, stride, at) for at in clips.spread(count))
        for start in dict.fromkeys(firsts):
            yield clips.padded(list(map(read, frames[start::stride][:length])), length)
    else:
        yield [read(footage)] * length  # type: ignore[arg-type]


def clips_in(
    video: File,
    recipe: Preprocessing,
    count: int,
    keep: Callable[[Frame], T],
    every: int = 1,
    report: reading.Report = warn,
) -> Iterator[list[T]]:
    """As `clips_of`, with what `keep` makes of each frame as it is decoded."""
    length, stride = recipe.frames or 1, recipe.frame_stride * every
    index = reading.Index(video, report=report, bit_depth=recipe.bit_depth)
    note_if_short(video, len(range(0, index.count, stride)), recipe)
    starts = {clips.first_frame(index.count, length, stride, at): at for at in clips.spread(count)}
    return (_clip_at(index, recipe, stride, place, keep) for place in starts.values())


def has_frames(footage: Footage) -> bool:
    """Whether it is a video, in a file or in memory."""
    if file := file_of(footage):
        return reading.is_video(file)
    return _frames_in(footage) is not None


def note_if_short(name: object, frames: int, recipe: Preprocessing) -> None:
    if recipe.frames and frames < recipe.frames:
        warn(f"{name} fills only {frames} of a clip's {recipe.frames} frames, so its last frame is held.")


def panned(image: Picture, length: int) -> list[Picture]:
    """A clip in which a window moves across an image. A still would not show a model's sense of time."""
    width, height = (max(round(_PAN_WINDOW * side), 1) for side in image.size)
    corners = (
        (round(at * (image.width - width)), round(at * (image.height - height)))
        for at in clips.spread(length)
    )
    return [image.crop((left, top, left + width, top + height)) for left, top in corners]


def _clip_at(
    index: reading.Index, recipe: Preprocessing, stride: int, place: float, keep: Callable[[Frame], T]
) -> list[T]:
    length = recipe.frames or 1
    first = clips.first_frame(index.count, length, stride, place)
    return clips.padded(index.read(first, length, stride, keep), length)


def _image(recipe: Preprocessing, fast: Fast, frame: Frame) -> Picture:
    return frame.shrunk_for(recipe if fast.frames else None)


def _frames_in(footage: Footage) -> Sequence[ImageLike] | NDArray[Any] | None:
    if not (isinstance(footage, list | tuple) or (isinstance(footage, np.ndarray) and footage.ndim == 4)):
        return None
    if not len(footage):
        raise InputError("The video has no frames.", "Pass at least one.")
    return footage
