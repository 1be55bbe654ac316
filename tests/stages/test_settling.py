"""What a source states is used. What nothing states stops the export, which then names the options."""

import argparse
import json
import re

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import vitexport
from tests.support import dense, drawing, tiny
from tests.support.loading import opened
from vitexport import GateError, InputError
from vitexport.api import export as exporting
from vitexport.media.preprocess import preprocess
from vitexport.media.transforms import HALF, IMAGENET_MEAN, IMAGENET_STD, make_preprocessing
from vitexport.models.checkpoints.training import training_of
from vitexport.stages import exporting as stage

TIMMS = {"arch": "vit_tiny_patch16_224", "version": 2}


class Settled(Exception):
    pass


@pytest.fixture
def settled(monkeypatch, tmp_path):
    """Exports as far as tracing, and gives the manifest."""

    def stop(draft, *_):
        raise Settled(draft.manifest)

    monkeypatch.setattr(stage, "add_fp32", stop)

    def run(model, **options):
        with pytest.raises(Settled) as found:
            exporting.export(model, output=tmp_path / "bundle", **options)
        return found.value.args[0]

    return run


@pytest.fixture
def saved(tmp_path):
    def save(module=None, **beside):
        module = module or tiny.module(tiny.VIT, classes=3)
        torch.save({"state_dict": module.state_dict(), **beside}, tmp_path / "best.pth")
        return {"checkpoint": tmp_path / "best.pth"}

    return save


class Returning(nn.Module):
    def __init__(self, inner, pick):
        super().__init__()
        self.inner, self.pick = inner, pick

    def forward(self, images):
        return self.pick(self.inner(images))


def as_onnx(module, path, outputs, **metadata):
    example = (torch.zeros(1, 3, *dense.SIZE),)
    torch.onnx.export(module.eval(), example, path, output_names=outputs, opset_version=17, dynamo=False)
    onnx.helper.set_model_props(model := onnx.load(path), metadata)
    onnx.save(model, path)
    return path


def test_a_bare_module_stops_until_its_preprocessing_is_stated(settled):
    module = tiny.module(tiny.VIT, classes=3)
    for options in ({}, {"mean": 0.5}, {"crop": 0.9}):
        with pytest.raises(
            InputError, match=r"Nothing states the preprocessing of a bare module.*='imagenet'"
        ):
            settled(module, size=64, **options)
    imagenet = make_preprocessing((64, 64), 0.9, "bicubic", IMAGENET_MEAN, IMAGENET_STD)
    assert settled(module, size=64, preprocessing="imagenet").preprocessing == imagenet
    assert settled(module, size=64, preprocessing="unit").preprocessing.std == (1, 1, 1)
    assert settled(module, size=64, mean=0.5, std=0.5).origins["std"] == "your options"


def test_a_name_states_the_preprocessing_only_if_it_has_one_recipe(settled, saved):
    assert settled(tiny.T2T.name, **saved(tiny.module(tiny.T2T))).preprocessing.mean == IMAGENET_MEAN
    with pytest.raises(InputError, match=r"timm's key names are trained in several ways.*='inception'"):
        settled(tiny.VIT.name, **saved())
    assert settled(tiny.VIT.name, **saved(), preprocessing="inception").preprocessing.mean == HALF


def test_timms_training_arguments_are_used(settled, saved):
    args = argparse.Namespace(
        mean=[0.1, 0.2, 0.3], std=[0.4, 0.5, 0.6], crop_pct=0.8, interpolation="bilinear"
    )
    manifest = settled(tiny.VIT.name, **saved(args=args, class_to_idx={"b": 1, "c": 2, "a": 0}, **TIMMS))
    assert manifest.preprocessing == make_preprocessing((64, 64), 0.8, "bilinear", args.mean, args.std)
    assert manifest.labels == ("a", "b", "c")
    assert {manifest.origins[name] for name in ("mean", "crop", "interpolation", "labels")} == {
        "the checkpoint"
    }


def test_what_timms_script_leaves_out_is_the_trained_models_default(saved):
    args = argparse.Namespace(mean=None, std=None, crop_pct=None, interpolation="", img_size=None)
    model = opened(tiny.VIT.name, **saved(args=args, arch="deit_tiny_patch16_224", version=2))
    assert (model.doubts, model.preprocessing.mean, model.upstream.name) == (
        (),
        IMAGENET_MEAN,
        "timm's transform",
    )


def test_a_checkpoint_goes_before_timms_name(saved):
    module, name = timm.create_model("test_resnet", num_classes=3), "timm:test_resnet"
    args = argparse.Namespace(mean=[0.25], std=[0.2], img_size=96, crop_pct=1.0, crop_mode="squash")
    model = opened(name, **saved(module, args=args, arch="test_resnet", version=2))
    assert str(model.preprocessing) == "bilinear resize to 96, mean 0.25,0.25,0.25, std 0.2,0.2,0.2"
    image = drawing.blobs(1)
    np.testing.assert_allclose(
        preprocess(image, model.preprocessing), model.upstream.transform(image), atol=1e-5
    )
    assert opened(name, **saved(module)).doubts == ()
    (doubt,) = opened(name, **saved(module, args=argparse.Namespace(model="resnet18"))).doubts
    assert "trained as resnet18" in doubt.what


