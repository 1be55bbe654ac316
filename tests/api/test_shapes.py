"""--batch, --size and --uint8-input."""

import json
import shutil
import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, write_folder
from tests.support.graphs import Function, assert_same, in_torch, operators
from tests.support.loading import pipeline_of
from vitexport import InputError, VitexportWarning
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.data.calibration import calibration_data
from vitexport.media.preprocess import normalise
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.int8.statistics import collect
from vitexport.stages.calibration import GraphFeeds
from vitexport.verify.checks import open_rounding

IMAGES = [blobs(seed) for seed in range(9)]


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    options = {"batch": "1:8", "size": "48x80", "uint8_input": True, "fp16": True, "int8": True}
    return vitexport.export(
        tiny.T2T.name, output=tmp_path_factory.mktemp("ranged"), random_weights=True, **options
    )


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """A module that works only at batch 8, calibrated on 37 images."""

    def forward(m, x):
        return m.head(m.mlp(m.embed(x).reshape(8, 32, 16).transpose(1, 2)).amax(1))

    torch.manual_seed(0)
    module = Function(forward, embed=nn.Conv2d(3, 32, 8, 8), mlp=nn.Linear(32, 256), head=nn.Linear(256, 5))
    folder = tmp_path_factory.mktemp("fixed")
    calib = write_folder(folder / "images", 37)
    options = {"batch": 8, "size": 32, "preprocessing": "imagenet", "fp16": True, "int8": True}
    return vitexport.export(module, output=folder / "b", calib=calib, **options)


@pytest.mark.parametrize("file", ["fp32", "fp16", "int8", "int8 for TensorRT"])
def test_in_a_range_each_row_is_that_image_alone(ranged, file):
    runner = (
        open_rounding(ranged, RunSpec(Variant("int8")))
        if "TensorRT" in file
        else pipeline_of(vitexport.load(ranged, precision=file))
    )
    inputs, wanted = (part[:7] for part in ranged.references())
    alone = np.concatenate([runner.run(sample[None])["logits"] for sample in inputs])
    # A sum taken in another order can tip a rounding, but does less than the precision's own error.
    limit = max(np.abs(alone - wanted).max(), 1e-5)
    assert limit < 0.25 * np.abs(alone[0] - alone[1]).max()
    for count in (2, 3, 7):
        assert np.abs(runner.run(inputs[:count])["logits"] - alone[:count]).max() < limit


def test_bytes_go_in_and_pytorchs_output_comes_out(ranged):
    model = vitexport.load(ranged)
    sample = model.preprocess(IMAGES[0])
    assert (sample.dtype, sample.shape) == (np.uint8, (48, 80, 3))
    theirs = tiny.load(tiny.T2T, random_weights=True, size=(48, 80))
    assert_same(model.run(sample[None]), theirs.run(normalise(sample[None], ranged.manifest.preprocessing)))
    with pytest.raises(InputError, match=r"takes uint8 batches of shape \(N, 48, 80, 3\)"):
        model.run(sample[None] / 255)
    for name in ("fp32.onnx", "fp16.onnx", "int8.onnx"):
        graph = ir.load(ranged.file(name))
        assert [node.op_type for node in graph.graph.inputs[0].consumers()] == ["Cast"]
        assert [str(value.shape[0]) for value in (*graph.graph.inputs, *graph.graph.outputs)] == ["batch"] * 2
        assert "Resize" not in operators(graph)


def test_a_range_is_checked_timed_and_built(ranged, photos, tmp_path):
    report = vitexport.check(ranged, data=photos, precision="fp32")
    assert (report.passed, report.reference, report.samples) == (True, "PyTorch", 40)
    assert vitexport.bench(ranged, batch=8, runs=1).batch == 8
    with pytest.raises(InputError, match="takes batches of 1 to 8"):
        vitexport.bench(ranged, batch=9)
    pytest.importorskip("tensorrt_rtx")
    assert vitexport.build_engine(shutil.copytree(ranged, tmp_path / "b"), precision="int8").path.is_file()


def test_an_engine_runs_any_batch_of_its_range(ranged, fake_gpu, tmp_path):
    engine, inputs = (
        vitexport.build_engine(shutil.copytree(ranged, tmp_path / "b"), precision="fp32"),
        ranged.references()[0],
    )
    with vitexport.load(engine.bundle, backend="tensorrt") as model:
        for count in (8, 1, 11):
            assert_same(model.run(inputs[:count]), ranged.references()[1][:count])


