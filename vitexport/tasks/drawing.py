"""Text and colours for drawing a result on an image."""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

PAGE_SIDE = 960
"""The longest side of an image on a page."""
_LINES_IN_HEIGHT = 24
_GOLDEN_RATIO = 0.618034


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


@cache
def font(size: int) -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's own has only ASCII.
    except OSError:
        return ImageFont.load_default(size)
