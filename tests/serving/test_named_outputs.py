"""Packs of models that give boxes, maps or several tensors."""

import ctypes
import subprocess
from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support import fakes
from tests.support.drawing import blobs
from tests.support.triton import parse_config
from vitexport.serving import deepstream
from vitexport.tasks import task_of

OBJECT = np.dtype([("index", "u4"), ("corner", "2f4"), ("sides", "2f4"), ("score", "f4")])


def test_triton_is_told_every_output(raw_bundle, tmp_path):
    pack = vitexport.pack(raw_bundle, "triton", output=tmp_path)
    config = parse_config(pack.config.read_text())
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


def built_parser(manifest, folder):
    for name, text in deepstream.parser_sources(manifest).items():
        (folder / name).write_text(text)
    subprocess.run(
        ["make", f"CPPFLAGS=-Wall -Werror -O0 -I{Path(fakes.__file__).parent}"], cwd=folder, check=True
    )
    library = ctypes.CDLL(str(folder / deepstream.LIBRARY))
    assert hasattr(library, deepstream.FUNCTION)
    return library


@pytest.mark.parametrize("like_rt_detr", [False, True])
def test_its_parser_finds_the_boxes_that_predict_does(detector, like_rt_detr, tmp_path):
    manifest = detector.manifest
    if like_rt_detr:
        steps = manifest.postprocessing.model_copy(update={"best_class_only": False})
        manifest = manifest.model_copy(
            update={"scores": "sigmoid", "classes": 4, "labels": None, "postprocessing": steps}
        )
    library = built_parser(manifest, tmp_path)
    for row in detector.references()[1]:
        outputs = task_of(manifest).flat.split(row)
        logits, boxes = outputs.values()
        found, sizes = np.zeros(24, OBJECT), np.array([96, 96, 32, 48, manifest.classes], "u4")
        found = found[: library.fake_nvinfer(*(each.ctypes for each in (logits, boxes, sizes, found)))]
        wanted = task_of(manifest).detections(outputs, 0.5)
        np.testing.assert_allclose(found["score"], wanted.scores, atol=1e-5)
        corners = np.hstack([found["corner"], found["corner"] + found["sides"]])
        ours = np.column_stack([found["index"], corners])
        for each in np.column_stack([wanted.classes, wanted.boxes.clip(0, (48, 32) * 2)]):
            assert np.abs(ours - each).max(axis=1).min() < 1e-3


def test_triton_is_told_a_second_input_and_its_model_is_checked(rt_detr, tmp_path):
    pack = vitexport.pack(rt_detr, "triton", output=tmp_path)
    config = parse_config(pack.config.read_text())
    sizes, labels = config.input[1], config.output[0]
    assert (sizes.name, sizes.dims, labels.name, labels.dims) == ("orig_target_sizes", [2], "labels", [20])
    assert "TYPE_INT64" in str(sizes) and "TYPE_INT64" in str(labels)
    assert "They must also send orig_target_sizes, such as [48, 32]." in pack.caveats
    with vitexport.serve(rt_detr, port=0) as server:
        assert vitexport.check_pack(pack.path, url=server.url).verdict == "pass"


def test_the_parser_fills_the_second_input_and_reads_ranked_boxes(rt_detr, tmp_path):
    assert (
        vitexport.pack(rt_detr, "deepstream", output=tmp_path, precision="fp32").path / "Makefile"
    ).exists()
    library, model = built_parser(rt_detr.manifest, tmp_path), vitexport.load(rt_detr, threads=1)
    sizes, given = np.array([20, 80, 32, 48, rt_detr.manifest.classes], "u4"), np.zeros((2, 2), np.int64)
    assert library.fake_inputs(given.ctypes, sizes.ctypes, len(given)) and given.tolist() == [[48, 32]] * 2
    image = blobs(0, (48, 32))
    outputs = model.run({"input": model.preprocess(image)[None], "orig_target_sizes": given[:1]})
    found, wanted = np.zeros(20, OBJECT), model.predict(image).detections
    buffers = outputs["scores"], outputs["boxes"], sizes, found, outputs["labels"]
    found = found[: library.fake_ranked_nvinfer(*(each.ctypes for each in buffers))]
    assert len(wanted) and found["index"].tolist() == wanted.classes.tolist()
    np.testing.assert_allclose(found["score"], wanted.scores, atol=1e-5)
    corners = np.hstack([found["corner"], found["corner"] + found["sides"]])
    np.testing.assert_allclose(corners, wanted.boxes.clip(0, (48, 32) * 2), atol=0.01)
