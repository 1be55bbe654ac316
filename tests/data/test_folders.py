import os
import shutil

import numpy as np
import pytest

from tests.support.drawing import write_folder
from vitexport import InputError, VitexportWarning
from vitexport.data.calibration import Inputs, built_in_photos, calibration_data
from vitexport.data.datasets import read_dataset
from vitexport.data.folders import find_files
from vitexport.models.checkpoints import libraries

RECIPE = libraries.T2T.preprocessing((32, 32))


def test_clutter_is_passed_over_and_links_do_not_loop(tmp_path):
    write_folder(tmp_path / "inner", 1)
    for name in (".DS_Store", "._000.png", "Thumbs.db", "README", "B.JPG"):
        (tmp_path / name).touch()
    (tmp_path / "inner" / "up").symlink_to(tmp_path)
    assert [path.name for path in find_files(tmp_path)] == ["B.JPG", "000.png"]


def test_a_folder_that_cannot_be_listed_is_a_note(tmp_path, monkeypatch):
    (write_folder(tmp_path, 1) / "lost+found").mkdir()
    iterdir = type(tmp_path).iterdir

    def refusing(folder):  # No permission stops root.
        if folder.name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return iterdir(folder)

    monkeypatch.setattr(type(tmp_path), "iterdir", refusing)
    with pytest.warns(VitexportWarning, match=r"lost\+found, which cannot be listed"):
        assert [path.name for path in find_files(tmp_path)] == ["000.png"]


def test_classes_by_id_label_or_index(t2t_bundle, tmp_path):
    names = {"007": 7, "Golden_Retriever": 207, "n01443537": 1, "tench": 0}
    for name in names:
        write_folder(tmp_path / name, 1)
    assert {
        sample.path.parent.name: sample.label for sample in read_dataset(tmp_path, t2t_bundle.manifest)
    } == names


@pytest.mark.parametrize(
    ("name", "message"),
    [("my dog", "fits none"), ("crane", "fits classes 134 and 517"), (".", "beside the class folders")],
)
def test_an_image_without_a_sure_class_is_an_error(name, message, t2t_bundle, tmp_path):
    write_folder(tmp_path / "tench", 1)
    write_folder(tmp_path / name, 1)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path, t2t_bundle.manifest)


def test_held_out_images_are_never_calibrated_on_even_as_copies(photos, tmp_path):
    for copy in ("a", "b"):
        shutil.copytree(photos, tmp_path / copy)
    data = calibration_data(tmp_path, RECIPE)
    seen, unseen = ({path.name for path in part.paths} for part in (data.calibration, data.held_out))
    assert (len(data.calibration.paths), len(data.held_out.paths), seen & unseen) == (30, 10, set())


def test_names_and_order_do_not_matter(photos, tmp_path):
    for index, path in enumerate(sorted(photos.iterdir())):
        shutil.copy(path, tmp_path / f"{99 - index}.png")
    first, second = calibration_data(photos, RECIPE), calibration_data(tmp_path, RECIPE)
    assert first.sha256 == second.sha256
    assert np.array_equal(list(first.calibration), list(second.calibration))


def test_three_images_are_all_used_and_judged_on_the_built_in_ones(tmp_path):
    (write_folder(tmp_path, 3) / "cut.jpg").touch()
    with pytest.warns(VitexportWarning) as notes:
        data = calibration_data(tmp_path, RECIPE)
    assert "left out: 1" in str(notes[0].message) and "cut.jpg" in str(notes[0].message)
    assert "Too few images" in str(notes[1].message)
    assert (len(data.calibration.paths), set(data.held_out.paths)) == (3, set(built_in_photos()))
    assert len({batch.tobytes() for batch in data.calibration}) == 18


def test_each_built_in_photo_is_credited():
    credits = (built_in_photos()[0].parent / "README.md").read_text()
    assert [path.name for path in built_in_photos() if f"`{path.name}`" not in credits] == []


def test_all_eight_orientations_are_upright_in_calibration(shared):
    first, *others = Inputs(find_files(shared / "orientation"), RECIPE)
    assert len(others) == 7
    assert (
        max(np.abs(other - first).mean() for other in others) < 0.1 * np.abs(first[..., ::-1] - first).mean()
    )


def test_no_images_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no images"):
        calibration_data(tmp_path, RECIPE)


def test_a_pipe_is_passed_over_and_a_broken_link_is_not(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "link.jpg").symlink_to("absent.jpg")
    assert find_files(tmp_path) == [tmp_path / "link.jpg"]
