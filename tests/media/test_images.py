import sys

import numpy as np
import pytest
from PIL import Image, features

from tests.support.drawing import blobs, difference
from vitexport import InputError, VitexportWarning
from vitexport.bundle.preprocessing import Preprocessing
from vitexport.media import kinds
from vitexport.media.images import read_image, to_rgb
from vitexport.media.kinds import Encoded
from vitexport.media.preprocess import preprocess
from vitexport.models.checkpoints import libraries

IMAGE = blobs(0)
GREY = IMAGE.convert("L")
SIXTEEN_BITS = Image.fromarray(np.asarray(GREY, np.uint16) * 257)


@pytest.mark.parametrize(
    ("name", "image", "shown", "tolerance"),
    [
        ("a.JPG", IMAGE, IMAGE, 3),
        ("cmyk.jpg", IMAGE.convert("CMYK"), IMAGE, 3),
        ("a.webp", IMAGE, IMAGE, 4),
        ("a.avif", IMAGE, IMAGE, 4),
        ("a.bmp", IMAGE, IMAGE, 0),
        ("rgba.png", IMAGE.convert("RGBA"), IMAGE, 0),
        ("palette.png", IMAGE.quantize(), IMAGE.quantize(), 0),
        ("grey.png", GREY, GREY, 0),
        ("grey-alpha.png", GREY.convert("LA"), GREY, 0),
        ("deep.png", SIXTEEN_BITS, GREY, 0),
        ("deep.tif", SIXTEEN_BITS, GREY, 0),
        ("wide.tif", GREY.convert("I"), GREY, 0),
        ("float.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ordinary_files_read_as_shown(name, image, shown, tolerance, tmp_path):
    if name.endswith("avif") and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image.save(tmp_path / name)
    assert difference(read_image(tmp_path / name), shown.convert("RGB")).mean() <= tolerance


def test_the_content_decides_the_format(tmp_path):
    IMAGE.save(tmp_path / "a.jpg", "PNG")
    assert read_image(tmp_path / "a.jpg").tobytes() == IMAGE.tobytes()


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, "FLIP_LEFT_RIGHT"),
        (3, "ROTATE_180"),
        (4, "FLIP_TOP_BOTTOM"),
        (5, "TRANSPOSE"),
        (6, "ROTATE_90"),
        (7, "TRANSVERSE"),
        (8, "ROTATE_270"),
    ],
)
def test_exif_orientations_come_out_upright(orientation, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    IMAGE.transpose(Image.Transpose[stored]).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert difference(read_image(tmp_path / "a.jpg"), IMAGE).mean() < 3


def test_colours_under_full_transparency_do_not_matter():
    pixels = np.dstack([IMAGE, np.zeros((80, 96), np.uint8)])
    with pytest.warns(VitexportWarning, match="wholly transparent"):
        assert np.asarray(to_rgb(Image.fromarray(pixels))).min() == 255
    pixels[:, :48, 3] = 255
    for image in (pixels, Image.fromarray(pixels)):
        shown = np.asarray(to_rgb(image))
        assert shown[:, 48:].min() == 255 and np.array_equal(shown[:, :48], pixels[:, :48, :3])


@pytest.mark.parametrize(("mode", "key"), [("L", 7), ("P", 7), ("RGB", (7, 7, 7))])
def test_a_colour_that_is_marked_transparent_is_white(mode, key, tmp_path):
    Image.fromarray(np.array([[7, 90]], np.uint8)).convert(mode).save(tmp_path / "a.png", transparency=key)
    assert np.asarray(read_image(tmp_path / "a.png")).tolist() == [[[255] * 3, [90] * 3]]


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize("padding", [0, 1, 128, 255, "random", "stale"])
def test_a_cameras_fourth_byte_is_padding(padding, bgr):
    random = np.random.default_rng(0).integers(0, 256, (80, 96))
    fourth = {"random": random, "stale": random // 250}.get(padding, padding)
    frame = np.empty((80, 96, 4), np.uint8)
    frame[..., :3], frame[..., 3] = np.asarray(IMAGE)[..., :: -1 if bgr else 1], fourth
    assert to_rgb(frame, bgr=bgr).tobytes() == IMAGE.tobytes()


@pytest.mark.parametrize("padding", [0, 255])
def test_padding_that_comes_first_is_refused(padding):
    with pytest.raises(InputError, match="xRGB"):
        to_rgb(np.dstack([np.full((80, 96), padding, np.uint8), IMAGE]))


@pytest.mark.parametrize(("keep", "message"), [(0, "is empty"), (3, "not an image"), (900, "cannot be read")])
def test_broken_files_are_named(keep, message, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:keep])
    with pytest.raises(InputError, match=rf"a\.png.* {message}"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("side", [12_500, 32_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    (tmp_path / "a.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(InputError, match="more than 150,000,000 pixels"):
        read_image(tmp_path / "a.pgm")


@pytest.mark.parametrize("wrong", [np.zeros((8, 8, 3), np.float32), np.zeros((3, 8, 8), np.uint8), b"bytes"])
def test_other_arrays_are_refused(wrong):
    with pytest.raises(InputError, match="is not an image"):
        to_rgb(wrong)


def test_t2t_preprocessing_is_the_authors():
    image = blobs(1, (767, 575))
    kept = image.resize((330, 248), Image.Resampling.BICUBIC).crop((53, 12, 277, 236))
    wanted = (np.asarray(kept) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    assert (
        difference(
            preprocess(image, libraries.T2T.preprocessing((224, 224))), wanted.transpose(2, 0, 1)
        ).max()
        < 1e-6
    )


def test_fine_stripes_match_transformers_processor():
    transformers = pytest.importorskip("transformers")
    stripes = Image.fromarray((np.indices((575, 767, 3)).sum(axis=0) % 3 * 127).astype(np.uint8))
    wanted = transformers.ViTImageProcessorPil()(stripes, return_tensors="np")["pixel_values"][0]
    assert (
        difference(preprocess(stripes, libraries.TRANSFORMERS.preprocessing((224, 224))), wanted).max() < 1e-6
    )


def test_a_long_strip_gives_its_centre():
    preprocessing = Preprocessing(
        size=(224, 224), short_side=248, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1)
    )
    strip = Image.new("RGB", (1, 60_000))
    strip.paste("white", (0, 29_990, 1, 30_010))
    assert preprocess(strip, preprocessing).min() == 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_opencv_array_declared_as_such_is_the_file(mode):
    pixels = np.asarray(IMAGE.convert(mode))[..., [2, 1, 0, 3][: len(mode)]]
    assert to_rgb(pixels, bgr=True).tobytes() == IMAGE.tobytes() != to_rgb(pixels).tobytes()


def test_a_phones_heic_is_read_upright_or_its_extra_is_named(tmp_path, monkeypatch):
    assert kinds.has_heif()
    (exif := Image.Exif())[0x0112] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(
        path := tmp_path / "a.HEIC", exif=exif.tobytes(), quality=90
    )
    forms = path, Encoded(path.read_bytes())
    assert max(difference(read_image(each), IMAGE).mean() for each in forms) < 3

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.setattr("vitexport.media.images.has_heif", kinds.has_heif.__wrapped__)
    for each in forms:
        with pytest.raises(InputError, match=r"pip install 'vitexport\[heic\]'"):
            read_image(each)
