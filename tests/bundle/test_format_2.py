"""A bundle of format 2, frozen as it was written. It must open, whole, in every later release."""

import json
import shutil
from pathlib import Path

import vitexport
from tests.support.formats import assert_nothing_is_lost
from vitexport.bundle.reading import open_bundle

FROZEN = Path(__file__).with_name("format_2")


def test_no_field_is_lost():
    written = json.loads((FROZEN / "bundle.json").read_text())
    assert_nothing_is_lost(written, open_bundle(FROZEN).manifest)
    assert (written["format_version"], written["merging"]["schedule"]) == (2, {"0": 56})


def test_every_precision_still_passes():
    stages = vitexport.check(FROZEN).stages
    assert {each.precision: each.passed for each in stages} == dict.fromkeys(
        ("fp32", "fp16", "int8", "fp8"), True
    )


def test_a_board_can_still_tune_it(fake_gpu, tmp_path):
    fake_gpu.capability = (11, 0)
    report = vitexport.tune(shutil.copytree(FROZEN, tmp_path / "copy"), backend="tensorrt")
    assert [point.passed for point in report.tried] == [True] * 6
