"""Checkpoints written by each library give that library's logits, at their own size and at others."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
import torchvision

import vitexport
from tests.support import tiny
from tests.support.graphs import assert_same, in_torch, normal
from vitexport import InputError, VitexportWarning
from vitexport.models import registry


def loaded(spec, content, folder, name="weights", **options):
    torch.save(content, folder / name)
    return tiny.load(spec, folder / name, **options)


def test_timm(tmp_path):
    theirs = tiny.jitter(timm.models.VisionTransformer(64, num_classes=7, embed_dim=64, depth=3, num_heads=2))
    weights = {f"model.{key}": value.clone() for key, value in theirs.state_dict().items()}
    for size in ((64, 64), (32, 96)):
        ours, x = loaded(tiny.VIT, {"state_dict": weights}, tmp_path, size=size), normal(2, 3, *size)
        theirs.set_input_size(size)
        assert_same(ours.run(x), in_torch(theirs, x))
    assert (ours.module.norm.eps, ours.preprocessing.mean) == (1e-6, (0.5, 0.5, 0.5))


def test_transformers_at_another_size(tmp_path):
    theirs = tiny.transformers_model("ViTForImageClassification", num_hidden_layers=3, intermediate_size=256)
    x = normal(2, 3, 48, 96)
    wanted = theirs(torch.from_numpy(x), interpolate_pos_encoding=True).logits.detach().numpy()
    assert_same(loaded(tiny.VIT, theirs.state_dict(), tmp_path, size=(48, 96)).run(x), wanted)


def test_a_headless_checkpoint_needs_features(tmp_path):
    theirs = tiny.transformers_model("ViTModel", num_hidden_layers=3, intermediate_size=256)
    with pytest.raises(InputError, match="fits tiny_vit without a classifier: add `features=True`"):
        loaded(tiny.VIT, theirs.state_dict(), tmp_path)
    x = normal(1, 3, 64, 64)
    wanted = theirs(torch.from_numpy(x)).last_hidden_state[:, 0].detach().numpy()
    assert_same(loaded(tiny.VIT, theirs.state_dict(), tmp_path, features=True).run(x), wanted)


@pytest.mark.parametrize(("older", "size"), [(False, 64), (True, 96)])
def test_torchvision(older, size, tmp_path):
    def make(side):
        return torchvision.models.VisionTransformer(side, 16, 3, 2, 64, 256, num_classes=7).eval()

    trained = tiny.jitter(make(64))
    trained.heads.head.reset_parameters()
    weights, theirs = trained.state_dict(), make(size)
    theirs.load_state_dict(
        torchvision.models.vision_transformer.interpolate_embeddings(size, 16, weights.copy())
    )
    if older:
        weights = {
            k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): v for k, v in weights.items()
        }
    ours, x = loaded(tiny.VIT, weights, tmp_path, size=(size, size)), normal(2, 3, size, size)
    assert_same(ours.run(x), in_torch(theirs, x))
    assert (ours.preprocessing.interpolation, ours.preprocessing.mean[0]) == ("bilinear", 0.485)


def test_mmpretrain(tmp_path):
    def renamed(key):
        if key.startswith("head."):
            return key.replace("head", "head.layers.head")
        key = re.sub(r"\.norm(\d)", r".ln\1", key).replace("blocks", "encoder")
        return "backbone." + key.replace("mlp.fc1", "ffn.layers.0.0").replace("mlp.fc2", "ffn.layers.1")

    weights = tiny.module(tiny.T2T_TRANSFORMER).state_dict()
    content = {"meta": {"epoch": 300}, "state_dict": {renamed(key): value for key, value in weights.items()}}
    assert "backbone.tokens_to_token.attention1.ffn.layers.0.0.weight" in content["state_dict"]
    ours = loaded(tiny.T2T_TRANSFORMER, content, tmp_path)
    torch.testing.assert_close(ours.module.state_dict(), weights, rtol=0, atol=0)
    assert (ours.module.norm.eps, ours.preprocessing.short_side) == (1e-5, 71)


@pytest.fixture
def shallow_releases(monkeypatch):
    for name in ("t2t_vit_14", "t2t_vit_14_384", "t2t_vit_14_cifar100", "t2t_vit_14_resnext"):
        monkeypatch.setitem(registry.MODELS, name, replace(registry.MODELS[name], depth=1))
    return registry.MODELS


def test_a_cifar_release_has_its_own_preprocessing_and_labels(shallow_releases, mirror, tmp_path):
    spec, file = shallow_releases["t2t_vit_14_cifar100"], "cirfar100_t2t-vit-14_88.4.pth"
    weights = {f"module.{key}": value for key, value in tiny.module(spec, 100).state_dict().items()}
    by_file = loaded(shallow_releases["t2t_vit_14"], {"net": weights, "acc": 88.4}, tmp_path, file)
    mirror.files[file] = (tmp_path / file).read_bytes()
    for model in (by_file, tiny.load(spec)):
        assert (
            str(model.preprocessing)
            == "bilinear resize to 224, mean 0.4914,0.4822,0.4465, std 0.2023,0.1994,0.201"
        )
        assert (len(model.labels.names), model.labels.names[1]) == (100, "aquarium fish")
    assert loaded(shallow_releases["t2t_vit_14"], {"net": weights}, tmp_path).labels is None
    with pytest.raises(InputError, match=r"CIFAR script .* name t2t_vit_14_cifar100"):
        vitexport.export("t2t_vit_14", checkpoint=tmp_path / "weights", output=tmp_path / "b")


def test_size_384_takes_the_release_of_that_size(shallow_releases, mirror, tmp_path):
    weights = tiny.module(shallow_releases["t2t_vit_14_384"]).state_dict()
    assert loaded(shallow_releases["t2t_vit_14"], weights, tmp_path).preprocessing.size == (384, 384)
    mirror.files["83.3_T2T_ViT_14.pth.tar"] = (tmp_path / "weights").read_bytes()
    with pytest.warns(VitexportWarning, match="Using t2t_vit_14_384"):
        model = tiny.load(shallow_releases["t2t_vit_14"], size=(384, 384))
    assert model.preprocessing.short_side == 426
    assert torch.equal(model.module.pos_embed, weights["pos_embed"])


def test_resnexts_weights_are_not_taken_for_the_plain_models(shallow_releases, tmp_path):
    weights = tiny.module(shallow_releases["t2t_vit_14_resnext"]).state_dict()
    with pytest.raises(InputError, match="trained as t2t_vit_14_resnext"):
        loaded(
            shallow_releases["t2t_vit_14"], {"arch": "T2t_vit_14_resnext", "state_dict": weights}, tmp_path
        )


def test_the_user_chooses_between_averaged_and_plain_weights(tmp_path):
    plain, averaged = (tiny.module(tiny.VIT, seed=seed).state_dict() for seed in (0, 1))
    content = {"state_dict": plain, "state_dict_ema": averaged, "metrics": {"top1": torch.ones(1)}}
    with pytest.warns(
        VitexportWarning, match="under state_dict_ema, which are used, and under state_dict. `entry=NAME`"
    ):
        assert torch.equal(loaded(tiny.VIT, content, tmp_path).module.cls_token, averaged["cls_token"])
    assert torch.equal(
        loaded(tiny.VIT, content, tmp_path, entry="state_dict").module.cls_token, plain["cls_token"]
    )
    with pytest.raises(InputError, match=r"Choose from state_dict_ema, state_dict\.$"):
        loaded(tiny.VIT, content, tmp_path, entry="plain")


@pytest.mark.parametrize("whole_module", [False, True])
def test_another_class_needs_the_opt_in(whole_module, tmp_path):
    module = tiny.module(tiny.VIT)
    content = module if whole_module else {"model": module.state_dict(), "folder": Path("runs")}
    with pytest.raises(InputError, match=r"holds a \S+(PosixPath|ViT),.*`trust_checkpoint=True`"):
        loaded(tiny.VIT, content, tmp_path)
    assert torch.equal(
        loaded(tiny.VIT, content, tmp_path, trust_checkpoint=True).module.cls_token, module.cls_token
    )
