"""A bundle that merges tokens by ToMe, frozen as it was written. Nothing can make another."""

import shutil
from pathlib import Path

import pytest

import vitexport
from tests.support.drawing import blobs
from tests.support.folders import snapshot

FROZEN = Path(__file__).with_name("tome")


def test_it_still_runs_and_passes():
    (stage, *_) = vitexport.check(FROZEN).stages
    assert stage.passed and "merging 2 tokens a block" in stage.how
    assert len(vitexport.load(FROZEN).predict(blobs(0)).top) == 4


def test_it_gains_only_files_that_merge_as_it_does(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "copy")
    assert vitexport.quantize(copy, fp16=True).manifest.files["fp16.onnx"].check.passed
    before = snapshot(copy)
    with pytest.raises(vitexport.InputError, match=r"by ToMe.* Export it again"):
        vitexport.quantize(copy)
    assert snapshot(copy) == before
