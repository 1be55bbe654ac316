"""Calibration sets made from photos: some that are no evidence, and narrow ones with real content."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps


def _grain(image, random, deviation):
    return random.normal(0, deviation, (image.height, image.width, 3))


def _x_ray(image):
    return ImageOps.invert(image.convert("L")).filter(ImageFilter.GaussianBlur(2)).convert("RGB")


# Each takes this image, the set's first, and a random generator. With the words that must refuse it.
NO_EVIDENCE = {
    "near-black frames": (lambda image, _, random: 3 + _grain(image, random, 2), "nearly flat"),
    "flat colours": (
        lambda image, _, random: random.integers(0, 256, 3) + _grain(image, random, 2),
        "nearly flat",
    ),
    "photos at 1% brightness": (lambda image, _, __: 0.01 * np.asarray(image), "nearly flat"),
    "dark gradients": (
        lambda image, _, random: (
            np.linspace(*random.integers(0, 40, (2, 3)), image.width) + _grain(image, random, 1)
        ),
        "nearly flat",
    ),
    "copies of one photo": (lambda _, first, __: np.asarray(first), "copies of one another"),
    "one photo with sensor noise": (
        lambda _, first, random: first + _grain(first, random, 3),
        "nearly the same",
    ),
    "one photo, shaken": (
        lambda _, first, random: np.roll(first, random.integers(-2, 3, 2), (0, 1)),
        "hardly tells",
    ),
    "white noise": (lambda image, _, random: random.integers(0, 256, np.shape(image)), "hardly tells"),
}
NARROW = {
    "night": lambda image, _, random: 0.1 * np.asarray(image) + _grain(image, random, 1),
    "X-ray": lambda image, _, __: np.asarray(_x_ray(image)),
    "fog": lambda image, _, __: 120 + 0.2 * np.asarray(image),
    "blur": lambda image, _, __: np.asarray(image.filter(ImageFilter.GaussianBlur(25))),
}


def write_domain(folder, images, make):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for index, image in enumerate(images):
        pixels = np.rint(make(image, images[0], random)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.bmp")
    return folder
