"""timm:, hf:, file.py:callable and modules, each held to what its own library gives."""

import json
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from torch import nn

import vitexport
from tests.support import tiny
from tests.support.drawing import blobs, write_folder
from tests.support.graphs import Function, assert_same, in_torch, normal
from tests.support.loading import opened
from vitexport import InputError, VitexportWarning

IMAGE = blobs(3, (343, 256))


@pytest.fixture
def hf_folder(tmp_path):
    model = tiny.transformers_model("ViTForImageClassification", id2label={0: "cat", 1: "dog", 2: "[b]ird"})
    model.save_pretrained(tmp_path / "tuned")
    processor = transformers.DeiTImageProcessorPil(size=80, crop_size=64, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path / "tuned")
    return tmp_path / "tuned", model, processor


def test_a_transformers_folder_brings_its_processor_and_labels(hf_folder, cli, tmp_path):
    folder, model, processor = hf_folder
    outcome = cli("onnx", "hf:tuned")
    assert (outcome.code, outcome.err.count("\n")) == (0, 1), "only the hint of the next command"
    wanted = model(**processor(IMAGE, return_tensors="pt")).logits[0].softmax(0)
    top = vitexport.load("exports/hf_tuned").predict(IMAGE).top
    assert {score.label: score.score for score in top} == pytest.approx(
        dict(zip(("cat", "dog", "[b]ird"), wanted.tolist(), strict=True)), abs=1e-5
    )
    data = write_folder(tmp_path / "data" / "dog", 2).parent
    assert vitexport.check("exports/hf_tuned", data=data).reference == "PyTorch"

    model.classifier.bias.data += 1
    model.save_pretrained(folder)
    with pytest.warns(VitexportWarning, match="no longer gives the stored outputs"):
        assert vitexport.check("exports/hf_tuned", data=data).reference == "fp32.onnx"


def test_transformers_may_not_fill_a_gap_with_random_numbers(hf_folder):
    file = hf_folder[0] / "model.safetensors"
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    del tensors["vit.layernorm.weight"]
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(InputError, match=r"vit\.layernorm\.weight is missing"):
        opened(f"hf:{hf_folder[0]}")


def test_a_checkpoint_for_a_transformers_model_brings_its_own_head(hf_folder, tmp_path):
    tuned, x = tiny.transformers_model("ViTForImageClassification", num_labels=5), normal(1, 3, 64, 64)
    torch.save({"model": tuned.state_dict()}, tmp_path / "best.pth")
    model = opened(f"hf:{hf_folder[0]}", checkpoint=tmp_path / "best.pth")
    assert_same(model.run(x), tuned(torch.from_numpy(x)).logits.detach().numpy())
    assert model.labels is None


def test_features_of_a_transformers_classifier(hf_folder):
    folder, theirs, _ = hf_folder
    x = normal(1, 3, 64, 64)
    wanted = theirs.vit(torch.from_numpy(x)).last_hidden_state[:, 0].detach().numpy()
    assert_same(opened(f"hf:{folder}", features=True).run(x), wanted)


@pytest.mark.parametrize(
    ("name", "output"),
    [("CLIPVisionModelWithProjection", "image_embeds"), ("SiglipVisionModel", "pooler_output")],
)
def test_image_towers_at_another_size(name, output, tmp_path):
    theirs, x = tiny.transformers_model(name), normal(1, 3, 96, 96)
    theirs.save_pretrained(tmp_path)
    model = opened(f"hf:{tmp_path}", size=(96, 96))
    (doubt,) = model.doubts
    assert model.task == "embed" and "without a saved image processor" in doubt.what
    assert_same(
        model.run(x), theirs(torch.from_numpy(x), interpolate_pos_encoding=True)[output].detach().numpy()
    )


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_of_two_towers_the_image_tower_is_taken_with_a_note(family, tmp_path):
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(text_config=small, vision_config=small)
    theirs, x = getattr(transformers, f"{family}Model")(config).eval(), normal(1, 3, 224, 224)
    theirs.save_pretrained(tmp_path)
    for source in (f"hf:{tmp_path}", theirs):
        with pytest.warns(VitexportWarning, match="text tower, which is left out"):
            model = opened(source)
        assert model.task == "embed"
        assert_same(model.run(x), theirs.get_image_features(torch.from_numpy(x))[1].detach().numpy())


