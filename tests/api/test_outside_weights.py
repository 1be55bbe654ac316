"""Published weights through timm: and hf:, held to their own libraries. --full-size uses every photo."""

import numpy as np
import pytest
import timm
import torch
import transformers
from transformers.image_utils import load_image  # Like us, it turns one photo upright by its EXIF tag.

import vitexport
from tests.support.scores import evaluation_set, mean_cosine, vectors
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.verify.checks import open_rounding

pytestmark = pytest.mark.real_weights


@pytest.mark.parametrize(
    ("precision", "on_cpu", "least_on_cpu", "least_for_tensorrt"),
    [
        ("fp16", "fp32", 0.999999, 0.9995),
        pytest.param("int8", "int8", 0.99, 0.99, marks=pytest.mark.full_size),
    ],
)
def test_dinov2(precision, on_cpu, least_on_cpu, least_for_tensorrt, shared, step, tmp_path, record_property):
    name, calib = "facebook/dinov2-small", shared / "images/calibration"
    bundle = vitexport.export(f"hf:{name}", output=tmp_path, calib=calib, **{precision: True})
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    samples, inputs = evaluation_set(bundle, shared, step)
    with torch.no_grad():
        images = (processor(load_image(str(sample.path)), return_tensors="pt") for sample in samples)
        wanted = torch.cat([model(**image).pooler_output for image in images]).numpy()
    for title, runner, least in (
        (on_cpu, vitexport.load(bundle, precision=on_cpu), least_on_cpu),
        (
            f"{precision} for TensorRT",
            open_rounding(bundle, RunSpec(Variant(precision))),
            least_for_tensorrt,
        ),
    ):
        cosine = mean_cosine(vectors(runner, inputs), wanted)
        record_property(title, f"cosine {cosine:.6f}")
        assert cosine >= least


def test_resnet50_has_timms_transform_and_logits(shared, step, tmp_path, record_property):
    bundle = vitexport.export("timm:resnet50.a1_in1k", output=tmp_path)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    samples, inputs = evaluation_set(bundle, shared, step)
    theirs = torch.stack([transform(load_image(str(sample.path))) for sample in samples])
    with torch.no_grad():
        wanted = torch.cat([model(part) for part in theirs.split(8)]).numpy()
    errors = np.abs(inputs - theirs.numpy()).max(), np.abs(vitexport.load(bundle).run(inputs) - wanted).max()
    record_property("figures", "largest error {:.1e} in the input, {:.1e} in the logits".format(*errors))
    assert errors[0] < 1e-6 and errors[1] < 1e-3
    assert bundle.manifest.class_ids[207] == "n02099601"


@pytest.mark.full_size
def test_resnet50_in_int8(shared, tmp_path, record_property):
    bundle = vitexport.export(
        "timm:resnet50.a1_in1k", output=tmp_path, int8=True, calib=shared / "images/calibration"
    )
    report = vitexport.check(bundle, data=shared / "images/eval", precision="int8")
    record_property("figures", f"{report}, put back: {bundle.manifest.quantization.float_layers}")
    assert (report.reference, report.passed) == ("PyTorch", True)
    assert bundle.manifest.quantization.int8_share > 0.8
