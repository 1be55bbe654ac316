"""Packs of models that give boxes, maps or several tensors."""

import ctypes
import subprocess
from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support import fakes
from vitexport.serving import box_parser
from vitexport.tasks import task_of

OBJECT = np.dtype([("index", "u4"), ("corner", "2f4"), ("sides", "2f4"), ("score", "f4")])


def test_triton_is_told_every_output(raw_bundle, parse, tmp_path):
    pack = vitexport.pack(raw_bundle, "triton", output=tmp_path)
    config = parse(pack.config.read_text())
    assert [(each.name, tuple(each.dims)) for each in config.output] == [
        (each.name, (1, *each.shape)) for each in raw_bundle.manifest.outputs
    ]


def test_deepstream_is_set_up_for_a_detector(detector, segmenter, tmp_path):
    pack, config = vitexport.pack(detector, "deepstream", output=tmp_path), ConfigParser()
    config.read(pack.config)
    wanted = {
        "network-type": "0",
        "num-detected-classes": "3",
        "cluster-mode": "4",
        "maintain-aspect-ratio": "1",
    }
    assert (wanted | {"symmetric-padding": "1"}).items() <= dict(config["property"]).items()
    assert config["class-attrs-all"]["pre-cluster-threshold"] == "0.5"
    assert (pack.path / "labels.txt").read_text() == "cat\ndog, big\n<bus>\n"
    (pack.path / config["property"]["custom-lib-path"]).touch()  # What make builds does not block a new pack.
    assert "run make" in " ".join(vitexport.pack(detector, "deepstream", output=tmp_path).caveats)
    assert "network-type=100" in vitexport.pack(segmenter, "deepstream", output=tmp_path).config.read_text()


@pytest.mark.parametrize("like_rt_detr", [False, True])
def test_its_parser_finds_the_boxes_that_predict_does(detector, like_rt_detr, tmp_path):
    manifest = detector.manifest
    if like_rt_detr:
        steps = manifest.postprocessing.model_copy(update={"best_class_only": False})
        manifest = manifest.model_copy(
            update={"scores": "sigmoid", "classes": 4, "labels": None, "postprocessing": steps}
        )
    for name, text in box_parser.sources(manifest).items():
        (tmp_path / name).write_text(text)
    subprocess.run(
        ["make", f"CPPFLAGS=-Wall -Werror -O0 -I{Path(fakes.__file__).parent}"], cwd=tmp_path, check=True
    )
    library = ctypes.CDLL(str(tmp_path / box_parser.LIBRARY))
    assert hasattr(library, box_parser.FUNCTION)
    for row in detector.references()[1]:
        logits, boxes = manifest.layout.split(row).values()
        found, sizes = np.zeros(24, OBJECT), np.array([96, 96, 32, 48, manifest.classes], "u4")
        found = found[: library.fake_nvinfer(*(each.ctypes for each in (logits, boxes, sizes, found)))]
        wanted = task_of(manifest).detections(row, 0.5)
        np.testing.assert_allclose(found["score"], wanted.scores, atol=1e-5)
        corners = np.hstack([found["corner"], found["corner"] + found["sides"]])
        ours = np.column_stack([found["index"], corners])
        for each in np.column_stack([wanted.classes, wanted.boxes.clip(0, (48, 32) * 2)]):
            assert np.abs(ours - each).max(axis=1).min() < 1e-3