def test_remote_code_never_runs_unasked(hf_folder, cli, tmp_path, monkeypatch):
    folder = hf_folder[0]
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(transformers.ViTConfig):\n    model_type = 'own'\n"
        "class OwnForImageClassification(transformers.ViTForImageClassification):\n"
        "    config_class = OwnConfig\n"
    )
    classes = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForImageClassification": "own.OwnForImageClassification",
    }
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes, "architectures": ["OwnForImageClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(hf_folder[1].state_dict(), folder / "model.safetensors")
    outcome = cli("onnx", "hf:tuned")
    assert (outcome.code, "--trust-remote-code" in outcome.err, (tmp_path / "ran").exists()) == (
        2,
        True,
        False,
    )
    assert opened("hf:tuned", trust_remote_code=True).labels.names[0] == "cat"
    assert (tmp_path / "ran").exists()


def test_a_timm_fine_tune_is_read_for_its_classes_and_size(tmp_path):
    theirs = tiny.jitter(timm.create_model("test_vit", num_classes=7, img_size=96))
    torch.save(
        {"state_dict": {f"net.{key}": value for key, value in theirs.state_dict().items()}}, tmp_path / "w"
    )
    for size in (None, (64, 128)):
        model = opened("timm:test_vit", checkpoint=tmp_path / "w", size=size)
        assert (model.preprocessing.size, model.labels) == (size or (96, 96), None)
        theirs.set_input_size(model.preprocessing.size)
        x = normal(1, 3, *model.preprocessing.size)
        assert_same(model.run(x), in_torch(theirs, x))
    with pytest.raises(InputError, match=r"does not fit timm:test_vit2: .* is missing"):
        opened("timm:test_vit2", checkpoint=tmp_path / "w")


def test_a_folder_that_timm_wrote_keeps_its_labels(tmp_path):
    theirs, x = tiny.jitter(timm.create_model("test_vit", num_classes=2)), normal(1, 3, 160, 160)
    timm.models._hub.save_for_hf(theirs, tmp_path, {"label_names": ["ant", "bee"]}, safe_serialization=True)
    model = opened(f"hf:{tmp_path}")
    assert model.labels.names == ("ant", "bee")
    assert_same(model.run(x), in_torch(theirs, x))


def test_a_timm_module_is_known_by_its_settings():
    theirs, x = timm.create_model("test_vit", img_size=96).eval(), normal(1, 3, 96, 96)
    model = opened(torch.compile(nn.DataParallel(theirs)), features=True)
    assert (model.preprocessing.size, model.preprocessing.mean) == ((96, 96), (0.5, 0.5, 0.5))
    wanted = theirs.forward_head(theirs.forward_features(torch.from_numpy(x)), pre_logits=True)
    assert_same(model.run(x), wanted.detach().numpy())


def project(folder, width):
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "sizes.py").write_text(f"WIDTH = {width}")
    (folder / "late.py").write_text("def pool(x):\n    return x.mean((2, 3))")
    (folder / "layers.py").write_text("from torch.nn import Linear")
    (folder / "my net.py").write_text(
        "import argparse, torch\nfrom parts.sizes import WIDTH\nfrom .layers import Linear\n"
        "argparse.ArgumentParser().parse_args()\nprint('chatter')\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n        self.fc = Linear(3, WIDTH)\n"
        "    def forward(self, x):\n        import late\n"
        "        return {'logits': self.fc(late.pool(x)), 'x': x}\n"
        "def broken():\n    return 1 / 0\n"
        "def number():\n    return 1\n"
    )
    return folder / "my net.py"


def test_a_file_imports_what_is_beside_it_and_leaves_nothing_behind(cli, tmp_path):
    path = list(sys.path)
    for width in (4, 6):
        file = project(tmp_path / str(width), width)
        command = ("onnx", f"{file}:Net", "--mean", "0.5", "--crop", "squash", "--size", "32x48")
        outcome = cli(*command, "--preprocessing", "imagenet")
        assert outcome.code == 0, outcome.err
        assert f"{width} classes" in outcome.out and "chatter" not in outcome.out
    assert "bicubic resize to 32x48, mean 0.5,0.5,0.5, std 0.229,0.224,0.225" in outcome.out
    stop = cli(*command)
    assert (stop.code, "Nothing states the preprocessing of a bare module" in stop.err) == (2, True)
    assert "--preprocessing imagenet" in stop.err and "--mean with --std" in stop.err
    assert (sys.path, "parts" in sys.modules, list(tmp_path.rglob("*.pyc"))) == (path, False, [])


