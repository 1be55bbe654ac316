"""However a TIFF stores a photo, it reads as that photo."""

import shutil
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.drawing import blobs, difference
from vitexport import InputError, MachineError, VitexportWarning
from vitexport.data.folders import find_files
from vitexport.media.images import read_image, to_rgb

IMAGE = blobs(0)
PIXELS, GREY = np.asarray(IMAGE), np.asarray(IMAGE.convert("L"))
pytestmark = pytest.mark.filterwarnings("error::vitexport.VitexportWarning")


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    ("dtype", "white"),
    [("u1", 255), ("u2", 65535), ("i2", 32767), ("i4", 255)]
    + [(dtype, white) for dtype in ("f2", "f4", "f8") for white in (1, 255)],
)
def test_any_type_in_any_layout(dtype, white, planes, tmp_path):
    values = (PIXELS * float(white) / 255).astype(dtype)
    values = np.moveaxis(values, -1, 0) if planes == "separate" else values
    for options in (
        {"photometric": "rgb"},
        {"photometric": "rgb", "byteorder": ">", "bigtiff": True, "tile": (32, 32), "compression": "lzw"},
        {"photometric": "minisblack", "compression": "zlib"},
    ):
        tifffile.imwrite(path := tmp_path / "scan", values, planarconfig=planes, **options)
        assert difference(read_image(path), IMAGE).max() <= 1
    assert find_files(tmp_path) == [path]


@pytest.mark.parametrize(
    ("mode", "options"),
    [(mode, {}) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB")]
    + [("1", {"compression": "group4"})] * (sys.version_info >= (3, 11))
    + [(mode, {"compression": "jpeg"}) for mode in ("L", "RGB", "CMYK", "YCbCr")],
)
def test_what_pillow_writes(mode, options, tmp_path):
    (image := IMAGE.convert(mode)).save(tmp_path / "a.tif", **options)
    assert difference(read_image(tmp_path / "a.tif"), image.convert("RGB")).mean() < (3 if options else 0.01)


def test_white_as_zero_alpha_and_a_spare_band(tmp_path):
    half = np.full_like(GREY, 128)
    for values, options, shown in (
        (255 - GREY, {"photometric": "miniswhite"}, GREY[..., None]),
        (np.dstack([PIXELS, half]), {"extrasamples": ["unassalpha"]}, PIXELS / 2 + 127),
        (np.dstack([PIXELS // 2, half]), {"extrasamples": ["assocalpha"]}, PIXELS / 2 + 127),
        (np.dstack([PIXELS, half]), {"extrasamples": ["unspecified"]}, PIXELS),
    ):
        tifffile.imwrite(tmp_path / "a.tif", values, **{"photometric": "rgb"} | options)
        assert difference(read_image(tmp_path / "a.tif"), shown).max() <= 2


def test_one_on_its_side(tmp_path):
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    assert difference(read_image(tmp_path / "a.tif"), IMAGE).max() == 0


def test_one_that_pillow_has_opened_and_would_misread(tmp_path):
    planes = np.moveaxis(PIXELS, -1, 0).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    with Image.open(tmp_path / "a.tif") as opened:
        assert difference(to_rgb(opened), IMAGE).max() == 0


def test_what_is_left_out_is_said(tmp_path):
    IMAGE.save(path := tmp_path / "a.tif", save_all=True, append_images=[blobs(1)])
    with pytest.warns(VitexportWarning, match="only the first"):
        assert difference(read_image(path), IMAGE).max() == 0
    tifffile.imwrite(path, np.dstack([GREY] * 5), photometric="minisblack", planarconfig="contig")
    with pytest.raises(InputError, match="`channels=5`"):
        read_image(path)
    tifffile.imwrite(path, PIXELS, rowsperstrip=8)
    with tifffile.TiffFile(shutil.copy(path, odd := tmp_path / "odd.tif"), mode="r+b") as file:
        file.pages[0].tags["Compression"].overwrite(32809)
    with pytest.raises(InputError, match="compressed as THUNDERSCAN"):
        read_image(odd)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match="cut off"):
        read_image(path)


def test_without_the_extra_it_is_named(tmp_path, monkeypatch):
    IMAGE.save(tmp_path / "a.tif")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(MachineError, match=r"vitexport\[tiff\]"):
        read_image(tmp_path / "a.tif")
