"""Text, colours and masks, for drawing a result on an image."""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vitexport.bundle import Array
from vitexport.tasks.prediction import Detections, Prediction
from vitexport.tasks.regions import Line

PAGE_SIDE = 960
"""The longest side of an image on a page."""
_LINES_IN_HEIGHT = 24
_GOLDEN_RATIO = 0.618034
_TINT, _ZONE_TINT = 110, 40
_REGION = (255, 221, 0)


def colour_of(index: int) -> tuple[int, int, int]:
    """A class's. Those of nearby indices are far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.85, (0.95, 0.7, 0.82)[index % 3])
    return round(255 * red), round(255 * green), round(255 * blue)


def text_height(image: Image.Image) -> int:
    return max(min(image.size) // _LINES_IN_HEIGHT, 10)


def label_height(image: Image.Image) -> int:
    """Of a box. It is still 12 pixels once a page has shrunk the image to a phone's 310 by 520."""
    width, height = (min(side, PAGE_SIDE) for side in image.size)
    return max(2 * text_height(image) // 3, width // 24, height // 40, 10)


def one_line(text: str) -> str:
    return " ".join(text.split())[:80]


def captioned(image: Image.Image, caption: Sequence[str]) -> Image.Image:
    size = text_height(image)
    draw, margin, pitch = ImageDraw.Draw(image, "RGBA"), size // 3, size + size // 3
    lines = [one_line(line) for line in caption[: image.height // 2 // pitch or 1]]
    if lines:
        width = max(draw.textlength(line, font(size)) for line in lines)
        draw.rectangle((0, 0, width + 2 * margin, len(lines) * pitch + margin), (0, 0, 0, 170))
    for row, line in enumerate(lines):
        draw.text((margin, margin + row * pitch), line, "white", font(size))
    return image


def draw_label(image: Image.Image, text: str, corner: Array, colour: tuple[int, int, int]) -> None:
    """Above that point and to its right, or as near as the image allows."""
    pen, text, size = ImageDraw.Draw(image), one_line(text), label_height(image)
    width, height = pen.textlength(text, font(size)) + 4, size + size // 4
    left, top = max(min(corner[0], image.width - width), 0), max(min(corner[1], image.height) - height, 0)
    pen.rectangle((left, top, left + width, top + height), colour)
    pen.text((left + 2, top), text, "black" if np.dot(colour, (3, 6, 1)) > 1200 else "white", font(size))


def draw_regions(image: Image.Image, prediction: Prediction, scale: Array) -> None:
    """A line has an arrow that points in."""
    pen, size = ImageDraw.Draw(image, "RGBA"), label_height(image)
    for region in prediction.regions:
        points = np.multiply(region.points, scale)
        if isinstance(region, Line):
            along = size / 2 * (points[1] - points[0]) / np.hypot(*(points[1] - points[0]))
            arrow = points.mean(axis=0) + np.array([along, -along, (2 * along[1], -2 * along[0])])
            pen.polygon(arrow.ravel().tolist(), _REGION)
        else:
            pen.polygon(points.ravel().tolist(), (*_REGION, _ZONE_TINT))
        pen.line([*points.ravel().tolist(), *points[0]], _REGION, max(size // 6, 2))


def draw_counts(image: Image.Image, prediction: Prediction, scale: Array) -> None:
    for region, caption in zip(prediction.regions, prediction.count_captions, strict=True):
        points, size = np.multiply(region.points, scale), label_height(image)
        is_below = isinstance(region, Line) and points[0, 0] < points[1, 0]  # The arrow is above.
        corner = points[points.sum(axis=1).argmin()] + (0, is_below * (size + size // 4))
        draw_label(image, caption, corner, _REGION)


def masked(image: Image.Image, detections: Detections) -> Image.Image:
    """Tint and outline each mask, the best on top. The image may be smaller than the one they are of."""
    if detections.masks is None:
        return image
    line = max(min(image.size) // 360, 1)
    for index, mask in zip(detections.classes.tolist()[::-1], detections.masks[::-1], strict=True):
        left, top, right, bottom = mask.box
        y, rows = _shown(image.height, mask.size[0], top, bottom)
        x, columns = _shown(image.width, mask.size[1], left, right)
        if len(rows) and len(columns):
            around = np.pad(inside := mask.sampled(rows, columns), line)
            is_deep = around[: -2 * line, line:-line] & around[2 * line :, line:-line]
            is_deep &= around[line:-line, : -2 * line] & around[line:-line, 2 * line :]
            opacity = np.where(is_deep, np.uint8(_TINT), np.uint8(255)) * inside
            image.paste(colour_of(index), (x, y), Image.fromarray(opacity))
    return image


def _shown(side: int, original: int, start: int, end: int) -> tuple[int, Array]:
    """Along one side of a drawing: its first pixel in that stretch of the original, and what each shows."""
    places = (2 * np.arange(side) + 1) * original // (2 * side)
    first, last = np.searchsorted(places, (start, end)).tolist()
    return first, places[first:last]


@cache
def font(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own has only ASCII.
    except OSError:
        return ImageFont.load_default(size)
