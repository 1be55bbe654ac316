import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.support.datasets import SIZE, manifest_of, photos_at
from vitexport import InputError, VitexportWarning
from vitexport.data.datasets import list_images, read_dataset
from vitexport.media.images import read_image

DETECTOR = manifest_of(["N/A", "dog", "cat"])
NAMES, ROW = "names: [cat, dog]\n", "1 0.5 0.25 0.5 0.5\n"
DOG = (1, [10, 0, 20, 10])
ULTRALYTICS = {"images/train/t.jpg": None, "images/val/v.jpg": None, "labels/val/v.txt": ROW}
ROBOFLOW = {"train/images/t.jpg": None, "valid/images/v.jpg": None, "valid/labels/v.txt": ROW}
FLAT = {"images/v.jpg": None, "labels/v.txt": ROW}


def write(folder, files):
    """None stands for a photo."""
    photos_at(folder, *(name for name, text in files.items() if text is None))
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def boxes(place, size=SIZE):
    return {
        each.path.name: [(it["category_id"], np.round(it["bbox"], 3).tolist()) for it in each.truth(size)]
        for each in read_dataset(place, DETECTOR)
    }


@pytest.mark.parametrize(
    ("files", "text"),
    [
        (ULTRALYTICS, "train: images/train\nval: images/val\ntest:\nnc: 2"),
        (ULTRALYTICS, "path: ../datasets/pets\ntrain: [images/train]\nval: [images/val, images/val/]"),
        (ULTRALYTICS, "train: /content/pets/images/train\nval: C:\\pets\\images\\val"),
        (
            {f"pets/{name}": it for name, it in ULTRALYTICS.items()},
            "path: pets\ntrain: images/train\nval: images/val",
        ),
        (
            ULTRALYTICS | {"t.txt": "./images/train/t.jpg", "v.txt": "data/images/val/v.jpg"},
            "train: t.txt\nval: v.txt",
        ),
        (ROBOFLOW, "train: ../train/images\nval: ../valid/images\nroboflow: {version: 1}"),
        ({"a/t.jpg": None, "b/v.jpg": None, "b/v.txt": ROW}, "train: a\nvalid: b"),
    ],
)
def test_data_yaml_gives_val_to_measure_and_train_to_calibrate(files, text, tmp_path):
    write(tmp_path, files | {"data.yaml": NAMES + text})
    for place in (tmp_path, tmp_path / "data.yaml"):
        assert boxes(place) == {"v.jpg": [DOG]}
        assert [each.path.name for each in list_images(place)] == ["t.jpg"]
        (sample,) = read_dataset(place, DETECTOR, split="train")
        assert (sample.path.name, sample.truth(SIZE)) == ("t.jpg", None)


@pytest.mark.parametrize(
    ("files", "places"),
    [
        (ULTRALYTICS | {"classes.txt": "cat\ndog\n"}, ["", "images", "images/val"]),
        (ULTRALYTICS | {"labels/val/classes.txt": "cat\ndog\n\n"}, ["", "images/val"]),
        (ROBOFLOW | {"data.yaml": "names: {1: dog, 0: cat}"}, ["", "valid", "valid/images"]),
        (FLAT | {"labels/classes.txt": "cat\ndog"}, ["", "images"]),
        (
            {"obj_val_data/v.jpg": None, "obj_val_data/v.txt": ROW, "obj.names": "cat\ndog"},
            ["", "obj_val_data"],
        ),
    ],
)
def test_a_folder_finds_its_labels_and_names(files, places, tmp_path):
    write(tmp_path, files)
    for place in places:
        assert boxes(tmp_path / place) == {"v.jpg": [DOG]}, place


def test_ids_without_names_count_only_if_they_reach_the_last_class(tmp_path):
    write(tmp_path, {"classes.txt": "another\nset"})
    with pytest.raises(InputError, match=r"names no categories.*classes\.txt"):
        boxes(write(tmp_path / "set", FLAT))
    with pytest.warns(VitexportWarning, match="own index"):
        assert boxes(write(tmp_path / "set", {"labels/v.txt": f"2{ROW[1:]}"})) == {"v.jpg": [(2, DOG[1])]}


def test_an_image_without_a_label_file_is_background(tmp_path):
    write(
        tmp_path, FLAT | {"data.yaml": NAMES, "images/a.jpg": None, "images/b.jpg": None, "labels/b.txt": ""}
    )
    with pytest.warns(VitexportWarning, match=r"1 image will count as background: .*a\.jpg"):
        assert boxes(tmp_path) == {"a.jpg": [], "b.jpg": [], "v.jpg": [DOG]}


def test_captions_and_other_labels_give_no_map(tmp_path):
    write(
        tmp_path,
        {"a/v.jpg": None, "a/v.txt": "2 dogs in 1999", "b/images/v.jpg": None, "b/annotations/v.xml": ""},
    )
    with pytest.warns(VitexportWarning, match="so there is no mAP"):
        assert [read_dataset(tmp_path / name, DETECTOR)[0].truth(SIZE) for name in "ab"] == [None, None]


def test_fractions_are_of_the_upright_photo(tmp_path):
    photos_at(write(tmp_path, FLAT | {"data.yaml": NAMES}), "images/v.jpg", orientation=6)
    assert boxes(tmp_path, read_image(tmp_path / "images/v.jpg").size[::-1]) == {
        "v.jpg": [(1, [5, 0, 10, 20])]
    }


