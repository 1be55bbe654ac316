"""The bound on an upload's memory, against real peaks."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.client import encoded
from tests.support.drawing import blobs, write_clip, write_png
from vitexport.media.cost import decoding_cost
from vitexport.media.frames import EXACT, Fast
from vitexport.media.kinds import Encoded
from vitexport.media.sources import Reader
from vitexport.media.transforms import HALF, make_preprocessing

PHOTOS = make_preprocessing((224, 224), 0.9, "bicubic", HALF, HALF)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def decoding_bytes(file, fast=EXACT):
    return decoding_cost(file, Reader([PHOTOS], fast))[0]


def assert_bounded(preprocessing, folder):
    files = sorted(folder.iterdir())
    command = [sys.executable, "-m", "tests.support.peaks", preprocessing.model_dump_json(), *files]
    lines = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).splitlines()
    for file, line in zip(files, lines, strict=True):
        bound, peak = map(int, line.split())
        assert bound / 10 < peak <= bound, file.name


@on_linux
def test_images(tmp_path):
    image, exif = blobs(0, (2400, 2000)), Image.Exif()
    exif[0x0112] = 6
    pixels = np.asarray(image)
    image.save(tmp_path / "turned.jpg", exif=exif)
    image.convert("CMYK").save(tmp_path / "progressive.jpg", progressive=True)
    image.save(tmp_path / "fast.jpg", progressive=True, subsampling=0)
    image.convert("RGBA").save(tmp_path / "alpha.png", exif=exif, compress_level=0)
    image.save(tmp_path / "a.webp", method=0)
    write_png(tmp_path / "deep.png", np.full_like(pixels, 50000, np.uint16))
    floats = np.full_like(pixels, 0.5, np.float32)
    tifffile.imwrite(tmp_path / "a.tif", floats, photometric="rgb", compression="zstd", rowsperstrip=2000)
    np.save(tmp_path / "a.npy", pixels)
    assert_bounded(PHOTOS, tmp_path)


@on_linux
def test_a_clip_is_not_held_at_its_full_size(tmp_path):
    write_clip(tmp_path / "a.mp4", [blobs(0, (1920, 1080))] * 24, "libx264", options={"preset": "ultrafast"})
    assert_bounded(
        make_preprocessing((32, 32), None, "nearest", HALF, HALF).model_copy(update={"frames": 24}), tmp_path
    )


def test_the_largest_photos_fit_and_what_is_refused_costs_little(tmp_path):
    side, small = struct.pack(">H", 8000), struct.pack(">H", 24)
    jpeg = encoded(blobs(0, (24, 24)), "jpeg").replace(small * 2, side * 2, 1)
    png = write_png(tmp_path / "a.png", np.zeros((24, 24, 3), np.uint16)).read_bytes()
    header = png[12:29].replace(small, side)
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    assert decoding_bytes(Encoded(jpeg), Fast(photos=True)) < 250e6
    for content in (jpeg, png):
        assert 500e6 < decoding_bytes(Encoded(content)) < 650e6
        assert decoding_bytes(Encoded(content, max_pixels=10**7)) < 20e6
        assert decoding_bytes(Encoded(content[:11])) < 20e6