@pytest.mark.parametrize(
    ("content", "mean", "classes"),
    [
        ({"mean": torch.full((1, 3, 1, 1), 0.5), "std": np.ones(3), "classes": ["a", "b"]}, HALF, ("a", "b")),
        (
            {"config": {"mean": [127.5] * 3, "std": [60] * 3}, "idx_to_class": {1: "b", 0: "a"}},
            HALF,
            ("a", "b"),
        ),
        ({"mean": 0.3, "std": 0.1, "classes": 10}, None, None),
        ({"mean": [0.3], "std": [0.1], "class_to_idx": {"a": 1, "b": 5}}, None, None),
        ({"mean": [0.5] * 3, "std": [0, 1, 1], "args": 4, "model": {}}, None, None),
    ],
)
def test_only_what_has_a_settings_form_is_taken_for_it(content, mean, classes):
    training = training_of(content)
    assert ((training.normalisation(3) or [None])[0], training.classes) == (mean, classes)


def test_one_error_names_all_that_a_detector_lacks(settled, cli):
    unnamed = Returning(dense.Detector(), lambda outputs: tuple(outputs.values()))
    with pytest.raises(InputError) as stop:
        settled(unnamed, size=dense.SIZE)
    options = dict(re.findall(r"`(\w+)='(\w+)'`", stop.value.fix.rpartition("add: ")[2]))
    assert options == {
        "preprocessing": "imagenet",
        "task": "detect",
        "scores": "softmax",
        "box_format": "cxcywh",
    }
    assert settled(unnamed, size=dense.SIZE, **options).classes == 3
    del options["task"]
    assert settled(dense.Detector(), size=dense.SIZE, **options).origins["task"] == "the outputs' names"


def test_one_output_may_be_a_class_or_a_quantity(settled):
    module, stated = tiny.module(tiny.VIT, classes=1), {"size": 64, "preprocessing": "unit"}
    with pytest.raises(InputError, match=r"task='regress'.*task='classify'"):
        settled(module, **stated)
    assert settled(module, **stated, labels=["defect"]).scores == "sigmoid"


def test_an_onnx_file_is_a_classifier_only_if_it_ends_in_one(settled, tmp_path):
    pooled = Returning(dense.Trunk(), lambda tokens: tokens.mean(1))
    with pytest.raises(InputError, match=r"ends in no linear layer.*task='classify'"):
        settled(as_onnx(pooled, tmp_path / "a.onnx", ["output"]), preprocessing="unit")
    file = as_onnx(nn.Sequential(pooled, nn.Linear(32, 3)), tmp_path / "a.onnx", ["output"])
    assert settled(file, preprocessing="unit").classes == 3


def test_rf_detrs_metadata_and_output_names(settled, tmp_path):
    module = Returning(dense.Detector(), lambda outputs: (outputs["pred_boxes"], outputs["pred_logits"]))
    file = as_onnx(module, tmp_path / "a.onnx", ["dets", "labels"])
    with pytest.raises(InputError, match=r"^Nothing states the preprocessing of an ONNX file\. "):
        settled(file)
    assert settled(file, preprocessing="imagenet").scores == "sigmoid"
    own = {
        "task": "detect",
        "means": HALF,
        "stds": HALF,
        "class_id_to_name": {1: "cat", 2: "dog"},
        "num_select": 7,
    }
    manifest = settled(as_onnx(module, file, ["dets", "labels"], rfdetr_inference=json.dumps(own)))
    assert str(manifest.preprocessing).startswith("bilinear resize to 32x48 without antialiasing, mean 0.5")
    assert (manifest.labels, manifest.postprocessing.top_k) == (("N/A", "cat", "dog", "N/A"), 7)
    with pytest.raises(InputError, match=r"metadata of .* cannot be read"):
        settled(as_onnx(module, file, ["dets", "labels"], rfdetr_inference="{"))


def test_ultralytics_metadata(settled, tmp_path):
    module = Returning(dense.Mapper(2), lambda maps: maps.mean((2, 3)).softmax(1))
    own = {"names": "{0: 'cat', 1: \"it's\"}", "imgsz": "[32, 48]"}
    manifest = settled(as_onnx(module, tmp_path / "a.onnx", ["output0"], task="classify", **own))
    assert (manifest.labels, manifest.preprocessing.std) == (("cat", "it's"), (1, 1, 1))
    file = as_onnx(module, tmp_path / "a.onnx", ["output0"], task="detect", **own)
    with pytest.raises(InputError, match="task='raw'"):
        settled(file)
    preprocessing = settled(file, task="raw").preprocessing
    pixels = preprocess(Image.new("RGB", (20, 20), "white"), preprocessing)
    assert (255 * pixels[0, 0, [7, 8, 39, 40]]).round().tolist() == [114, 255, 255, 114]