@pytest.mark.parametrize(
    ("row", "files"),
    [
        ("\ufeff1.0\t5e-1  .25 0.5 0.5 \r\n\r\n", {"data.yaml": NAMES}),
        ("1 .25 0 .75 0 .5 .5", {"data.yaml": NAMES}),
        ("1 .25 0 .75 0 .75 .5 .25 .5", {"classes.txt": "cat\ndog"}),
        ("1 .5 .25 .5 .5 .4 .1 .6 .2", {"data.yaml": NAMES + "kpt_shape: [2, 2]"}),
        ("1 .5 .25 .5 .5 .4 .1 2 0 0 0", {"classes.txt": "cat\ndog"}),
        ("1 .5 .25 .5 .5 .4 .1 1", {"data.yaml": NAMES}),
    ],
)
def test_polygons_and_poses_give_their_boxes(row, files, tmp_path):
    assert boxes(write(tmp_path, FLAT | files | {"labels/v.txt": row})) == {"v.jpg": [DOG]}


@pytest.mark.parametrize(
    ("row", "text", "says"),
    [
        ("1 20 5 20 10", NAMES, r"v\.txt has 20, which is no fraction"),
        ("1 .5 .5 .2 .2 .93", NAMES, "one number too many"),
        ("1 .5 .5 -.2 .2", NAMES, "negative"),
        ("1 0,5 0,5 0,2 0,2", NAMES, "is not five or more numbers"),
        ("1 nan .5 .2 .2", NAMES, "is not five or more numbers"),
        (".5 .5 .2 .2 1", NAMES, "does not start with a class index"),
        ("2 .5 .5 .2 .2", NAMES, r"the category 2, which .*data\.yaml does not list"),
        ("1 .5 .5 .2 .2 .4 .4", NAMES + "kpt_shape: [17, 3]", "is no pose"),
        ("1 .5 .5 .2 .2 .4 .4 .5 .5", None, "could be polygons, or boxes with keypoints"),
        (ROW, NAMES + "nc: 3", "2 names, and nc: 3"),
        (ROW, "names: pets.names", "is wrong at names"),
        (ROW, "- cat", "does not describe a data set"),
        (ROW, NAMES + "train: images", "has no val split"),
        (ROW, NAMES + "val: ../valid/images", "valid/images does not exist"),
        (ROW, NAMES + "val: other", r"No image .* has a label file.*other/w\.txt"),
        (ROW, "names: [cat, hound]", "the model lacks: 'hound'"),
        (ROW, NAMES + '"ignore": ["dog"]', "No category"),
    ],
)
def test_what_would_give_a_wrong_map_stops(row, text, says, tmp_path):
    write(tmp_path, FLAT | {"labels/v.txt": row, "other/w.jpg": None} | ({"data.yaml": text} if text else {}))
    with pytest.raises(InputError, match=says):
        boxes(tmp_path)


def test_val_is_never_calibrated_on_for_want_of_train(tmp_path):
    with pytest.raises(InputError, match="has no train split"):
        list_images(write(tmp_path, FLAT | {"data.yaml": NAMES + "val: images"}))


def test_the_yolo_and_coco_forms_of_one_set_agree(shared):
    file = shared / "coco/instances_val.json"
    content = json.loads(file.read_bytes())
    names = {each["id"]: each["name"] for each in content["categories"]}
    detr = manifest_of([names.get(index, "N/A") for index in range(91)])
    sizes = {each["file_name"]: (each["height"], each["width"]) for each in content["images"]}

    def objects(place):
        truths = {it.path: it.truth(sizes[it.path.name]) for it in read_dataset(place, detr)}
        return {
            path: sorted((it["category_id"], *np.round(it["bbox"], 2)) for it in truth if not it["iscrowd"])
            for path, truth in truths.items()
        }

    wanted = objects(file)
    assert (len(wanted), sum(map(len, wanted.values()))) == (100, 707)
    assert objects(shared / "coco/data.yaml") == wanted
    assert {each.path.parent.name for each in list_images(shared / "coco")} == {"train"}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write(tmp_path_factory.mktemp("yolo"), FLAT | {"data.yaml": NAMES})


POINTS = st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=3, max_size=5)


@settings(max_examples=30)
@given(POINTS, st.sampled_from(["{}", "{:.7f}", "{:.6e}"]), st.sampled_from([" ", "\t"]))
def test_any_polygon_gives_the_same_as_its_box(scratch, points, number, gap):
    low, high = np.min(points, axis=0), np.max(points, axis=0)
    rows = [np.ravel(points), [*(low + high) / 2, *(high - low)]]
    text = "\n".join(gap.join(["0", *map(number.format, row)]) for row in rows)
    found = boxes(write(scratch, {"labels/v.txt": text, "data.yaml": NAMES}))["v.jpg"]
    assert found == [(2, pytest.approx(np.ravel([low, high - low] * np.flip(SIZE)), abs=2e-3))] * 2


NUMBERS = st.lists(st.sampled_from([*"01112", ".5", ".5", "-1", "1e999", "٣", "x", "\n"]), max_size=9)
LINES = [
    "val: images",
    "val: [[]]",
    "path: ~",
    "nc: x",
    "names: {0: a, 9: dog}",
    "kpt_shape: [1, 2]",
    ":",
    "1: 2",
]


@settings(max_examples=60)
@given(NUMBERS.map(" ".join), st.lists(st.sampled_from(LINES), max_size=2).map("\n".join))
def test_any_text_gives_boxes_or_an_error(scratch, row, text):
    with suppress(InputError):
        found = boxes(write(scratch, {"labels/v.txt": row, "data.yaml": NAMES + text}))["v.jpg"]
        assert all(index in (1, 2) and np.isfinite(box).all() and min(box[2:]) >= 0 for index, box in found)