def test_nine_images_and_a_bad_one_into_a_fixed_batch(fixed, cli, tmp_path, monkeypatch):
    (write_folder(tmp_path / "nine", 9) / "004a.png").touch()
    model, runs, infer = vitexport.load(fixed), [], CpuRunner.infer
    alone = [model.predict(image).top[0].score for image in IMAGES]
    monkeypatch.setattr(
        CpuRunner, "infer", lambda self, feeds: runs.append(len(feeds["input"])) or infer(self, feeds)
    )
    lines = [json.loads(line) for line in cli("predict", fixed.path, "nine", "--json").out.splitlines()]
    assert "error" in lines.pop(5)
    assert ([line["top"][0]["score"] for line in lines], runs) == (pytest.approx(alone), [8, 8])
    assert len(set(alone)) == 9


def test_37_images_at_batch_8_are_all_used(fixed):
    made = fixed.manifest.quantization
    assert (made.calibration_pictures, made.held_out_pictures) == (28, 9)
    data = calibration_data(fixed.path.parent / "images", fixed.manifest.preprocessing, 8)
    seen = {sample.tobytes() for half in data.calibration.split() for batch in half for sample in batch}
    assert len(seen) == 28 * data.calibration.views
    assert fixed.manifest.files["int8-cpu.onnx"].check.samples == 9 * data.held_out.views


def test_ten_times_the_calibration_images_take_no_more_memory(vit_bundle, tmp_path):
    model, peaks = ir.load(vit_bundle.file("fp32.onnx")), []
    for count in (32, 320):
        folder = write_folder(tmp_path / str(count), count)
        tracemalloc.start()
        splits = calibration_data(folder, vit_bundle.manifest.preprocessing).calibration.split()
        collect(model, find_sites(model), [GraphFeeds(vit_bundle.manifest.graph, each) for each in splits])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.15 * peaks[0]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.reshape(1, 3, 32 * 32).mean(2), "fixes its batch size"),
        (lambda x: x.reshape(1, 3, -1).mean(2), "fixes its batch size"),
        (lambda x: torch.stack([each.mean((1, 2)) for each in x]), "fixes its batch size"),
        (lambda x: x.mean((2, 3)) + x.mean(), "when the rest of its batch changes"),
    ],
)
def test_a_module_that_cannot_take_a_range_leaves_no_file(forward, message, tmp_path):
    options = {"size": 32, "batch": (1, 8), "preprocessing": "imagenet", "task": "classify"}
    with pytest.raises(InputError, match=message):
        vitexport.export(Function(lambda m, x: forward(x)), output=tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 230}, r"Use `size` 224 or 240\."),
        ({"size": "224x330"}, "Use `size` 224x320 or 224x336"),
        ({"size": 100_000}, "from 8 to 2048"),
        ({"size": "big"}, "not one whole number or two"),
        ({"size": 22.4}, "not one whole number or two"),
        ({"batch": "8:1"}, "smaller end first"),
        ({"batch": 0}, "from 1 to 256"),
        ({"labels": ["a", "b"]}, "has 2 labels, and the model has 1,000"),
        ({"labels": ["a"], "features": True}, "Leave out `labels`"),
    ],
)
def test_wrong_options(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        vitexport.export(tiny.VIT.name, output=tmp_path, random_weights=True, **options)


def test_an_operator_that_tensorrt_lacks_is_named_at_export(tmp_path):
    module = Function(lambda m, x: m.pool(x).flatten(1), pool=nn.MaxPool2d(3, 8, dilation=2))
    with pytest.warns(VitexportWarning, match=r"TensorRT 10.3 lacks MaxPool with dilations=2,2 \(in pool\)"):
        bundle = vitexport.export(module, output=tmp_path, size=16, preprocessing="imagenet", task="classify")
    inputs = bundle.references()[0]
    assert_same(vitexport.load(bundle).run(inputs), in_torch(module, inputs))
    if pytest.importorskip("tensorrt_rtx"):
        with pytest.raises(vitexport.GateError, match="cannot build"):
            vitexport.build_engine(bundle, precision="fp32")
