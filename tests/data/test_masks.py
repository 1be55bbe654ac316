import numpy as np
import pytest
from PIL import Image

from tests.support.datasets import manifest_of, photos_at
from vitexport import InputError
from vitexport.data.datasets import read_dataset
from vitexport.data.folders import readable
from vitexport.data.masks import MaskFile

SEGMENTER = manifest_of(3, "segment")


@pytest.mark.parametrize(
    ("values", "classes", "first", "read"),
    [
        ([0, 1, 255], 3, 0, [0, 1, -1]),
        ([0, 1, 3], 3, 1, [-1, 0, 2]),
        ([0, 255, 255], 2, 0, [0, 1, 1]),
        ([0, 1, 3], 3, 0, "has the label 3"),
        ([0, 1], 3, 0, "is 1x2, and its image is 1x3"),
        ([[255, 0, 0]] * 3, 3, 0, "has colours"),
    ],
)
def test_what_a_label_png_holds(values, classes, first, read, tmp_path):
    Image.fromarray(np.array([values], np.uint8)).save(tmp_path / "m.png")
    file = MaskFile(tmp_path / "m.png", classes, first)
    if isinstance(read, str):
        with pytest.raises(InputError, match=read):
            file.read((1, 3))
    else:
        assert file.read((1, 3)).tolist() == [read]


def read_all(folder):
    return [
        sample.path.name
        for sample, _ in readable(read_dataset(folder, SEGMENTER), lambda it: it.truth((20, 40)))
    ]


@pytest.mark.parametrize(
    ("mode", "value", "says"), [("RGB", "red", "has colours"), ("L", 3, "has the label 3")]
)
def test_one_mask_in_another_convention_stops_with_advice_about_masks(mode, value, says, tmp_path):
    photos_at(tmp_path, "images/a.png", "images/b.png")
    (tmp_path / "masks").mkdir()
    Image.new(mode, (40, 20)).save(tmp_path / "masks/a.png")
    Image.new(mode, (40, 20), value).save(tmp_path / "masks/b.png")
    with pytest.raises(InputError, match=says) as caught:
        read_all(tmp_path)
    assert "MP4" not in caught.value.fix


def test_only_the_validation_split_is_measured(tmp_path):
    photos_at(
        tmp_path,
        *(f"{kind}/{it}.png" for kind in ("images", "annotations") for it in ("training/a", "validation/b")),
    )
    assert read_all(tmp_path) == ["b.png"]
