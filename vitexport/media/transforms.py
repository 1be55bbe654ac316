"""Making a preprocessing from the figures that libraries and users give."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Literal, cast, get_args

import numpy as np
from PIL import Image

from vitexport.bundle import Floats, Preprocessing, Size
from vitexport.errors import InputError, Option, opt, require_choice
from vitexport.media.preprocess import preprocess
from vitexport.names import MAX_CHANNELS, Interpolation
from vitexport.phrases import counted

ByChannel = tuple[float, ...]
Channels = float | Sequence[float] | str
Whole = Literal["squash", "letterbox", "letterbox-corner"]
"""The ways to keep all of an image."""
Crop = float | Whole | str

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5)
_SMALLEST_CROP = 0.25
_LARGEST_STD = 2


def make_preprocessing(
    size: Size, crop: float | None, interpolation: Interpolation, mean: ByChannel, std: ByChannel
) -> Preprocessing:
    """`crop` is the fraction of the image's short side that is kept. None squashes the image."""
    preprocessing = Preprocessing(size=size, short_side=None, interpolation=interpolation, mean=mean, std=std)
    return _with_crop(preprocessing, crop)


def before_crop(size: Size, crop: float) -> Size:
    # 224 / (224 / 242) must give 242 again, whichever way the division rounds.
    height, width = (math.floor(side / crop + 1e-9) for side in size)
    return height, width


def resized(preprocessing: Preprocessing, size: Size) -> Preprocessing:
    """The same preprocessing for another size: it keeps the same fraction of the image."""
    if size == preprocessing.size:
        return preprocessing
    outer = preprocessing.short_side or min(preprocessing.cover or preprocessing.squash or preprocessing.size)
    fraction, result = min(preprocessing.size) / outer, preprocessing.model_copy(update={"size": size})
    if preprocessing.short_side or preprocessing.cover:
        return _with_crop(result, fraction)
    return result.model_copy(update={"squash": preprocessing.squash and before_crop(size, fraction)})


def _with_crop(preprocessing: Preprocessing, crop: float | None) -> Preprocessing:
    box = before_crop(preprocessing.size, crop) if crop else None
    square = box is not None and box[0] == box[1]
    fit = {"short_side": box[0] if box and square else None, "cover": None if square else box, "squash": None}
    return preprocessing.model_copy(update=fit | {"letterbox": None})


def uncropped(preprocessing: Preprocessing, how: Whole = "squash") -> Preprocessing:
    place = {"squash": None, "letterbox": "centre", "letterbox-corner": "corner"}[how]
    return _with_crop(preprocessing, None).model_copy(update={"letterbox": place})


def with_channels(preprocessing: Preprocessing, count: int) -> Preprocessing:
    """With another count, each channel gets the average of the preprocessing's means and of its stds."""
    if count == preprocessing.channels:
        return preprocessing
    mean, std = ((round(fmean(each), 6),) * count for each in (preprocessing.mean, preprocessing.std))
    return preprocessing.model_copy(update={"mean": mean, "std": std})


@dataclass(frozen=True)
class Overrides:
    """The user's changes to the preprocessing that the model's source states."""

    mean: ByChannel | None = None
    std: ByChannel | None = None
    crop: float | Whole | None = None
    interpolation: Interpolation | None = None
    bit_depth: int | None = None
    own_units: bool = False

    @classmethod
    def parse(
        cls,
        mean: Channels | None,
        std: Channels | None,
        crop: Crop | None,
        interpolation: Interpolation | None,
        bit_depth: int | None = None,
        channels: int | None = None,
    ) -> "Overrides":
        if interpolation is not None:
            require_choice("interpolation", interpolation, get_args(Interpolation))
        means, stds = _by_channel("mean", mean), _by_channel("std", std)
        scale = "It applies to pixels from 0 to 1: divide figures for 0 to 255 by 255."
        odd_mean = not all(0 <= value <= 1 for value in means or ())
        odd_std = not all(1e-4 <= value <= _LARGEST_STD for value in stds or ())
        is_a_sensor = channels is not None or any(len(each) not in (1, 3) for each in (means, stds) if each)
        own_units = bool(is_a_sensor and means and stds and min(stds) > 0 and (odd_mean or odd_std))
        scale += f" Or pass both {opt.mean} and {opt.std} in the files' own units." * is_a_sensor
        if odd_mean and not own_units:
            raise InputError(f"{opt.mean(mean)} is not between 0 and 1.", scale)
        if odd_std and not own_units:
            raise InputError(f"{opt.std(std)} is not between 0.0001 and {_LARGEST_STD}.", scale)
        if bit_depth is not None and bit_depth not in range(8, 33):
            raise InputError(
                f"{opt.bit_depth(bit_depth)} is not from 8 to 32.", "Pass 12 for values up to 4,095."
            )
        return cls(means, stds, _crop(crop), interpolation, bit_depth and int(bit_depth), own_units)

    def apply(self, preprocessing: Preprocessing) -> Preprocessing:
        if isinstance(self.crop, str):
            preprocessing = uncropped(preprocessing, self.crop)
        elif self.crop:
            preprocessing = _with_crop(preprocessing, self.crop)
        given = {name: value for name, value in vars(self).items() if value and name != "crop"}
        for name in given.keys() & {"mean", "std"}:
            if len(given[name]) not in (1, preprocessing.channels):
                raise InputError(
                    f"{Option(name)} has {len(given[name])} numbers, "
                    f"for {counted(preprocessing.channels, 'channel')}.",
                    f"Pass one for each channel, or one for all. {opt.channels} says how many there are.",
                )
            given[name] *= preprocessing.channels // len(given[name])
        return preprocessing.model_copy(update=given)

    @property
    def left_open(self) -> list[str]:
        names = (name for name, value in vars(self).items() if value is None and name != "bit_depth")
        return [str(Option(name)) for name in names]


