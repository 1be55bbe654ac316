"""Lines, zones and classes as users write them, and a box's crop."""

import av
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import ExifTags, Image

from tests.support.drawing import blobs
from vitexport import Box, InputError
from vitexport.tasks.classes import find_classes
from vitexport.tasks.regions import Line, Zone

LABELS = ("Car", "tabby, tabby cat", "a photo of a bus", "crane", "crane", "car, red", "Straße")


def test_every_form_gives_the_same_line():
    forms = "front door = 0, 200,640,2e2", ["front door=0,200,640,200"], {"front door": (0, 200, 640, 200)}
    forms += {"front door": [(0, 200), (640, 200)]}, {"front door": np.array([0, 200, 640, 200])}
    assert {each for form in forms for each in Line.parse(form)} == {
        Line("front door", ((0, 200), (640, 200)))
    }
    assert [(it.camera, it.name) for it in Line.parse("1:a=b=0,0,5,5")] == [(1, "a=b")]


@pytest.mark.parametrize(
    ("kind", "text", "fault"),
    [
        (Line, "0,0,5,5", "needs a name"),
        (Line, (0, 0, 5, 5), "needs a name"),
        (Line, "a\x1b[2J=0,0,5,5", "printable"),
        (Line, "a=0,0,5", "pairs of numbers"),
        (Line, "a=0;0;5;5", "pairs of numbers"),
        (Line, {"a": None}, "pairs of numbers"),
        (Line, "a=5,5,5,5", "two different"),
        (Line, "a=0,0,5,5,9,9", "two different"),
        (Line, "a=0,0.5,1,0.5", "not in an image's pixels"),
        (Line, "a=0,0,nan,5", "not in an image's pixels"),
        (Zone, "a=0,0,50,50", "3 to 256 corners"),
        (Zone, {"a": []}, "3 to 256 corners"),
        (Zone, "a=0,0,5,5,9,9", "no area"),
    ],
)
def test_a_wrong_one_is_refused_with_its_form(kind, text, fault):
    with pytest.raises(InputError, match=rf"{fault}.*NAME=X"):
        list(kind.parse(text))


@settings(max_examples=150)
@given(
    st.sampled_from([Line, Zone]), st.text("a:=,.-e019 \n", max_size=20), st.lists(st.floats(), max_size=8)
)
def test_any_text_is_refused_or_can_be_measured(kind, name, numbers):
    try:
        (region,) = kind.parse(f"{name}={','.join(map(str, numbers))}")
    except InputError:
        return
    assert np.isfinite(region.depth((3.0, 4.0)))


def test_depth_is_the_distance_to_the_edge():
    (line,), (zone,) = Line.parse("a=0,50,90,50"), Zone.parse("L=0,0,20,0,20,80,100,80,100,100,0,100")
    assert (line.depth((10, 20)), line.depth((500, 54))) == (30, -4)
    assert [zone.depth(each) for each in ((5, 50), (50, 50), (20, 10))] == [5, -30, 0]


def test_classes_are_found_in_any_case_and_by_a_synonym():
    found = [find_classes(LABELS, it) for it in ("CAR", "Tabby Cat, crane,", ["car, red", "STRASSE"], "red")]
    assert found == [{0}, {1, 3, 4}, {5, 6}, {5}]


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("cra", "nearest: 'crane', 'Car'"),
        ("bus", "nearest: 'a photo of a bus'"),
        ("zz", "and 4 more"),
        (" ,", "no class"),
    ],
)
def test_an_unknown_class_lists_the_nearest(name, fix):
    with pytest.raises(InputError, match=fix):
        find_classes(LABELS, name)


@settings(max_examples=60)
@given(st.tuples(*[st.floats(-200, 200)] * 4))
def test_a_crop_is_never_empty_or_padded(corners):
    white = Image.new("RGB", (96, 80), "white")
    crop, array = (Box(0, "", 1, corners).crop(each) for each in (white, np.asarray(white)))
    assert array.size and array.min() == 255 and np.array_equal(crop, array)


def test_a_crop_is_of_the_upright_image(tmp_path):
    image, exif, box = blobs(1), Image.Exif(), Box(0, "", 1, (-7.5, 10.5, 30.2, 500))
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(path := tmp_path / "turned.png", exif=exif)
    for each in (path, Image.open(path), np.asarray(image), av.VideoFrame.from_image(image)):
        assert np.array_equal(box.crop(each), np.asarray(image)[10:, :31])