def test_check_runs_a_file_again_only_for_the_user_who_exported_it(tmp_path, monkeypatch):
    file, data = project(tmp_path / "project", 4), write_folder(tmp_path / "data", 2)
    weights = {"module.fc.weight": torch.randn(4, 3), "module.fc.bias": torch.randn(4)}
    torch.save(weights, tmp_path / "w")
    options = {"checkpoint": tmp_path / "w", "size": 32, "preprocessing": "imagenet"}
    bundle = vitexport.export(f"{file}:Net", output=tmp_path / "b", **options)
    inputs, logits = bundle.references()
    assert_same(
        logits,
        inputs.mean((2, 3)) @ weights["module.fc.weight"].numpy().T + weights["module.fc.bias"].numpy(),
    )
    assert vitexport.check(bundle, data=data).reference == "PyTorch"

    with (
        monkeypatch.context() as stranger,
        pytest.warns(VitexportWarning, match="not exported it on this machine"),
    ):
        stranger.setenv("VITEXPORT_CACHE", str(tmp_path / "elsewhere"))
        assert vitexport.check(bundle, data=data).reference == "fp32.onnx"
    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert vitexport.check(bundle, data=data).reference == "fp32.onnx"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("my net.py:broken", r"line 14 of my net\.py with ZeroDivisionError"),
        ("my net.py:number", "gives an object of type int"),
        ("my net.py:net", "It has Net, broken, number"),
        ("my net.py", r"my net\.py:CALLABLE"),
        ("other.py:Net", "does not exist"),
        ("best.pth", "add `checkpoint='best.pth'`"),
        ("timm:resnet5O", "Did you mean timm:resnet50"),
        ("timm:resnet18.mine", r"resnet18\.a1_in1k"),
        ("hf:parts", "no readable config.json"),
        ("hf:./absent/folder", "neither a folder nor a repository"),
        ("hf:", "names no model"),
    ],
)
def test_a_wrong_source_says_why(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(project(tmp_path, 4).parent)
    with pytest.raises(InputError, match=message):
        opened(source)


def test_a_size_that_fails_names_the_nearest_that_work():
    module = Function(lambda m, x: x.reshape(len(x), 3, x.shape[2] // 16, 16, x.shape[3]).mean((2, 3, 4)))
    with pytest.raises(InputError, match="It works with `size` 224 or 240"):
        opened(module, size=(230, 230))


@pytest.mark.parametrize(
    ("forward", "width", "note"),
    [
        (lambda m, x: m.head(m.body(x)), 8, "the input of head."),
        (lambda m, x: (m.head(m.body(x)) + m.teacher(m.body(-x))) / 2, 8, "the input of"),
        (lambda m, x: m.proj(m.body(x)), 5, "no classifier"),
        (lambda m, x: m.body(x).tanh(), 8, "no classifier"),
    ],
)
def test_features_of_a_bare_module(forward, width, note):
    layers = {name: nn.Linear(8, 5) for name in ("head", "teacher", "proj")}
    module = Function(lambda m, x: forward(m, x.mean((2, 3))), body=nn.Linear(3, 8), **layers)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        model = opened(module, features=True)
    assert (model.run(np.ones((1, 3, 8, 8), np.float32)).shape, note in str(notes[0].message)) == (
        (1, width),
        True,
    )


@pytest.mark.parametrize(
    ("ending", "features", "width", "note"),
    [
        (lambda body, head: (body, head), False, 5, "output[1] is taken"),
        (lambda body, head: {"out": head, "hidden": body}, True, 3, "output['hidden'] is taken"),
        (lambda body, head: nn.functional.normalize(body), False, 3, "pass `features=True`"),
        (lambda body, head: head.squeeze(), False, 5, ""),
    ],
)
def test_other_endings_of_a_bare_module(ending, features, width, note):
    module = Function(lambda m, x: ending(x.mean((2, 3)), m.head(x.mean((2, 3)))), head=nn.Linear(3, 5))
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        model = opened(module, features=features)
    assert model.run(normal(1, 3, 8, 8)).shape == (1, width)
    assert note in str(notes[0].message) if note else not notes


def test_a_timm_table_of_2_by_8_is_not_taken_for_4_by_4(tmp_path):
    theirs, x = tiny.jitter(timm.create_model("test_vit", img_size=(32, 128))), normal(1, 3, 32, 128)
    torch.save(theirs.state_dict(), tmp_path / "w")
    assert_same(
        opened("timm:test_vit", checkpoint=tmp_path / "w", size=(32, 128)).run(x), in_torch(theirs, x)
    )


def test_lazy_layers_take_their_shapes_from_the_checkpoint(tmp_path):
    (tmp_path / "lazy.py").write_text(
        "from torch import nn\nnet = nn.Sequential(nn.Flatten(), nn.LazyLinear(2))"
    )
    torch.save({"1.weight": torch.ones(2, 192), "1.bias": torch.ones(2)}, tmp_path / "w")
    model = opened(f"{tmp_path}/lazy.py:net", checkpoint=tmp_path / "w", size=(8, 8))
    assert model.run(np.ones((1, 3, 8, 8), np.float32)).tolist() == [[193, 193]]


def test_a_multi_label_model_is_known_by_its_config():
    model = tiny.transformers_model("ViTForImageClassification", problem_type="multi_label_classification")
    assert opened(model).multi_label
