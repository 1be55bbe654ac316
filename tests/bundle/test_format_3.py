"""A detector's bundle of format 3, frozen as it was written. It must open, whole, in every later release."""

import json
from pathlib import Path

import pytest

import vitexport
from tests.support.drawing import blobs
from tests.support.formats import assert_nothing_is_lost
from vitexport.bundle.reading import open_bundle

FROZEN = Path(__file__).with_name("format_3")


def test_no_field_is_lost():
    written = json.loads((FROZEN / "bundle.json").read_text())
    assert_nothing_is_lost(written, open_bundle(FROZEN).manifest)
    assert (written["format_version"], written["task"], written["opset"]) == (3, "detect", 17)


def test_every_precision_still_passes():
    stages = vitexport.check(FROZEN).stages
    assert {each.precision: each.passed for each in stages} == dict.fromkeys(("fp32", "fp16", "int8"), True)


def test_it_finds_the_same_box():
    best = vitexport.load(FROZEN).predict(blobs(3, (120, 160))).boxes[0]
    assert (best.label, best.box) == ("cat", pytest.approx((43.33, 91.21, 105.33, 151.38), abs=0.05))
