"""What a fixed camera sees, made on the spot."""

import numpy as np
from PIL import Image

from tests.support.drawing import blobs, write_video

SIZE = (96, 128)
"""Six patches by eight."""


def room(seed=0):
    return np.array(blobs(seed, SIZE[::-1]))


def with_square(image, left, top=32, side=32, level=255):
    image = image.copy()
    image[top : top + side, max(left, 0) : max(left + side, 0)] = level
    return image


def crossing(seed=0, frames=24):
    """A square crosses, and stands still for every fourth frame."""
    return [with_square(room(seed), 5 * (index - index // 4)) for index in range(frames)]


def write(path, frames):
    path.parent.mkdir(exist_ok=True, parents=True)
    return write_video(path, list(map(Image.fromarray, frames)), options={"crf": "0", "preset": "ultrafast"})
