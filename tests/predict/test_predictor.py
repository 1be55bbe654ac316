import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, write_video
from tests.support.graphs import assert_same, in_torch
from vitexport import InputError, VitexportWarning


@pytest.fixture(scope="module")
def model(vit_bundle):
    return vitexport.load(vit_bundle, backend="cpu", threads=2)


def test_a_path_an_image_and_an_array_give_pytorchs_output(model, photos):
    x = model.preprocess(photos / "003.png")
    assert (x.shape, x.dtype) == ((3, 64, 64), np.float32)
    scores, indices = (
        torch.from_numpy(in_torch(tiny.module(tiny.VIT, classes=10), x[None])).softmax(1)[0].topk(3)
    )
    predictions = model.predict(
        [photos / "003.png", str(photos / "003.png"), blobs(3), np.asarray(blobs(3))], top=3
    )
    assert [prediction.source for prediction in predictions] == [str(photos / "003.png")] * 2 + [None] * 2
    for prediction in predictions:
        assert [(score.index, score.label) for score in prediction.top] == [
            (i, str(i)) for i in indices.tolist()
        ]
        assert [score.score for score in prediction.top] == pytest.approx(scores.tolist(), abs=1e-5)


def test_any_number_of_samples_comes_back_in_order(model, vit_bundle):
    inputs, wanted = vit_bundle.references()
    assert_same(model.run(inputs.astype(np.float64)), wanted)
    assert model.run(inputs[:0]).shape == (0, 10)


@pytest.mark.parametrize(
    "wrong", [np.zeros((3, 64, 64)), np.zeros((1, 64, 64, 3)), np.zeros((1, 3, 64, 64), np.uint8)]
)
def test_a_wrong_batch_is_refused(model, wrong):
    with pytest.raises(InputError, match=r"shape \(N, 3, 64, 64\)"):
        model.run(wrong)


@pytest.mark.parametrize("option", [{"precision": "int4"}, {"backend": "gpu"}, {"threads": 0}])
def test_a_wrong_option_is_refused(vit_bundle, option):
    with pytest.raises(InputError, match=str(*option.values())):
        vitexport.load(vit_bundle, **option)


def test_eight_threads_get_the_serial_results(model):
    images = [blobs(seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model.predict, images)) == model.predict(images)


def test_random_weights_are_a_warning(t2t_bundle):
    with pytest.warns(VitexportWarning, match="random weights") as notes:
        assert vitexport.load(t2t_bundle).random_weights
    assert notes[0].filename == __file__


WITHOUT_THE_EXPORTER = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "onnxscript", "onnxsim"]))
from vitexport.cli.app import main
main(sys.argv[1:])
"""


def test_the_runtime_needs_neither_torch_nor_onnx(bundle, photos, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-c", WITHOUT_THE_EXPORTER, *arguments], capture_output=True, text=True
        )

    clip = write_video(tmp_path / "clip.mp4", [blobs(0), blobs(1)])
    predicted = run("predict", bundle.path, photos / "000.png", clip, "--json", "--precision", "int8")
    assert (predicted.returncode, len(predicted.stdout.splitlines())) == (0, 3)
    checked = run("check", bundle.path, "--data", photos, "--json")
    assert (checked.returncode, json.loads(checked.stdout)["reference"]) == (0, "fp32.onnx")
    assert "its rounding is not checked" in checked.stderr
    assert run("bench", bundle.path, "--runs", "1").returncode == 0
    refused = run("quantize", bundle.path)
    assert (refused.returncode, "pip install onnx onnx-ir onnxruntime" in refused.stderr) == (3, True)


@pytest.mark.parametrize(("width", "ending"), [(4, nn.Softmax(1)), (3, nn.Sigmoid()), (1, nn.Flatten(0))])
def test_scores_of_a_model_with_its_own_ending_or_one_output(width, ending, tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, width), ending)
    options = {"output": tmp_path, "size": 16, "preprocessing": "imagenet"}
    if width == 1:
        with pytest.raises(InputError, match="one output is a class's, or a quantity for `task='regress'`"):
            vitexport.export(module, **options)
        options["task"] = "classify"
    model = vitexport.load(vitexport.export(module, **options))
    output = module(torch.from_numpy(model.preprocess(blobs(0))[None]))
    wanted = output.max() if width > 1 else output.sigmoid()
    assert model.predict(blobs(0)).top[0].score == pytest.approx(wanted.item(), abs=1e-5)