def _by_channel(option: str, given: Channels | None) -> ByChannel | None:
    if given is None:
        return None
    try:
        parts = given.strip("[]() ").replace(",", " ").split() if isinstance(given, str) else given
        values = [float(parts)] if isinstance(parts, int | float) else [float(part) for part in parts]
        if not (0 < len(values) <= MAX_CHANNELS and np.isfinite(values).all()):
            raise ValueError(given)
    except (TypeError, ValueError):
        raise InputError(
            f"{Option(option)(given)} is not one number, or one for each channel.",
            f"Write it as {Option(option)('0.485,0.456,0.406')}",
        ) from None
    return tuple(values)


def _crop(given: Crop | None) -> float | Whole | None:
    if given is None:
        return None
    if given in get_args(Whole):
        return cast(Whole, given)
    with suppress(TypeError, ValueError):
        if _SMALLEST_CROP <= float(given) <= 1:
            return float(given)
    raise InputError(
        f"{opt.crop(given)} is not a fraction from {_SMALLEST_CROP} to 1.",
        "Pass the fraction of the short side to keep, such as 0.875 for 224 of 256. "
        "For no crop, pass squash, letterbox or letterbox-corner.",
    )


Transform = Callable[[Image.Image], Floats]
"""From an image to 3, height, width."""

# Between them their margins are odd and even, so that crop roundings differ.
_TEST_SIZES = ((256, 343), (389, 257), (300, 401), (575, 767), (240, 331), (413, 300))


@dataclass(frozen=True)
class Match:
    preprocessing: Preprocessing
    bgr: bool
    error: float
    """The mean difference on random pixels, in grey levels of 255."""


def match_transform(transform: Transform, sides: Iterable[int]) -> Match:
    """`sides` are the lengths that the transform may resize to before it crops."""
    black, white, red = (transform(Image.new("RGB", (256, 256), name)) for name in ("black", "white", "red"))
    size: Size = black.shape[1:]
    low, high, reddened = (flat[:, size[0] // 2, size[1] // 2].astype(float) for flat in (black, white, red))
    bgr = bool(reddened[2] - low[2] > reddened[0] - low[0])
    order = slice(None, None, -1 if bgr else 1)
    std, mean = (1 / (high - low))[order], (-low / (high - low))[order]
    colours = {"mean": tuple(mean.round(6) + 0.0), "std": tuple(np.round(std, 6 + 3 * int(std.max() < 0.1)))}

    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (*sides, 3), np.uint8)) for sides in _TEST_SIZES]
    wanted = [transform(image)[order] for image in images]

    def error(preprocessing: Preprocessing, count: int) -> float:
        if any(result.shape != black.shape for result in wanted):
            return np.inf  # It keeps each image's own proportions.
        pairs = zip(images[:count], wanted, strict=False)
        differences = [np.abs(preprocess(each, preprocessing) - result) for each, result in pairs]
        return float(np.mean(np.mean(differences, axis=(2, 3)) * std * 255))

    larger = sorted({side for side in sides if max(size) <= side <= 4 * max(size)} | {max(size)})
    fits = [{}, *({"short_side": side} for side in larger), *({"squash": (side, side)} for side in larger)]
    common = {"size": size, "short_side": None, **colours}
    choices = [
        Preprocessing.model_validate(common | fit | {"interpolation": kind, "crop_rounding": rounding})
        for fit, rounding, kind in product(fits, ("down", "nearest"), get_args(Interpolation))
    ]
    promising = sorted(choices, key=lambda preprocessing: error(preprocessing, 1))[:4]
    best = min(promising, key=lambda preprocessing: error(preprocessing, len(images)))
    return Match(best, bgr, error(best, len(images)))
