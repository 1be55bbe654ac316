"""Fast decoding gives nearly the tensor that exact decoding does, and is used only where its gate held."""

import json

import av
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import ExifTags, Image

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, difference, write_clip
from vitexport import InputError, VitexportWarning
from vitexport.media.frames import VideoFrame
from vitexport.media.images import read_image, to_rgb
from vitexport.media.preprocess import preprocess, resized_size
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.media.video.reading import read_frames

RECIPES = [
    make_preprocessing(size, crop, kind, HALF, HALF).model_copy(update={"normalise_in_graph": True})
    for size, crop, kind in [
        ((32, 32), 0.875, "bicubic"),
        ((24, 40), 0.9, "bilinear"),
        ((24, 40), None, "lanczos"),
    ]
]
SIDES = st.integers(4, 400).map(lambda half: 2 * half)


def assert_alike(fast, exact, preprocessing):
    assert difference(preprocess(fast, preprocessing), preprocess(exact, preprocessing)).mean() < 2


@settings(max_examples=60)
@given(
    SIDES,
    SIDES,
    st.sampled_from(RECIPES),
    st.sampled_from([1, 0.75, 4 / 3]),
    st.sampled_from(["yuv420p", "yuvj422p", "nv12", "gray", "yuv420p10le"]),
)
def test_any_frame(width, height, preprocessing, pixel_shape, pixels):
    decoded = av.VideoFrame.from_image(blobs(1, (width, height))).reformat(format=pixels)
    frame = VideoFrame(decoded, pixel_shape=pixel_shape)
    fast, exact = frame.shrunk_for(preprocessing), frame.image
    if min(frame.size) > 200:
        assert fast.size[::-1] == resized_size(frame.size, preprocessing)
    assert_alike(fast, exact, preprocessing)


@pytest.mark.parametrize("matrix", [(90,), (180,), (270,), (90, True), (0, True)])
@pytest.mark.parametrize("preprocessing", RECIPES)
def test_turned_and_mirrored_videos(matrix, preprocessing, tmp_path):
    (frame,) = read_frames(write_clip(tmp_path / "a.mp4", [blobs(2, (320, 180))], "libx264", matrix=matrix))
    fast = frame.shrunk_for(preprocessing)
    assert fast.size[::-1] == resized_size(frame.image.size[::-1], preprocessing)
    assert_alike(fast, frame.image, preprocessing)


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("preprocessing", RECIPES)
def test_a_large_jpeg_in_each_orientation(turn, preprocessing, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    blobs(3, (803, 601)).save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    fast, exact = read_image(path, shrink_for=preprocessing), read_image(path)
    assert fast.size[::-1] == resized_size(exact.size[::-1], preprocessing)
    assert_alike(fast, exact, preprocessing)


@pytest.mark.parametrize(
    ("name", "mode", "size"), [("a.jpg", "RGB", 100), ("a.png", "RGB", 800), ("a.jpg", "CMYK", 800)]
)
def test_other_images_are_decoded_exactly(name, mode, size, tmp_path):
    blobs(4, (size, size)).convert(mode).save(path := tmp_path / name)
    assert read_image(path, shrink_for=RECIPES[0]) == read_image(path)


def test_a_cut_off_jpeg_is_refused_all_the_same(tmp_path):
    blobs(4, (800, 600)).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match="cannot be read"):
        read_image(path, shrink_for=RECIPES[0])


def test_arrays_in_any_order_and_layout(vit_bundle):
    rgb = np.asarray(blobs(5, (640, 360)))
    padded = np.dstack([rgb[..., ::-1], np.zeros(rgb.shape[:2], np.uint8)])
    assert all(to_rgb(each, bgr=True) == to_rgb(rgb) for each in (rgb[..., ::-1], padded))
    with vitexport.load(vit_bundle) as model:
        exact, fast = (model.preprocess(rgb[..., ::-1], bgr=True, decode=each) for each in ("exact", "fast"))
        assert np.array_equal(model.preprocess(rgb, decode="auto"), exact)
    assert 0 < np.abs(fast - exact).mean() < 0.02


@pytest.fixture
def large(tmp_path):
    image = blobs(6, (640, 480))
    image.save(tmp_path / "a.jpg")
    return tmp_path / "a.jpg", write_clip(tmp_path / "a.mp4", [image], "libx264")


def scores(bundle, paths, **options):
    with vitexport.load(bundle) as model:
        return [each.top[0].score for each in model.stream(*paths, **options)]


def test_auto_is_fast_where_the_gate_held(vit_bundle, large):
    assert [check.passed for check in vit_bundle.manifest.fast_decoding.values()] == [True, True]
    auto, fast, exact = (scores(vit_bundle, large, decode=each) for each in ("auto", "fast", "exact"))
    assert auto == fast == scores(vit_bundle, large) == pytest.approx(exact, rel=0.05)
    assert np.not_equal(fast, exact).all()
    with vitexport.load(vit_bundle) as model:
        assert np.array_equal(model.preprocess(large[0]), model.preprocess(read_image(large[0])))
        assert model.predict(large[0]).top[0].score == fast[0]
        with pytest.raises(InputError, match="no decoding 'quick'"):
            model.predict(large[0], decode="quick")


def test_a_bundle_without_the_check_decodes_exactly(old_bundle, large):
    assert scores(old_bundle, large) == scores(old_bundle, large, decode="exact")
    assert set(vitexport.check(old_bundle, decode="fast").fast_decoding) == {"photos", "frames"}


def test_the_check_takes_a_strip(old_bundle, tmp_path):
    (tmp_path / "strips").mkdir()
    blobs(0, (30000, 3)).save(tmp_path / "strips/a.png")
    assert (
        vitexport.check(old_bundle, data=tmp_path / "strips", decode="fast").fast_decoding["photos"].samples
        == 1
    )


def test_a_model_that_it_harms_decodes_exactly(large, cli, tmp_path):
    """The nearest pixel keeps all of the grain, which a smaller JPEG has lost."""
    bundle = vitexport.export(
        tiny.T2T.name, random_weights=True, interpolation="nearest", output=tmp_path / "b"
    )
    assert not bundle.manifest.fast_decoding["photos"].passed
    assert scores(bundle, large[:1]) == scores(bundle, large[:1], decode="exact")
    with pytest.warns(VitexportWarning, match="Fast decoding of photos missed its gate"):
        assert scores(bundle, large[:1]) != scores(bundle, large[:1], decode="fast")
    outcome = cli("check", bundle.path, "--decode", "fast")
    assert (
        outcome.code == 1
        and "fast decoding of photos failed" in outcome.out
        and "--decode exact" in outcome.err
    )
    assert json.loads(cli("check", bundle.path, "--json").out)["verdict"] == "pass"
