"""Video models through every stage. tests/predict/test_clips.py has streaming."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from transformers import VivitImageProcessor

import vitexport
from tests.support import scenic, tiny
from tests.support.drawing import blobs, write_video
from tests.support.graphs import Function, assert_same, in_torch, normal, operators
from tests.support.plans import assert_sound_plans
from vitexport import InputError
from vitexport.graph import files


@pytest.mark.parametrize(
    "kind",
    [
        "none",
        *(pytest.param(each, marks=pytest.mark.full_size) for each in ("self-attention", "dot-product")),
    ],
)
def test_from_a_scenic_file_to_engines(kind, videos, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    tree, clip = scenic.parameters(kind, depths=(2,)), normal(8, 3, 64, 64)
    (tmp_path / "checkpoint").write_bytes(scenic.checkpoint(tree))
    options = {"checkpoint": tmp_path / "checkpoint", "fp16": True, "int8": True, "calib": videos}
    bundle = vitexport.export(tiny.VIVITS[kind].name, output=tmp_path / "bundle", **options)

    assert_same(vitexport.load(bundle).run(clip[None])[0], scenic.logits(kind, tree, clip))
    assert bundle.manifest.input.shape == (1, 8, 3, 64, 64)
    assert bundle.manifest.rewrites["tubelets_to_conv"] == 1
    made = bundle.manifest.quantization
    assert (made.calibration_pictures, made.held_out_pictures, made.float_layers) == (9, 3, ())
    assert len(made.int8_layers) >= 4
    assert_sound_plans(tiny.VIVITS[kind].name, bundle)


def test_a_start_from_an_image_model_says_what_is_untrained(cli, videos, tmp_path):
    torch.save(tiny.module(tiny.VIT, classes=2).state_dict(), tmp_path / "vit.pth")
    options = ("--init-from", "vit.pth", "--frames", 4, "--sampled-frames", 2, "--batch", "1:2", "--int8")
    options += ("--preprocessing", "inception")
    assert cli("onnx", "tiny_vivit_self-attention", *options, "--uint8-input", "-o", "b").code == 0
    started = json.loads((tmp_path / "b/bundle.json").read_text())["weights"]["started_from"]
    assert started["untrained"] == ["temporal attention", "pooled head"]

    predicted = cli("predict", "b", videos / "0/0.mp4", "--views", "2x3", "--json")
    assert json.loads(predicted.out)["untrained"] == started["untrained"]
    checked = cli("check", "b", "--data", videos, "--json")
    assert "temporal attention" in predicted.err and "temporal attention" in checked.err
    report = json.loads(checked.out)
    assert (checked.code, report["samples"], report["reference"]) == (0, 12, "PyTorch")
    assert report["stages"][0]["top1"] == report["reference_top1"]


def test_transformers_vivit_gets_the_normalisation_that_it_was_trained_with(tmp_path):
    theirs, frames = tiny.transformers_vivit(num_hidden_layers=2), [blobs(seed) for seed in range(8)]
    processor = VivitImageProcessor(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64})
    theirs.save_pretrained(tmp_path / "hf")
    processor.save_pretrained(tmp_path / "hf")
    with pytest.raises(InputError, match="normalises twice"):
        vitexport.export(f"hf:{tmp_path / 'hf'}", output=tmp_path / "bundle")
    bundle = vitexport.export(f"hf:{tmp_path / 'hf'}", output=tmp_path / "bundle", preprocessing="inception")

    model = vitexport.load(bundle)
    as_trained = processor(frames, do_normalize=False, return_tensors="pt")["pixel_values"]
    assert np.abs(model.preprocess(np.stack(frames)) - as_trained[0].numpy()).max() < 1e-5
    assert np.abs(model.run(as_trained.numpy()) - theirs(as_trained).logits.detach().numpy()).max() < 1e-4
    by_default = processor(frames, return_tensors="np")["pixel_values"]
    assert_same(by_default, ((as_trained.numpy() + 1) / 2 - 0.75) / 0.25)  # The error's --mean and --std.
    counts = bundle.manifest.rewrites
    assert (counts["tubelets_to_conv"], counts["fuse_tanh_gelus"]) == (1, 2)
    assert operators(files.load(bundle.file("fp32.onnx")))["Tanh"] == 0


def test_only_a_vivit_can_be_given_other_frames(tmp_path):
    videomae = tiny.transformers_model("VideoMAEForVideoClassification", num_frames=4)
    with pytest.raises(InputError, match="takes clips of 4 frames"):
        vitexport.export(videomae, output=tmp_path / "b", frames=8)


def test_a_module_that_takes_colours_before_frames(tmp_path):
    torch.manual_seed(0)
    module = Function(
        lambda m, x: m.head(m.conv(x).relu().mean((2, 3, 4))), conv=nn.Conv3d(3, 8, 3), head=nn.Linear(8, 5)
    )
    options = {"frames": 4, "frame_stride": 3, "size": 16, "preprocessing": "imagenet"}
    model = vitexport.load(vitexport.export(module, output=tmp_path / "b", **options))
    clips = normal(2, 4, 3, 16, 16)
    assert_same(model.run(clips), in_torch(module, clips.swapaxes(1, 2)))
    video = write_video(tmp_path / "a.mp4", [blobs(seed) for seed in range(10)])
    assert [(each.time, each.end) for each in model.stream(video)] == [(0, pytest.approx(0.9))]


def test_merging_is_refused_for_encoders_before_anything_is_traced(tmp_path):
    with pytest.raises(InputError, match="cannot be merged in a factorised encoder"):
        vitexport.export("tiny_vivit_encoder", output=tmp_path / "b", random_weights=True, merge_tokens=2)
    assert not (tmp_path / "b").exists()
