"""Finding the preprocessing that does what someone else's transform does, by watching it work."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, get_args

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Preprocessing, Size
from vitexport.media.preprocess import preprocess
from vitexport.names import Interpolation

Transform = Callable[[Image.Image], Floats]
"""From an RGB image to channels, height, width."""
Fields = dict[str, Any]

SHAPES: tuple[Size, ...] = ((480, 640), (720, 480), (576, 1024), (500, 500))
"""Wide, tall, a video's and square. From 16:9 to 9:16, no image is more than 23% from one of them."""
ROUNDING = 0.5
"""In grey levels, on average. A resize in floats and the same one in bytes differ by about 0.3."""
EXACT = 0.01
_RISE = 224
# Between them their margins are odd and even, so that roundings differ.
_TEST_SIZES = ((256, 343), (389, 257), (300, 401), (575, 767), (240, 331), (413, 300))
_FILTERS: tuple[Fields, ...] = (
    *({"interpolation": each} for each in get_args(Interpolation)),
    *(
        {"interpolation": kind, "antialias": "none", "align_corners": is_aligned}
        for kind, is_aligned in product(("bilinear", "bicubic"), (False, True))
    ),
    {"interpolation": "bilinear", "antialias": "gaussian"},
)


@dataclass(frozen=True)
class Match:
    preprocessing: Preprocessing
    sizes: tuple[Size, ...]
    """What it makes of `SHAPES`. There are none if it leaves each image at about its own size."""
    bgr: bool
    error: float
    """The mean difference on random pixels, in grey levels."""

    @property
    def is_close(self) -> bool:
        return self.error <= ROUNDING


def grey_levels(got: Floats, wanted: Floats, preprocessing: Preprocessing) -> float:
    """The mean difference between two inputs."""
    return float(np.mean(np.abs(got - wanted).mean(axis=(-2, -1)) * preprocessing.std) * 255)


def match_transform(transform: Transform) -> Match:
    flat = [transform(Image.new("RGB", SHAPES[0][::-1], name)) for name in ("black", "white", "red")]
    low, high, red = (each[:, each.shape[1] // 2, each.shape[2] // 2].astype(float) for each in flat)
    order = slice(None, None, -1 if red[-1] - low[-1] > red[0] - low[0] else 1)
    std, mean = (1 / (high - low))[order], (-low / (high - low))[order]
    plain = Preprocessing(
        size=flat[0].shape[1:],
        short_side=None,
        interpolation="bilinear",
        mean=tuple(mean.round(6) + 0.0),
        std=tuple(np.round(std, 6 + 3 * int(std.max() < 0.1))),
    )
    # With less than the full contrast, since a filter's overshoot is clipped only in bytes.
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(64, 192, (*sides, 3), np.uint8)) for sides in _TEST_SIZES]
    wanted = [transform(image)[order] for image in images]

    def error(fields: Fields, count: int) -> float:
        sized = (plain.model_copy(update=fields | {"size": each.shape[1:]}) for each in wanted[:count])
        trios = zip(images, wanted, sized, strict=False)
        return float(np.mean([grey_levels(preprocess(image, it), each, it) for image, each, it in trios]))

    is_fixed = all(each.shape[1:] == plain.size for each in wanted)
    fits: Callable[[], Iterable[Fields]] = partial(_fits, transform, order, plain) if is_fixed else list
    best: tuple[float, Fields] = np.inf, {}
    for fields in _by_promise(fits, partial(error, count=1)):
        if (best := min(best, (error(fields, len(images)), fields), key=lambda each: each[0]))[0] < EXACT:
            break
    sizes = (plain.size,) if is_fixed else _sizes(transform)
    return Match(plain.model_copy(update=best[1]), sizes, order.step < 0, best[0])


def _by_promise(fits: Callable[[], Iterable[Fields]], error: Callable[[Fields], float]) -> Iterator[Fields]:
    """The few that do best on one image. One that is exact there comes at once, since most are."""

    def candidates() -> Iterator[Fields]:
        yield from _FILTERS[:2]
        likely = sorted([{}, *fits()], key=error)[:4]
        yield from (fit | each for fit, each in product(likely, _FILTERS))
        in_floats = (each for each in _FILTERS if "antialias" in each)
        yield from (each | {"margin": margin} for each, margin in product(in_floats, ("mirror", "square")))

    tried = []
    for fields in candidates():
        tried.append((error(fields), fields))
        if tried[-1][0] < EXACT:
            yield fields
    yield from (fields for _, fields in sorted(tried, key=lambda each: each[0])[:4])


def _fits(transform: Transform, order: slice, plain: Preprocessing) -> Iterator[Fields]:
    """The letterboxes, and the crops that suit the size which it is seen to resize to."""
    for way in product(("corner", "centre"), ("mean", "black", "grey"), ("nearest", "down")):
        yield dict(zip(("letterbox", "padding", "letterbox_rounding"), way, strict=True))
    size, whole = plain.size, [_resized_length(transform, order, plain, axis) for axis in (0, 1)]
    for rounding, more in product(("down", "nearest"), (0, -1, 1)):
        if (height := whole[0] + more) < size[0]:
            continue
        in_proportion = height * size[1] / size[0]
        widths = sorted(
            {max(each, size[1]) for each in (math.floor(in_proportion), math.ceil(in_proportion))}
        )
        crops: list[Fields] = [{"short_side": height}] * (height >= max(size))
        crops += [{"cover": (height, each)} for each in widths if size[0] != size[1]]
        crops += [{"squash": (height, each)} for each in (*widths, whole[1] + more) if each >= size[1]]
        yield from (each | {"crop_rounding": rounding} for each in crops)


def _resized_length(transform: Transform, order: slice, plain: Preprocessing, axis: int) -> int:
    """Of a wide image before any crop, from the slope of a grey ramp."""
    places = np.indices(SHAPES[0]) + 0.5
    # It also rises a little the other way, so that roundings average out.
    ramp = _RISE * places[axis] / SHAPES[0][axis] + (255 - _RISE) * places[1 - axis] / SHAPES[0][1 - axis]
    levels = transform(Image.fromarray(np.rint(ramp).astype(np.uint8)).convert("RGB"))[order][0]
    line = 255 * plain.std[0] * levels.mean(axis=1 - axis, dtype=float)[2:-2]
    return round(_RISE / max(np.polyfit(np.arange(len(line)), line, 1)[0], _RISE / (4 * plain.size[axis])))


def _sizes(transform: Transform) -> tuple[Size, ...]:
    def size(image: Size) -> Size:
        _, height, width = transform(Image.new("RGB", image[::-1])).shape
        return height, width

    if size((2400, 1800))[0] > 1.5 * size((1200, 900))[0]:
        return ()
    return tuple({height / width: (height, width) for height, width in map(size, SHAPES)}.values())
