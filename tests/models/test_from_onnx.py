"""Someone else's ONNX file, which is then the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import vitexport
from tests.support import dense, tiny
from tests.support.drawing import blobs
from vitexport import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def written(path, module, *examples, **options):
    torch.onnx.export(module.eval(), examples, path, **{"dynamo": False, "opset_version": 14} | options)
    return path


def parsed(path, text):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "com.x" : 1]> g {text}'), path
    )
    return path


def test_an_old_classifier_is_rewritten_lowered_and_checked_against_its_file(cli, photos, tmp_path):
    example = torch.zeros(2, 3, 64, 64)
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n"}}}
    file = written(tmp_path / "old.onnx", tiny.module(tiny.VIT, classes=10), example, **names)
    assert "Make one of it: vitexport onnx old.onnx" in cli("check", "old.onnx").err
    assert "Name it as the model" in cli("onnx", tiny.VIT.name, "--checkpoint", "old.onnx").err
    assert cli("onnx", "old.onnx", "--preprocessing", "imagenet", "--fp16", "--batch", "1:2").code == 0
    model, made = (
        vitexport.load("exports/old"),
        vitexport.quantize("exports/old", calib=photos, min_agreement=0.9).manifest,
    )
    assert made.rewrites["narrow_to_class_token"] > 0 and "blocks.0.mlp.fc1" in made.quantization.int8_layers
    batch = np.stack([model.preprocess(blobs(seed)) for seed in range(2)])
    np.testing.assert_allclose(
        model.run(batch), onnxruntime.InferenceSession(file).run(None, {"x": batch})[0], atol=1e-4
    )
    blobs(1).save(tmp_path / "a.png")
    (tmp_path / "list.txt").write_text("a.png")
    assert (
        vitexport.check("exports/old", data="list.txt", precision="fp32").reference
        == "the original ONNX file"
    )
    file.write_bytes(file.read_bytes() + b"\0")
    assert "has changed" in cli("check", "exports/old", "--data", "list.txt", "--precision", "fp16").err


def test_with_a_batch_range_the_shapes_are_known_and_int8_finds_its_layers(photos, tmp_path):
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    file = written(
        tmp_path / "old.onnx", tiny.module(tiny.VIT, classes=10), torch.zeros(2, 3, 64, 64), **free
    )
    options = {
        "preprocessing": "imagenet",
        "batch": "1:3",
        "int8": True,
        "calib": photos,
        "min_agreement": 0.9,
    }
    bundle = vitexport.export(file, output=tmp_path / "bundle", **options)
    assert "Shape" not in {node.op_type for node in onnx.load(bundle.file("fp32.onnx")).graph.node[20:]}
    assert "blocks.0.mlp.fc1" in bundle.manifest.quantization.int8_layers


def test_a_detector_with_channels_last_a_mask_free_sides_and_weights_beside_it(tmp_path):
    class Other(dense.Detector):
        def forward(self, pixels, mask):
            return tuple(super().forward(pixels.permute(0, 3, 1, 2) * mask[:, None]).values())

    free = {"input": {1: "h", 2: "w"}, "pixel_mask": {1: "h", 2: "w"}}
    examples = torch.zeros(1, 16, 16, 3), torch.ones(1, 16, 16, dtype=torch.long)
    file = written(
        tmp_path / "a.onnx", Other(), *examples, input_names=list(free), dynamic_axes=free, opset_version=20
    )
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="a.data")
    options = {"size": dense.SIZE, "task": "detect", **dense.AS_DETR}
    model = vitexport.load(vitexport.export(file, output=tmp_path / "bundle", **options))
    sample = model.preprocess(blobs(1))[None]
    for ours, theirs in zip(
        model.run(sample).values(), dense.Detector()(torch.tensor(sample)).values(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    assert model.predict(blobs(1)).boxes


@pytest.mark.parametrize(
    ("text", "options", "says"),
    [
        ("(float[1,3,8,8] x, float[1,2] z) => (float[1,3,8,8] y) { y = Relu(x) }", {}, r"takes x .*, z "),
        ("(float16[1,3,8,8] x) => (float16[1,3,8,8] y) { y = Relu(x) }", {}, "16-bit floats already"),
        ("(float[1,3,8,8] x) => (uint8[1,3,8,8] y) { y, s, z = DynamicQuantizeLinear(x) }", {}, "quantized"),
        (
            "(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = com.x.Own(x) }",
            {},
            "not standard ONNX: com.x::Own",
        ),
        ("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }", {}, "`task='raw'`"),
        ("(float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }", {"size": 16}, "is fixed at 8"),
        ("(float[4,3,8,8] x) => (float[4,3,8,8] y) { y = Relu(x) }", {}, "Pass `batch=4`"),
        (None, {}, "is not an ONNX model"),
    ],
)
def test_what_cannot_be_taken_in(text, options, says, tmp_path):
    (file := tmp_path / "a.onnx").write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=says):
        vitexport.export(parsed(file, text) if text else file, output=tmp_path / "bundle", **options)
