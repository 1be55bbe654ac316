"""ViT-B's published weights on the evaluation photos, which nothing is calibrated or tuned on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import vitexport
from tests.support.graphs import assert_same, optimized_operators
from tests.support.plans import assert_sound_plans
from tests.support.scores import evaluation_set, mean_cosine, vectors
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.verify.checks import open_rounding

pytestmark = pytest.mark.real_weights
REPOSITORY = "google/vit-base-patch16-224"


@pytest.fixture(scope="module")
def vit_b(shared, tmp_path_factory, request):
    """Its FP16 and INT8 take minutes, so without --full-size ViT-Tiny's stand for them, in test_damage.py."""
    folder, lossy = tmp_path_factory.mktemp("vit_b"), {}
    if request.config.getoption("--full-size"):
        lossy = {"fp16": True, "int8": True, "calib": shared / "images/calibration"}
    yield vitexport.export("vit_base_patch16_224", output=folder, **lossy)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def evaluation(vit_b, shared):
    """Inputs, labels, and fp32.onnx's logits, which the first test holds to PyTorch's."""
    samples, inputs = evaluation_set(vit_b, shared)
    return inputs, np.array([sample.label for sample in samples]), vitexport.load(vit_b).run(inputs)


@pytest.fixture
def scores(evaluation, record_property):
    """A runner's agreement, and the points of top-1 that it loses."""

    def measure(runner, step=1):
        inputs, labels, wanted = (part[::step] for part in evaluation)
        logits = vectors(runner, inputs)
        agreement, top1 = (logits.argmax(1) == wanted.argmax(1)).mean(), (logits.argmax(1) == labels).mean()
        cosine = mean_cosine(logits, wanted)
        record_property("figures", f"agreement {agreement:.2%}, top-1 {top1:.2%}, cosine {cosine:.6f}")
        return agreement, 100 * ((wanted.argmax(1) == labels).mean() - top1)

    return measure


def test_fp32_gives_transformers_logits_with_its_own_processor(vit_b, shared, step, record_property):
    from transformers import ViTForImageClassification, ViTImageProcessorPil
    from transformers.image_utils import load_image  # Like us, it turns one photo upright by its EXIF tag.

    model, processor = (
        ViTForImageClassification.from_pretrained(REPOSITORY),
        ViTImageProcessorPil.from_pretrained(REPOSITORY),
    )
    samples, inputs = evaluation_set(vit_b, shared, step)
    errors = []
    for sample, ours in zip(samples, vitexport.load(vit_b).run(inputs), strict=True):
        with torch.no_grad():
            theirs = model(**processor(load_image(str(sample.path)), return_tensors="pt")).logits[0].numpy()
        assert ours.argmax() == theirs.argmax()
        errors.append(np.abs(ours - theirs).max())
    record_property("figures", f"largest error {max(errors):.1e}")
    assert max(errors) < 1e-3


@pytest.mark.full_size
def test_fp32_has_the_published_models_top1(evaluation):
    _, labels, logits = evaluation
    assert (logits.argmax(1) == labels).sum() == 343


@pytest.mark.full_size
def test_fp16(vit_b, scores, step):
    assert scores(open_rounding(vit_b, RunSpec(Variant("fp16"))), step)[0] >= 0.994


@pytest.mark.full_size
def test_int8(vit_b, scores):
    agreement, loss = scores(vitexport.load(vit_b, precision="int8", backend="cpu"))
    assert agreement >= 0.975 and loss <= 1


@pytest.mark.full_size
def test_int8_for_tensorrt(vit_b, scores):
    agreement, loss = scores(open_rounding(vit_b, RunSpec(Variant("int8"))))
    assert agreement >= 0.985 and loss <= 1


@pytest.mark.full_size
def test_int8_from_the_built_in_photos(vit_b, scores, tmp_path):
    bundle = vitexport.quantize(shutil.copytree(vit_b.path, tmp_path / "copy"))
    assert scores(vitexport.load(bundle, precision="int8", backend="cpu"))[0] >= 0.965
    shutil.rmtree(bundle.path)


@pytest.mark.full_size
def test_through_transformers_it_becomes_the_same_graph(vit_b, tmp_path):
    bundle = vitexport.export(f"hf:{REPOSITORY}", output=tmp_path / "b")
    for ours, theirs in zip(vit_b.references(), bundle.references(), strict=True):
        assert_same(theirs, ours)
    assert bundle.manifest.class_ids == vit_b.manifest.class_ids
    built_in, outside = (
        dict(optimized_operators(each.file("fp32.onnx"), tmp_path)) for each in (vit_b, bundle)
    )
    assert outside | {"Reshape": 0} == built_in | {"Reshape": 0}, "a Reshape is a view, and costs nothing"


@pytest.mark.full_size
def test_int8_through_transformers(scores, shared, tmp_path):
    bundle = vitexport.export(
        f"hf:{REPOSITORY}", output=tmp_path, int8=True, calib=shared / "images/calibration"
    )
    agreement, loss = scores(vitexport.load(bundle, precision="int8", backend="cpu"))
    assert agreement >= 0.975 and loss <= 1


@pytest.mark.full_size
def test_the_linear_layers_run_as_integer_kernels(vit_b, tmp_path):
    # q, k, v, the projection and the MLP's two, in the eleven blocks that see every token.
    assert vit_b.manifest.quantization.float_layers == ()
    assert optimized_operators(vit_b.file("int8-cpu.onnx"), tmp_path)["MatMulIntegerToFloat"] == 6 * 11


def test_photos_and_video_are_classified(vit_b, shared, cli):
    coffee = Path(__file__).parents[2] / "calibration/coffee.jpg"
    sources = (coffee, shared / "images/eval/n01443537", shared / "video/walk.mkv")
    outcome = cli("predict", vit_b.path, *sources, "--precision", vit_b.manifest.precisions[-1], "--json")
    cup, fish, *frames = map(json.loads, outcome.out.splitlines())
    assert (cup["top"][0]["label"], fish["top"][0]["label"]) == ("espresso", "goldfish, Carassius auratus")
    assert (outcome.code, len(frames)) == (0, 89)


@pytest.mark.full_size
def test_engines_build(vit_b):
    assert_sound_plans("whole ViT-B", vit_b, least_bytes=80e6)
