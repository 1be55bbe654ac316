"""predict --csv, and --threshold for classes."""

import csv
import json
import os
import shutil
from threading import Event

import pytest
from hypothesis import given, strategies as st

import vitexport
from vitexport import VitexportWarning
from vitexport.predict.saving import as_text

CHANGED = ["=1+1", "+1", "-A1", "@SUM(A1)", " =1", "\t=1", "\uff1d1", "007", "1E5", "3-4", "1/2", "12:30 PM"]
CHANGED += ["50%", "$5", "(1)", "MARCH1", "2-Sep", "TRUE", "#N/A", "'tis"]
KEPT = ["cat", "007.jpg", "a=b", "May", "T-shirt", "n01440764", "猫", 'a,"b"\nc', "/data/1.png", ""]


def read(path):
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_what_a_spreadsheet_would_change_is_marked_as_text():
    assert list(map(as_text, CHANGED + KEPT)) == [f"'{each}" for each in CHANGED] + KEPT


@given(st.text("=+-@' \t\n\xa01e.a猫"))
def test_any_text_can_be_had_back_and_starts_no_formula(text):
    assert as_text(text).removeprefix("'") == text and not as_text(text).lstrip().startswith(tuple("=+-@"))


def test_the_table_has_the_lines_values(bundle, cli, photos, tmp_path):
    labels = (*CHANGED[:5], "007", *KEPT[-4:-1], "cat")
    (bundle.path / "bundle.json").write_text(
        bundle.manifest.model_copy(update={"labels": labels}).model_dump_json()
    )
    names = ["=cmd().png", os.fsdecode(b"\xff.png")]
    for name in names:
        shutil.copy(photos / "000.png", tmp_path / name)
    outcome = cli("predict", bundle.path, *names, "absent.png", "--top", 10, "--csv", "out/a.csv", "--json")
    top, rows = json.loads(outcome.out.splitlines()[0])["top"], read(tmp_path / "out/a.csv")
    assert outcome.code == 2 and "Wrote out/a.csv" in outcome.err
    assert list(rows[0]) == ["source", "time", "end", "rank", "index", "label", "score", "error"]
    assert [row["source"] for row in rows] == ["'=cmd().png"] * 10 + ["\\udcff.png"] * 10 + ["absent.png"]
    got = [(int(row["index"]), row["label"], float(row["score"])) for row in rows[:10]]
    assert got == [(each["index"], as_text(each["label"]), each["score"]) for each in top]
    assert "does not exist" in rows[-1]["error"]


@pytest.mark.parametrize(
    ("name", "column", "wanted"),
    [
        ("detector", "x0", lambda each: [str(box.box[0]) for box in each.boxes]),
        ("segmenter", "area", lambda each: [str(area.area) for area in each.classes]),
        ("raw_bundle", "output", lambda each: list(each.outputs)),
    ],
)
def test_other_tasks(name, column, wanted, request, photos, tmp_path):
    (result,) = vitexport.load(request.getfixturevalue(name)).stream(
        photos / "000.png", csv=tmp_path / "a.csv"
    )
    assert [row[column] for row in read(tmp_path / "a.csv")] == wanted(result) != []


def test_only_a_whole_run_replaces_an_earlier_table(vit_bundle, photos, tmp_path, cli):
    model, path, stop = vitexport.load(vit_bundle), tmp_path / "a.csv", Event()
    path.write_text("earlier")
    with pytest.warns(VitexportWarning, match=r"Its results are in .*a-2\.csv"):
        for _ in model.stream(photos, top=1, csv=path, stop=stop):
            assert len(read(tmp_path / "a-2.csv")) == 1, "each row is on disk at once"
            stop.set()
    assert cli("predict", vit_bundle.path, "absent.png", "--csv", path).code == 2
    assert path.read_text() == "earlier"
    assert "not the name of a .csv" in cli("predict", vit_bundle.path, photos, "--csv", "a.png").err
    list(model.stream(photos / "000.png", top=2, csv=path, overwrite=True))
    assert len(read(path)) == 2


def test_a_threshold_for_classes(vit_bundle, photos, cli, tmp_path):
    model, image = vitexport.load(vit_bundle), photos / "000.png"
    top = model.predict(image).top
    assert model.predict(image, threshold=(top[1].score + top[2].score) / 2).top == top[:2]
    none = cli("predict", vit_bundle.path, image, "--threshold", 1, "--csv", "a.csv")
    assert "no class over the threshold" in none.out and [
        row["label"] for row in read(tmp_path / "a.csv")
    ] == [""]
