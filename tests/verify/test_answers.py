"""The gate from the file to the answer, which a wrong step on either side of the network must fail."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers as hf

import vitexport
from tests.support import drawing, families, tiny
from tests.support.loading import opened
from vitexport import GateError, InputError
from vitexport.bundle import editing, open_bundle
from vitexport.media import preprocess
from vitexport.media.transforms import Overrides
from vitexport.models.sources import transformers_modules
from vitexport.stages import describing
from vitexport.stages.answers import add_answer_check

TRAIN = """
from torchvision import transforms as T

def val_transform():
    return T.Compose([T.Resize(80), T.CenterCrop(64), T.ToTensor(), T.Normalize([0.2, 0.4, 0.6], [0.3] * 3)])

train_transform = T.Compose([T.RandomHorizontalFlip(), T.Resize((64, 64)), T.ToTensor()])
turned = T.Compose([T.Lambda(lambda image: image.rotate(9)), T.Resize((64, 64)), T.ToTensor()])
unfinished = T.Resize(64)
"""


@pytest.fixture(scope="module")
def tuned(made_once, photos):
    """A fine-tuned ViT's folder, with its bundle inside."""

    def make(folder):
        tiny.transformers_model(
            "ViTForImageClassification", num_labels=5, initializer_range=0.2, num_hidden_layers=1
        ).save_pretrained(folder)
        hf.DeiTImageProcessorPil(size={"height": 80, "width": 80}, crop_size=families.SQUARE).save_pretrained(
            folder
        )
        vitexport.export(f"hf:{folder}", output=folder / "bundle", calib=photos)

    return made_once("answered", make)


@pytest.fixture
def copy(tuned, tmp_path):
    return shutil.copytree(tuned / "bundle", tmp_path / "copy")


@pytest.fixture
def few(tmp_path):
    for seed in range(6):
        drawing.write_folder(tmp_path / "few" / str(seed % 2), 1, seed)
    return tmp_path / "few"


def with_preprocessing(bundle, **changes):
    content = json.loads((bundle / "bundle.json").read_text())
    content["preprocessing"] |= changes
    (bundle / "bundle.json").write_text(json.dumps(content))


def test_it_passes_and_is_repeated_from_what_is_stored(tuned, cli):
    made = open_bundle(tuned / "bundle").manifest.answer
    assert (made.library, made.verdict, made.samples, made.agreement) == (
        "transformers' DeiTImageProcessor",
        "pass",
        19,
        1,
    )
    again = vitexport.check(tuned / "bundle").answer
    assert (again.verdict, again.samples) == ("pass", 12)  # The user's seven are not stored.
    out = cli("info", tuned / "bundle").out
    assert "Answer   passed: against transformers' DeiTImageProcessor on 19 images" in out
    assert "size, crop, interpolation, mean, std  its saved processor" in out


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({"mean": [0.485, 0.456, 0.406]}, "the normalisation differs"),
        ({"squash": None}, "the resizing, cropping or padding differs"),
        ({"interpolation": "nearest"}, "the resizing, cropping or padding differs"),
    ],
)
def test_a_wrong_preprocessing_fails_though_the_network_is_right(copy, cli, changes, step):
    with_preprocessing(copy, **changes)
    report = vitexport.check(copy)
    assert [each.verdict for each in report.stages] == ["pass"]
    assert (report.verdict, report.passed) == ("fail", False) and step in report.answer.basis
    outcome = cli("check", copy)
    assert outcome.code == 1 and step in outcome.err and "too much drift" not in outcome.err


def test_a_board_whose_pillow_resizes_otherwise_is_found_out(tuned, monkeypatch):
    monkeypatch.setattr(preprocess, "filter_of", lambda _: 0)
    assert vitexport.check(tuned / "bundle").answer.verdict == "fail"


def test_a_wrong_decoding_is_named_as_the_step(tuned, copy):
    with editing(copy) as draft, pytest.raises(GateError, match="the post-processing differs"):
        draft.update(scores="sigmoid")
        add_answer_check(draft, opened(f"hf:{tuned}"), (), ())
    (copy / "bundle.json").write_text((copy / "bundle.json").read_text().replace('"softmax"', '"sigmoid"'))
    assert "the inputs are the same, and the answers are not" in vitexport.check(copy).answer.basis


def test_on_the_users_images_with_the_librarys_own_accuracy(tuned, copy, few, tmp_path):
    report = vitexport.check(tuned / "bundle", data=few, html=tmp_path / "page.html")
    assert (report.answer.verdict, report.answer.samples) == ("pass", 6)
    assert report.answer.library_top1 == report.reference_top1
    assert "The whole answer passed" in (tmp_path / "page.html").read_text()
    with_preprocessing(copy, std=[0.25] * 3)
    assert "the normalisation differs" in vitexport.check(copy, data=few).answer.basis


