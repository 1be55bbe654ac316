import json
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st

from tests.support.datasets import SIZE, manifest_of, photos_at
from vitexport import InputError, VitexportWarning
from vitexport.data.datasets import list_images, read_dataset
from vitexport.data.folders import readable
from vitexport.media.images import read_image

DETECTOR = manifest_of(["cat", "dog"])
IMAGE = {"id": 7, "file_name": "a.jpg", "width": 40, "height": 20}
DOG = {"image_id": 7, "category_id": 18, "bbox": [30, 4, 8, 10]}
CONTENT = {"images": [IMAGE], "annotations": [DOG], "categories": [{"id": 18, "name": "dog"}]}
TRUTH = ({"bbox": [30, 4, 8, 10], "area": 80, "iscrowd": 0, "category_id": 1},)


def written(folder, **changes):
    (file := folder / "instances_val.json").write_text(json.dumps(CONTENT | changes))
    return file


def truths(file):
    found = readable(read_dataset(file, DETECTOR), lambda it: it.truth(read_image(it.path).size[::-1]))
    return [truth for _, truth in found]


@pytest.mark.parametrize(
    "name", ["a.jpg", "val/a.jpg", "/home/jo/set/val/a.jpg", "C:\\set\\a.jpg", "../x/a.jpg"]
)
def test_another_machines_path_is_found_by_its_end(name, tmp_path):
    photos_at(tmp_path, "images/val/a.jpg", "images/train/a.jpg")
    file = written(tmp_path, images=[IMAGE | {"file_name": name}])
    assert list_images(file) == [(tmp_path / "images/val/a.jpg", None)] and truths(file) == [TRUTH]


def test_calibration_needs_only_the_images(tmp_path):
    photos_at(tmp_path, "a.jpg")
    assert list_images(written(tmp_path, annotations=None)) == [(tmp_path / "a.jpg", None)]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"categories": []}, "the category 18, which .* does not list"),
        ({"categories": [{"id": 18, "name": "dog"}, {"id": 18, "name": "cat"}]}, "Several categories"),
        ({"images": [{"id": 1}]}, "images.0.file_name"),
        ({"images": [IMAGE, IMAGE]}, "Several images .* the id 7"),
        ({"images": [IMAGE | {"id": 8}]}, "does not list: the ids 7"),
        ({"images": [IMAGE | {"file_name": "z.jpg"}]}, "are not found, such as z.jpg"),
        ({"images": [IMAGE, {"id": 8, "file_name": "/other/a.jpg"}]}, "Both a.jpg and /other/a.jpg"),
        ({"images": [IMAGE | {"width": 80, "height": 40}]}, "80 wide and 40 high, and it is 40 wide"),
        ({"annotations": [DOG | {"bbox": [0.7, 0.2, 0.2, 0.5]}]}, "are fractions"),
        ({"annotations": [DOG | {"bbox": [30, 4, 38, 14]}]}, "only as two corners"),
        ({"ignore": ["dog"]}, "No category"),
    ],
)
def test_what_would_give_a_wrong_map_stops(changes, says, tmp_path):
    photos_at(tmp_path, "a.jpg")
    with pytest.raises(InputError, match=says):
        truths(written(tmp_path, **changes))


def test_one_photo_labelled_in_its_stored_pixels_stops_and_is_not_left_out(tmp_path):
    photos_at(tmp_path, "a.jpg")
    photos_at(tmp_path, "b.jpg", orientation=6)
    turned = IMAGE | {"id": 8, "file_name": "b.jpg"}
    with pytest.raises(InputError, match=r"b\.jpg is 40 wide and 20 high, as it is stored.*EXIF"):
        truths(written(tmp_path, images=[IMAGE, turned]))
    assert truths(written(tmp_path, images=[IMAGE, turned | {"width": 20, "height": 40}])) == [TRUTH, ()]


@pytest.mark.parametrize(("orientation", "image"), [(3, IMAGE), (6, IMAGE | {"width": 0})])
def test_an_orientation_that_sizes_cannot_confirm_is_noted(orientation, image, tmp_path):
    photos_at(tmp_path, "a.jpg", orientation=orientation)
    with pytest.warns(VitexportWarning, match="EXIF orientation"):
        assert truths(written(tmp_path, images=[image])) == [TRUTH]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    photos_at(folder := tmp_path_factory.mktemp("coco"), "a.jpg")
    return folder


ODD = st.sampled_from([None, "", "7", "\0", "x" * 300, -1, 0, 18, 1e400, [], [1, 2, 3, 4], {}])


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from([*IMAGE, *DOG, "area", "name"]), ODD, max_size=2))
def test_any_values_give_the_dog_or_an_error(scratch, odd):
    file = written(scratch, **{key: [each | odd] for key, (each,) in CONTENT.items()})
    with suppress(InputError):
        (sample,) = read_dataset(file, DETECTOR)
        assert [each["category_id"] for each in sample.truth(SIZE)] == [1]
