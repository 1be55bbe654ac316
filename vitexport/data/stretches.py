"""The stretches of a user's videos that token reuse is searched on, and the others that judge it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np

from vitexport import progress
from vitexport.bundle import Preprocessing, Size, nearest
from vitexport.data.datasets import list_images
from vitexport.data.folders import readable
from vitexport.errors import InputError, opt
from vitexport.media import changes
from vitexport.media.frames import Fast, VideoFrame
from vitexport.media.preprocess import require_rgb
from vitexport.media.video.reading import Index, is_video

TYPICAL_VIDEOS = "Record a minute or more with your cameras, while things come, move and go."
_MOST_VIDEOS, _MOST_PAIRS, _MOST_LOOKED_AT = 24, 5, 64
_FEWEST_SAMPLES = 8
_GLANCES, _GLANCE_PATCH, _MOTION = 4, (16, 16), 24
"""Something happens in a stretch if, among so many of its frames, a cell changes by so many grey levels."""


@dataclass(frozen=True)
class Stretch:
    video: Index
    start: int
    count: int

    def frames(self, stride: int = 1) -> list[VideoFrame]:
        """Read anew each time, so that memory stays flat."""
        return self.video.read(self.start, len(range(0, self.count, stride)), stride, lambda frame: frame)

    def has_motion(self, preprocessing: Preprocessing) -> bool:
        frames = self.frames(max((self.count - 1) // (_GLANCES - 1), 1))
        pixels = (each.pixels(preprocessing, Fast(frames=True)) for each in frames)
        cells = [changes.cell_means(each, preprocessing, _GLANCE_PATCH) for each in pixels]
        return bool(np.ptp(cells, axis=0).max() > _MOTION)


@dataclass(frozen=True)
class Stretches:
    searched: Sequence[Stretch]
    held_out: Sequence[Stretch]


def list_videos(place: Path | None) -> list[Path]:
    videos = (
        [each.path for each in list_images(place, for_clips=True) if is_video(each.path)] if place else []
    )
    if not videos:
        lack = f"{place} has none" if place else "none are named"
        raise InputError(
            f"{opt.reuse(True)} is searched and gated on videos, and {lack}.",
            f"Pass a video or a folder of them as {opt.calib('VIDEOS')}. {TYPICAL_VIDEOS}",
        )
    return videos[:: len(videos) // (_MOST_VIDEOS + 1) + 1]


def choose_stretches(place: Path, sizes: Sequence[Preprocessing], samples: int) -> dict[Size, Stretches]:
    """For each input size that a video goes to. A stretch has up to so many `samples`, and none is still."""
    require_rgb(place, sizes[0])
    by_size = defaultdict[Size, list[Iterator[tuple[Stretch, Stretch]]]](list)

    def open_video(path: Path) -> tuple[Index, Preprocessing]:
        index = Index(path, bit_depth=sizes[0].bit_depth)
        return index, nearest(sizes, Stretch(index, 0, 1).frames()[0].size)

    for _, (index, preprocessing) in readable(list_videos(place), open_video):
        by_size[preprocessing.size].append(_pairs(index, preprocessing, samples))
    found = {}
    with progress.task("Reading the videos"):
        for size, videos in by_size.items():
            in_turn = (pair for turn in zip_longest(*videos) for pair in turn if pair)
            if pairs := list(islice(in_turn, _MOST_PAIRS)):
                found[size] = Stretches(*zip(*pairs, strict=True))
    if not found:
        raise InputError(
            f"The videos in {place} are no evidence: none has two stretches of "
            f"{_length(sizes[0], _FEWEST_SAMPLES)} frames or more in which something moves.",
            TYPICAL_VIDEOS,
        )
    return found


def _pairs(video: Index, preprocessing: Preprocessing, samples: int) -> Iterator[tuple[Stretch, Stretch]]:
    """From all over the video. No two share a frame."""
    length = min(_length(preprocessing, samples), video.count // 2)
    if length < _length(preprocessing, _FEWEST_SAMPLES):
        return iter(())
    places = np.random.default_rng(0).permutation(video.count // length)[:_MOST_LOOKED_AT].tolist()
    stretches = (Stretch(video, place * length, length) for place in places)
    moving = (each for each in stretches if each.has_motion(preprocessing))
    return zip(moving, moving, strict=False)


def _length(preprocessing: Preprocessing, samples: int) -> int:
    """In frames, with those that fill a model's first clip."""
    return ((preprocessing.frames or 1) - 1 + samples) * preprocessing.frame_stride