def test_a_chosen_size_is_reported_and_not_refused(tuned, few, tmp_path):
    bundle = vitexport.export(f"hf:{tuned}", size=32, output=tmp_path / "b")
    for check in (
        bundle.manifest.answer,
        vitexport.check(bundle).answer,
        (report := vitexport.check(bundle, data=few)).answer,
    ):
        assert (check.verdict, check.chosen) == (None, ("size",)) and check.agreement < 1
    assert report.verdict == "pass" and bundle.manifest.origins["size"] == "your options"


def test_a_chosen_size_does_not_hide_a_wrong_post_processing(monkeypatch, tmp_path):
    families.saved("YolosForObjectDetection", tmp_path, num_hidden_layers=1)
    misread = ("detect", {"scores": "softmax", "box_format": "xyxy"})
    monkeypatch.setitem(
        transformers_modules._HEADS, "(Detr|Yolos|TableTransformer)ForObjectDetection", misread
    )
    with pytest.raises(GateError, match="the post-processing differs, though the network's outputs are the"):
        vitexport.export(f"hf:{tmp_path}", size="32x48", output=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_the_users_own_transform_is_read_and_gated(cli, few, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    torch.save(tiny.module(tiny.VIT, classes=2).state_dict(), "best.pth")
    command = "onnx", tiny.VIT.name, "--checkpoint", "best.pth", "-o", "b", "--preprocessing"
    out = cli(*command, "train.py:val_transform").out
    assert "short side to 80, centre crop to 64, mean 0.2,0.4,0.6, std 0.3,0.3,0.3" in out
    assert "passed: against your transform train.py:val_transform on 12 images" in out
    assert vitexport.check("b", data=few).answer.samples == 6
    (tmp_path / "train.py").write_text(TRAIN + "\n# Its code is no longer what was run.")
    with pytest.warns(vitexport.VitexportWarning, match="is not at hand"):
        assert vitexport.check("b", data=few).answer.samples == 12
    for name, code, message in (
        ("train.py:train_transform", 2, "is random"),
        ("train.py:turned", 1, "in a way that vitexport lacks"),
        ("train.py:unfinished", 2, "must turn a Pillow image into a tensor"),
        ("train.py:nothing", 2, "has no nothing"),
        ("cifar", 2, "Choose from imagenet, inception, unit"),
    ):
        outcome = cli(*command, name)
        assert (outcome.code, message in outcome.err) == (code, True), outcome.err


def test_a_transform_may_be_passed_in_python():
    transform = timm.data.create_transform(48, crop_pct=0.8, mean=(0.1,) * 3, std=(0.4,) * 3)
    model = opened(tiny.module(tiny.VIT, classes=2), transform=transform, size=(64, 64))
    assert (model.doubts, model.sizes, model.preprocessing.short_side) == ((), ((48, 48),), 80)


def test_a_segmenter_whose_processor_crops_is_refused(tmp_path):
    crop = {"do_center_crop": True, "crop_size": {"height": 48, "width": 48}}
    families.saved("SegformerForSemanticSegmentation", tmp_path)
    hf.BeitImageProcessorPil(size=families.SQUARE, **crop).save_pretrained(tmp_path)
    model = opened(f"hf:{tmp_path}")
    with pytest.raises(InputError, match=r"BeitImageProcessor crops it.*crop='squash'"):
        describing.preprocessing_of(model, Overrides(), uint8_input=False)
    assert not describing.preprocessing_of(model, Overrides(crop="squash"), uint8_input=False).crops


def test_each_file_describes_itself(tuned, tmp_path):
    original, again = (
        open_bundle(tuned / "bundle"),
        vitexport.export(tuned / "bundle/fp32.onnx", output=tmp_path),
    )
    assert again.manifest.description == original.manifest.description
    assert again.manifest.origins["mean"] == "the file's vitexport metadata"
    ours, theirs = (vitexport.load(each).predict(drawing.blobs(1)).top for each in (again, original))
    np.testing.assert_allclose([each.score for each in ours], [each.score for each in theirs], atol=1e-5)


def test_an_input_that_differs_by_rounding_does_not_excuse_another_answer(copy, few):
    with_preprocessing(copy, mean=[0.5 + 0.3 / 255] * 3)
    assert vitexport.check(copy, data=few).answer.verdict == "pass"
    (copy / "bundle.json").write_text((copy / "bundle.json").read_text().replace('"softmax"', '"sigmoid"'))
    # Only the library, asked again about our own input, can settle it.
    assert vitexport.check(copy).answer.verdict == "inconclusive"
    assert vitexport.check(copy, data=few).answer.verdict == "fail"
