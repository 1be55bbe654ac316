"""Only what vitexport wrote is replaced, it is never read again, and its names take no memory."""

import json
import random
import tracemalloc
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from PIL import Image

import vitexport
from tests.support.drawing import blobs, write_folder, write_video
from vitexport import InputError
from vitexport.media.output_file import is_own
from vitexport.predict.saving import Names, as_rows
from vitexport.tasks.prediction import Prediction


@pytest.fixture(scope="module")
def segmenting(segmenter):
    return vitexport.load(segmenter, threads=1)


@pytest.mark.parametrize(
    ("option", "value", "written"),
    [
        ("annotate", f"b.{suffix}", None)
        for suffix in ("png", "jpg", "webp", "tif", "bmp", "mp4", "mov", "mkv")
    ]
    + [
        ("annotate", "out", "out/a.annotated.jpg"),
        ("output", "out", "out/a.mask.png"),
        ("csv", "a.csv", None),
    ],
)
def test_a_users_file_is_replaced_only_if_asked_and_our_own_always(
    option, value, written, segmenting, tmp_path
):
    is_video = value.endswith(("mp4", "mov", "mkv"))
    source = write_video(tmp_path / "a.mp4", [blobs(0)]) if is_video else tmp_path / "a.png"
    blobs(0).save(tmp_path / "a.png")
    (path := tmp_path / (written or value)).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    with pytest.raises(InputError, match=r"left as it was.*`overwrite=True`"):
        list(segmenting.stream(source, **{option: tmp_path / value}))
    assert path.read_text() == "mine"
    for overwrite in (True, False):
        before = path.stat().st_ino
        list(segmenting.stream(source, overwrite=overwrite, **{option: tmp_path / value}))
        assert path.stat().st_ino != before
    if not (is_video or option == "csv"):
        assert np.asarray(Image.open(path)).shape[:2] == (80, 96)


def test_arrays_are_told_from_numpys_own(raw_bundle, photos, tmp_path):
    given = [Prediction("a", [], embedding=np.ones(4, np.float32))]
    np.save(mine := tmp_path / "e.npy", np.zeros((1, 4), np.float32))
    with pytest.raises(InputError, match=r"results are in .*e-2\.npy"):
        list(as_rows(iter(given), mine, 4, Event(), False, False))
    list(as_rows(iter(given * 2), tmp_path / "e-2.npy", 4, Event(), False, False))
    assert (np.load(mine).sum(), np.load(tmp_path / "e-2.npy", mmap_mode="r").sum()) == (0, 8)
    (result,) = vitexport.load(raw_bundle).stream(photos / "000.png", output=tmp_path)
    assert is_own(Path(result.file)) and list(np.load(result.file)) == list(result.outputs)


def test_results_inside_the_input_folder_are_no_inputs(segmenter, cli, tmp_path):
    folder = write_folder(tmp_path / "in", 2)

    def sources(*arguments):
        outcome = cli("predict", segmenter.path, *arguments, "--json")
        assert outcome.code == 0, outcome.err
        return [Path(json.loads(line)["source"]).name for line in outcome.out.splitlines()]

    for _ in range(2):
        assert sources(folder, "-o", folder, "--annotate", folder / "drawn") == ["000.png", "001.png"]
    assert sources(*sorted(folder.glob("*.png")), "-o", folder) == ["000.png", "001.png"]
    assert sources(folder / "drawn") == ["000.annotated.jpg", "001.annotated.jpg"], (
        "unless they are asked for"
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_two_results_share_a_name(seed):
    chance, names = random.Random(seed), Names(Path(), ".png")
    stems = ["a", "A", "a-2", "a-2-2", "a.00000040", "a.00000040-2", "a.00000000"]
    given = [
        Prediction(f"{chance.choice('xy')}/{chance.choice(stems)}.bin", [], chance.choice([None, 0, 0.04]))
        for _ in range(200)
    ]
    assert len({str(names.of(each)).casefold() for each in given}) == len(given)


def test_names_take_no_memory_for_a_frame_and_no_search_for_a_repeat(tmp_path, monkeypatch):
    names = Names(tmp_path, ".png")

    def kept_after(indices):
        for index in indices:
            names.of(Prediction("a", [], camera=0, timestamp=1e9 + index))
            names.of(Prediction("a.mp4", [], time=index))
        # Not all that is held: pathlib interns each name, and that table is renewed now and then.
        held = tracemalloc.take_snapshot().statistics("filename")
        return sum(each.count for each in held)

    tracemalloc.start()
    try:
        first, later = kept_after(range(200)), kept_after(range(200, 1200))
    finally:
        tracemalloc.stop()
    assert later - first < 300

    tries = []
    monkeypatch.setattr("vitexport.predict.saving._numbered", lambda *parts: tries.append(1) or str(parts))
    assert len({names.of(Prediction(f"{index}/same.jpg", [])) for index in range(50)}) == len(tries) == 50
