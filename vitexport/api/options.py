"""Options that may be given as text, or as numbers or lists."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from numbers import Integral
from typing import cast

import numpy as np

from vitexport.bundle import MAX_BATCH, Bundle, Size, format_size
from vitexport.errors import InputError, opt
from vitexport.stages.conversion import require_fp8_opset
from vitexport.targets import OLDEST, OPSETS

Numbers = int | str | Sequence[int]
Sizes = Numbers | Sequence[Numbers]

_MOST_SIZES = 8
SIDES = range(8, 2048 + 1)
_FRAME_SIDES = range(16, 4096 + 1, 2)
_BY = "[x,\N{MULTIPLICATION SIGN}]"


def parse_size(size: Numbers) -> Size:
    height, width = _pair(size, _BY, f"{opt.size(384)}, or height by width: {opt.size('224x320')}")
    if height not in SIDES or width not in SIDES:
        raise InputError(
            f"A size of {size} is out of range.", f"Each side is from {SIDES[0]} to {SIDES[-1]}."
        )
    return height, width


def parse_sizes(given: Sizes | None) -> list[Size]:
    sizes = list(dict.fromkeys(map(parse_size, _listed(given))))
    if len(sizes) > _MOST_SIZES:
        raise InputError(f"{len(sizes)} sizes are too many for one bundle.", f"Pass up to {_MOST_SIZES}.")
    for first, second in combinations(sizes, 2):
        if first[0] * second[1] == first[1] * second[0]:
            raise InputError(
                f"{format_size(first)} and {format_size(second)} have the same proportions, by which "
                "an image's size is chosen, so the second would never run.",
                "Leave one out, or give each a bundle of its own.",
            )
    return sizes


def parse_frames(given: Sizes | None) -> list[Size]:
    """They are written as cameras' are, with the width first."""
    frames = []
    for each in _listed(given):
        width, height = _pair(each, _BY, opt.frame("1920x1080"))
        if (np.size(each) == 1 and not re.search(_BY, str(each).lower())) or not {width, height} <= set(
            _FRAME_SIDES
        ):
            raise InputError(
                f"{each} is not a frame's width by its height.",
                f"Write {opt.frame('1920x1080')}. Each is even, and at most {_FRAME_SIDES[-1]}.",
            )
        frames.append((height, width))
    return list(dict.fromkeys(frames))


def _listed(given: Sizes | None) -> Sequence[Numbers]:
    """Two numbers are one size. Any other list is of sizes."""
    is_list = isinstance(given, list | tuple) and not all(isinstance(each, Integral) for each in given)
    return cast(Sequence[Numbers], given if is_list else [] if given is None else [given])


def sizes_among(bundle: Bundle, given: Sizes | None) -> list[Size | None]:
    """Those of the bundle's that were asked for, or by default all."""
    own = {bundle.manifest.at(size).preprocessing.size: size for size in bundle.manifest.sizes}
    for size in (asked := parse_sizes(given)):
        if size not in own:
            nearest = format_size(bundle.manifest.nearest(size).preprocessing.size)
            raise InputError(
                f"{bundle.path} has no size {format_size(size)}, "
                f"only {', '.join(map(format_size, own))} (height by width).",
                f"Images of those proportions go to {nearest}: pass {opt.size(nearest)}",
            )
    return [own[size] for size in asked or own]


def parse_batch(batch: Numbers) -> range:
    smallest, largest = _pair(batch, "[:-]", f"{opt.batch(4)}, or a range: {opt.batch('1:8')}")
    if not 1 <= smallest <= largest <= MAX_BATCH:
        raise InputError(
            f"A batch of {batch} is out of range.",
            f"It is from 1 to {MAX_BATCH}, with the smaller end first.",
        )
    return range(smallest, largest + 1)


def parse_schedule(schedule: str | Mapping[int, int]) -> dict[int, int]:
    """In the order of the blocks."""
    try:
        words = schedule.replace(",", " ").split() if isinstance(schedule, str) else ()
        given = [each.split(":") for each in words] if isinstance(schedule, str) else schedule.items()
        steps = sorted((_whole_number(str(block)), _whole_number(str(kept))) for block, kept in given)
    except (AttributeError, ValueError):
        steps = []
    falls = all(earlier[0] < later[0] and earlier[1] > later[1] for earlier, later in pairwise(steps))
    if not (steps and falls and steps[0][0] >= 0 and steps[-1][1] > 0):
        raise InputError(
            f"{schedule!r} is not a list of blocks, each with fewer tokens than the last.",
            f"Write {opt.merge_schedule('3:128,5:80,7:48')} to keep 128 tokens from block 3 on, and so on.",
        )
    return dict(steps)


def _pair(given: Numbers, separator: str, example: str) -> tuple[int, int]:
    try:
        parts = (
            re.split(separator, given.lower()) if isinstance(given, str) else np.array(given, object, ndmin=1)
        )
        numbers = [_whole_number(str(part)) for part in parts]
        first, second = numbers * 2 if len(numbers) == 1 else numbers
    except (TypeError, ValueError):
        raise InputError(f"{given!r} is not one whole number or two.", f"Write {example}") from None
    return first, second


def _whole_number(text: str) -> int:
    if "_" in text:  # int() would read a batch of 1_8 as 18.
        raise ValueError(text)
    return int(text)


def parse_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """Layers' names, in a list or with commas between."""
    parts = ",".join([names] if isinstance(names, str) else names or ()).split(",")
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def parse_opset(opset: int | None, *, for_fp8: bool) -> int:
    if opset is not None and opset not in OPSETS:
        raise InputError(
            f"{opt.opset(opset)} is not from {OPSETS[0]} to {OPSETS[-1]}.",
            f"{OPSETS[0]} brought LayerNormalization, and {OPSETS[-1]} is the last that {OLDEST} reads.",
        )
    if for_fp8:
        require_fp8_opset(opset or OLDEST.opset)
    return int(opset or OLDEST.opset)
