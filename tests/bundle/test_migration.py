"""What the frozen bundles lack: streaming, integer outputs and external weights, as format 3 wrote them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from pydantic import ValidationError

import vitexport
from tests.support import tiny
from tests.support.formats import assert_nothing_is_lost
from vitexport import Prediction
from vitexport.bundle.manifest import Manifest
from vitexport.tasks import task_of

DETECTOR = Path(__file__).with_name("format_3")
OLD = json.loads((DETECTOR / "bundle.json").read_text())


def test_two_encoders_become_a_pipeline(exported_once):
    new = exported_once("vivit", tiny.VIVITS["encoder"], random_weights=True).manifest
    old = new.model_dump(mode="json", exclude={"graphs"}) | {"format_version": 1}
    for name, file in old["files"].items():
        del file["weights"]
        file["check"] = None if "temporal" in name else file["check"]
    migrated = Manifest.model_validate(old)
    assert [each.name for each in migrated.graphs] == ["model", "spatial", "temporal"]
    assert (migrated.graphs, migrated.files) == (new.graphs, new.files)


def test_integers_in_a_float_file_are_turned_back():
    outputs = [
        {"name": "count", "shape": [], "dtype": "int64"},
        {"name": "is", "shape": [2], "dtype": "bool"},
    ]
    old = OLD | {"task": "raw", "classes": None, "labels": None, "outputs": outputs}
    assert_nothing_is_lost(old, manifest := Manifest.model_validate(old))
    assert [each.dtype for each in manifest.graph.outputs] == ["float32"] * 2
    given_ = {"count": np.float32(6.999), "is": np.float32([0, 1])}
    found = task_of(manifest).decode(given_, Prediction(None, []), 1).outputs
    assert (found["count"].dtype, found["count"], found["is"].tolist()) == (np.int64, 7, [False, True])


def test_external_weights_belong_to_their_file():
    files = OLD["files"] | {"fp32.onnx.data": {"sha256": "0", "size": 5}}
    manifest = Manifest.model_validate(OLD | {"files": files})
    assert manifest.with_weights("fp32.onnx") == ["fp32.onnx", "fp32.onnx.data"]
    assert manifest.with_weights("fp16.onnx") == ["fp16.onnx"]


def test_a_change_writes_format_4_and_keeps_every_file(tmp_path):
    before = vitexport.load(copy := shutil.copytree(DETECTOR, tmp_path / "copy"), precision="int8")
    changed = vitexport.quantize(copy, fp16=True)
    assert (changed.manifest.format_version, set(changed.manifest.files)) == (4, set(OLD["files"]))
    image = np.full((40, 60, 3), 90, np.uint8)
    assert vitexport.load(copy, precision="int8").predict(image, threshold=0) == before.predict(
        image, threshold=0
    )


@given(
    st.sampled_from(["input", "outputs", "streaming", "quantization", "files", "task"]),
    st.sampled_from([7, "x", [1], [{}], {"shape": []}, {"shape": 3}, {"step_frames": 0, "width": 1}]),
)
def test_an_old_manifest_that_is_spoiled_is_refused(key, value):
    with pytest.raises(ValidationError):
        Manifest.model_validate(OLD | {key: value})