@pytest.mark.parametrize("as_file", [False, True])
def test_a_segmenter_that_returns_class_indices_keeps_its_classes(as_file, tmp_path):
    module = Returning(dense.Mapper(5), lambda logits: logits.argmax(1, keepdim=not as_file))
    source = as_onnx(module, tmp_path / "a.onnx", ["mask"]) if as_file else module
    options = {"size": dense.SIZE, "task": "segment", "preprocessing": "imagenet"}
    predictor = vitexport.load(vitexport.export(source, output=tmp_path / "b", **options))
    image = drawing.blobs(3, (6, 4))  # The size of its map.
    wanted = module(torch.tensor(predictor.preprocess(image)[None])).squeeze().numpy()
    assert wanted.max() > 1 and (predictor.predict(image).mask == wanted).all()
    shifted = Returning(dense.Mapper(5), lambda logits: logits.argmax(1, keepdim=True) + 1)
    with pytest.raises(InputError, match="not as the argmax of any logits"):
        vitexport.export(shifted, output=tmp_path / "c", **options)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A ViT, and images in the folders of the classes that it gives with a mean and a deviation of 0.5."""
    folder, module = tmp_path_factory.mktemp("labelled"), tiny.module(tiny.VIT, classes=6)
    images = [drawing.blobs(seed) for seed in range(48)]
    own = make_preprocessing((64, 64), 0.9, "bicubic", HALF, HALF)
    batch = torch.tensor(np.stack([preprocess(each, own) for each in images]))
    with torch.no_grad():
        for block in module.blocks:  # So that attention matters.
            block.attn.qkv.weight *= 8
        module.head.bias -= module(batch).mean(0)
        for seed, index in enumerate(module(batch).argmax(1).tolist()):
            drawing.write_folder(folder / "images" / str(index), 1, seed)
    torch.save(module.state_dict(), folder / "best.pth")
    return {"checkpoint": folder / "best.pth", "calib": folder / "images"}


def test_labelled_images_show_each_candidates_accuracy(settled, labelled):
    with pytest.raises(InputError) as stop:
        settled(tiny.VIT.name, **labelled)
    scores = {
        name: float(score) for score, name in re.findall(r"([\d.]+)% with `([^`]+)`[;.]", stop.value.cause)
    }
    assert scores["preprocessing='inception'"] == 100 > 80 > scores["preprocessing='unit'"]
    assert {"preprocessing='imagenet'", "heads=1", "epsilon=1e-05", "crop='squash'"} <= scores.keys()
    assert stop.value.fix.endswith(": `preprocessing='inception'`")


@pytest.mark.parametrize(
    ("wrong", "fix"), [({"preprocessing": "unit"}, "preprocessing='inception'"), ({"heads": 8}, "heads=2")]
)
def test_stated_settings_that_do_far_worse_fail(settled, labelled, wrong, fix):
    assert settled(tiny.VIT.name, **labelled, preprocessing="inception").classes == 6
    with pytest.raises(GateError, match="do far better") as stop:
        settled(tiny.VIT.name, **labelled, **{"preprocessing": "inception"} | wrong)
    assert stop.value.fix.startswith(f"Pass `{fix}`,")


def test_a_model_at_chance_fails_unless_the_folders_are_no_classes(settled, labelled, tmp_path):
    shifted = {"preprocessing": "inception", "labels": list("123450")}
    with pytest.raises(GateError, match="no better than chance"):
        settled(tiny.VIT.name, **labelled, **shifted)
    for number, name in enumerate(("day", "night")):
        drawing.write_folder(tmp_path / "cameras" / name, 10, 10 * number)
    assert settled(tiny.VIT.name, **labelled | {"calib": tmp_path / "cameras"}, **shifted)


def test_labelled_boxes_choose_the_box_format(settled, tmp_path):
    module, own = (
        dense.Detector(),
        make_preprocessing(dense.SIZE, None, "bicubic", IMAGENET_MEAN, IMAGENET_STD),
    )
    (tmp_path / "set/labels").mkdir(parents=True)
    (tmp_path / "set/classes.txt").write_text("a\nb\nc")
    for path in drawing.write_folder(tmp_path / "set/images", 20).iterdir():
        logits, boxes = module(torch.tensor(preprocess(Image.open(path), own)[None])).values()
        query, index = divmod(int(logits[0].softmax(1)[:, :3].argmax()), 3)
        row = " ".join(map(str, [index, *boxes[0, query].tolist()]))
        (tmp_path / "set/labels" / path.with_suffix(".txt").name).write_text(row)
    stated = {"preprocessing": "imagenet", "scores": "softmax", "labels": list("abc"), "size": dense.SIZE}
    with pytest.raises(InputError, match="scores='sigmoid'"):  # Four labels leave no column for no object.
        settled(module, **stated | {"scores": None, "labels": list("abcd")})
    with pytest.raises(GateError, match=r"100.0% with `box_format='cxcywh'`"):
        settled(module, calib=tmp_path / "set", box_format="xyxy", **stated)


def test_fp16_names_outputs_that_hardly_vary_as_the_cause(tmp_path):
    module = nn.Sequential(
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3)
    )
    nn.init.constant_(module[2].bias, 300)
    with pytest.raises(GateError, match="outputs hardly vary"):
        vitexport.export(module, size=16, preprocessing="unit", fp16=True, output=tmp_path)
