"""A bundle of format 1, frozen as it was written. It must open, whole, in every later release."""

import json
import shutil
from pathlib import Path

import pytest

import vitexport
from tests.support.formats import assert_nothing_is_lost
from vitexport.bundle.reading import open_bundle

FROZEN = Path(__file__).with_name("format_1")


def test_no_field_is_lost():
    written = json.loads((FROZEN / "bundle.json").read_text())
    assert_nothing_is_lost(written, open_bundle(FROZEN).manifest)


def test_every_precision_still_passes():
    assert [(stage.precision, stage.passed) for stage in vitexport.check(FROZEN).stages] == [
        ("fp32", True),
        ("fp16", True),
        ("int8", True),
    ]


def test_it_can_still_be_added_to(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    bundle = vitexport.quantize(shutil.copytree(FROZEN, tmp_path / "copy"))
    assert vitexport.build_engine(bundle, precision="int8").path.is_file()
