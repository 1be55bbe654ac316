"""Each of transformers' families gives what its own post-processing does, upright and on its side."""

import numpy as np
import pytest
import torch

import vitexport
from tests.support import families
from tests.support.drawing import blobs
from tests.support.families import PROMPTS, THRESHOLD, assert_alike, library_result, options_of
from tests.support.loading import opened
from vitexport import InputError, Prediction
from vitexport.media.preprocess import preprocess
from vitexport.media.transforms import Overrides
from vitexport.stages import describing
from vitexport.tasks import task_of

IMAGES = blobs(1, (150, 90)), blobs(2, (70, 130))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_pytorchs_outputs_are_decoded_as_the_library_does(name, tmp_path):
    model, processor = families.saved(name, tmp_path)
    loaded = opened(f"hf:{tmp_path}", **options_of(model))
    preprocessing = describing.preprocessing_of(loaded, Overrides(), uint8_input=False)
    rows = loaded.run(np.stack([preprocess(image, preprocessing) for image in IMAGES]))
    task = task_of(describing.manifest(loaded, preprocessing, range(1, 2), rows, None))
    task = task.with_threshold(THRESHOLD if "Detection" in name else None)
    assert np.abs(rows[0] - rows[1]).mean() > 0.02 * np.abs(rows).mean()
    for image, row in zip(IMAGES, rows, strict=True):
        ours = task.decode(task.flat.split(row), Prediction(None, [], size=image.size[::-1]), 5)
        assert_alike(ours, library_result(model, processor, image))


@pytest.mark.full_size
@pytest.mark.parametrize("name", families.FAMILIES)
def test_it_goes_the_whole_way(name, tmp_path, photos):
    model, processor = families.saved(name, tmp_path / "model")
    options = {"fp16": True, "int8": True, "calib": photos, "min_agreement": 0.8} | options_of(model)
    bundle = vitexport.export(f"hf:{tmp_path / 'model'}", output=tmp_path / "bundle", **options)
    for image in IMAGES:
        families.assert_same(vitexport.load(bundle), model, processor, image)
    assert bundle.manifest.not_in_tensorrt == ()
    report = vitexport.check(bundle, data=photos, precision="fp16", html=tmp_path / "page.html")
    assert (report.reference, report.passed) == ("PyTorch", True)
    for precision in ("fp16", "int8"):
        assert vitexport.build_engine(bundle, precision=precision).path.is_file()


def test_a_detector_of_words_needs_prompts_that_it_can_read(tmp_path):
    families.saved("OwlViTForObjectDetection", tmp_path)
    with pytest.raises(InputError, match="prompts=FILE"):
        opened(f"hf:{tmp_path}")
    with pytest.raises(InputError, match="has 42 tokens, and the model reads 32"):
        opened(f"hf:{tmp_path}", prompts=("x" * 40,))
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        opened(f"hf:{tmp_path}", prompts=PROMPTS)


@pytest.mark.parametrize("name", ["YolosForObjectDetection", "SegformerForSemanticSegmentation"])
def test_a_checkpoint_may_have_other_classes_than_its_repository(name, tmp_path):
    model, _ = families.saved(name, tmp_path)
    model.config.num_labels = 2
    torch.save(type(model)(model.config).state_dict(), tmp_path / "best.pth")
    (logits, *_) = opened(f"hf:{tmp_path}", checkpoint=tmp_path / "best.pth").outputs
    assert logits.shape in ((20, 3), (2, 16, 16))
