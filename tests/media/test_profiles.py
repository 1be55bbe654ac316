"""Colour profiles. What each image should look like is worked out here, without a colour library."""

import io
import struct
from itertools import product

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.support.drawing import blobs, difference
from vitexport.media.images import read_image, to_rgb
from vitexport.media.kinds import has_heif
from vitexport.media.transforms import HALF, make_preprocessing

IMAGE = blobs(0)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3 = imagecodecs.cms_profile(
    "rgb", whitepoint=(0.3127, 0.329, 1), primaries=(0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1), gamma=2.2
)
LINEAR_GREY = imagecodecs.cms_profile("gray", whitepoint=(0.3127, 0.329, 1), gamma=1.0)
SRGB_TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def light(image):
    values = np.asarray(image) / 255
    return np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def stored(values):
    return Image.fromarray(np.rint(255 * values).astype(np.uint8))


def in_p3(image):
    return stored((light(image) @ SRGB_TO_P3.T) ** (1 / 2.2))


def black_ink_only():
    """A printer's profile in which only K shows: its table has the L* of each of CMYK's 16 corners."""
    corners = b"".join(bytes([255 - 255 * inks[3], 128, 128]) for inks in product((0, 1), repeat=4))
    matrix, curve = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * curve + corners + 3 * curve
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "rgba.png", "palette.png", "a.webp", "a.tif", "a.heic"])
def test_display_p3(name, tmp_path):
    has_heif()
    image = in_p3(IMAGE).convert("RGBA" if "rgba" in name else "RGB")
    image = image.quantize() if "palette" in name else image
    image.save(path := tmp_path / name, icc_profile=P3, **{} if "tif" in name else {"quality": 98})
    ignored = difference(image.convert("RGB"), IMAGE).mean()
    with Image.open(path) as opened:
        for shown in (read_image(path), to_rgb(opened), to_rgb(read_image(path))):
            assert difference(shown, IMAGE).mean() < ignored / 2
            assert "palette" in name or difference(shown, IMAGE).mean() < 2.5


def test_a_jpeg_that_is_decoded_fast(tmp_path):
    in_p3(IMAGE).resize((960, 800)).save(tmp_path / "a.jpg", icc_profile=P3, quality=98)
    shown = read_image(
        tmp_path / "a.jpg", shrink_for=make_preprocessing((80, 96), None, "bilinear", HALF, HALF)
    )
    assert difference(shown, IMAGE).mean() < 2 and shown.size == (96, 80)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_grey_in_8_and_16_bits(name, tmp_path):
    grey = IMAGE.convert("L").point(lambda level: 64 + level * 3 // 4)
    for image in (stored(light(grey)), Image.fromarray(np.rint(65535 * light(grey)).astype(np.uint16))):
        image.save(tmp_path / name, icc_profile=LINEAR_GREY)
        assert difference(read_image(tmp_path / name), grey.convert("RGB")).max() <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk(name, tmp_path):
    Image.new("CMYK", (16, 16), (200, 0, 90, 128)).save(tmp_path / name, icc_profile=black_ink_only())
    assert difference(read_image(tmp_path / name), 119).max() <= 2, "an L* of 50"


@pytest.mark.parametrize("profile", [SRGB, LINEAR_GREY, P3[:200], b"broken"], ids=range(4))
def test_srgb_and_a_profile_that_does_not_fit_change_nothing(profile):
    IMAGE.save(content := io.BytesIO(), "png", icc_profile=profile)
    assert to_rgb(content).tobytes() == IMAGE.tobytes()
