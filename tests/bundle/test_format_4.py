"""Two bundles of format 4, frozen as they were written: one with two sizes, one with a second input."""

import json
from pathlib import Path

import pytest

import vitexport
from tests.support.drawing import blobs
from tests.support.formats import assert_nothing_is_lost
from vitexport.bundle import open_bundle

SIZES, SECOND_INPUT = (Path(__file__).with_name(name) for name in ("format_4", "format_4_second_input"))


@pytest.mark.parametrize("frozen", [SIZES, SECOND_INPUT])
def test_no_field_is_lost(frozen):
    written = json.loads((frozen / "bundle.json").read_text())
    assert_nothing_is_lost(written, open_bundle(frozen).manifest)
    assert (written["format_version"], vitexport.info(frozen).intact) == (4, True)


@pytest.mark.parametrize(
    ("frozen", "precisions", "sizes"),
    [(SIZES, ["fp32", "fp16", "int8"], [(32, 48), (48, 32)]), (SECOND_INPUT, ["fp32", "fp16"], [None])],
)
def test_every_file_still_passes(frozen, precisions, sizes):
    found = {(each.precision, each.size): each.passed for each in vitexport.check(frozen).stages}
    assert found == {(precision, size): True for precision in precisions for size in sizes}


@pytest.mark.parametrize(
    ("frozen", "image", "label", "box"),
    [
        (SIZES, (120, 160), "dog", (47.7, 87.41, 84.31, 137.67)),
        (SIZES, (160, 120), "dog", (35.2, 33.34, 84.69, 75.83)),
        (SECOND_INPUT, (120, 160), "1", (41.55, 48.96, 86.52, 94.38)),
    ],
)
def test_it_finds_the_same_box(frozen, image, label, box):
    best = vitexport.load(frozen).predict(blobs(3, image)).boxes[0]
    assert (best.label, best.box) == (label, pytest.approx(box, abs=0.05))
