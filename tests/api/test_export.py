import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import vitexport
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.graphs import Function, assert_same, in_torch
from vitexport import GateError, InputError
from vitexport.graph import files, optimize
from vitexport.graph.layers import Linear
from vitexport.precision import fp16

export = partial(vitexport.export, preprocessing="imagenet")


def own_module(scale=1.0):
    def forward(m, x):
        tokens = nn.functional.unfold(x, 32, stride=32).transpose(1, 2)
        return m.head(m.mlp(m.embed(tokens) * scale).mean(dim=1) / scale)

    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 32))
    return Function(forward, embed=nn.Linear(3072, 32), mlp=mlp, head=nn.Linear(32, 4))


def test_the_bundle_holds_the_fixed_files_each_with_its_check(vit_bundle):
    models = ["fp16.onnx", "fp32.onnx", "int8-cpu.onnx", "int8-fallback.onnx", "int8.onnx"]
    assert sorted(snapshot(vit_bundle.path)) == ["bundle.json", *models, "reference.npz"]
    assert all(vit_bundle.manifest.files[name].check.passed for name in models)
    assert (vit_bundle.manifest.classes, vit_bundle.manifest.labels) == (10, None)
    inputs, logits = vit_bundle.references()
    assert_same(logits, in_torch(tiny.module(tiny.VIT, classes=10), inputs))


def test_a_module_is_exported_in_evaluation_mode_and_left_as_it_was(tmp_path, capfd):
    module = own_module().train()
    bundle = export(module, output=tmp_path, int8=True)
    assert module.training
    inputs = bundle.references()[0]
    assert_same(vitexport.load(bundle).run(inputs), in_torch(module.eval(), inputs))
    assert bundle.manifest.quantization.int8_layers == ("mlp.0", "mlp.3")
    assert capfd.readouterr() == ("", "")


def test_exporting_again_drops_what_is_stale_and_keeps_what_is_the_users(bundle, fake_gpu):
    vitexport.build_engine(bundle, precision="fp32")
    for name in ("notes.txt", "mine.onnx", "engines/mine.engine"):
        (bundle.path / name).write_text("mine")
    with pytest.warns(vitexport.VitexportWarning, match=r"Deleted engines/fp32\.engine.* Build again with"):
        export(own_module(), output=bundle.path)
    assert set(snapshot(bundle.path)) == {
        *("bundle.json", "fp32.onnx", "reference.npz", "engines", "engines/timing.cache"),
        *("notes.txt", "mine.onnx", "engines/mine.engine"),
    }


def test_a_wrong_rewrite_is_caught_and_the_earlier_bundle_stays(bundle, monkeypatch):
    def spoil_a_weight(model):
        layer = next(filter(None, map(Linear.at, model.graph)))
        layer.set_weight(layer.weight * 1.01)
        return 1

    monkeypatch.setattr(optimize, "GROUPS", (*optimize.GROUPS, (spoil_a_weight,)))
    before = snapshot(bundle.path)
    with pytest.raises(GateError, match=r"fp32\.onnx.* drifts from PyTorch"):
        export(own_module(), output=bundle.path)
    assert snapshot(bundle.path) == before


def test_an_overflow_that_the_rules_missed_is_caught(tmp_path, monkeypatch):
    assert export(own_module(scale=1e6), output=tmp_path, fp16=True).manifest.precisions == ["fp32", "fp16"]
    monkeypatch.setattr(fp16, "fragile_nodes", lambda model, _: fp16.by_construction(model))
    with pytest.raises(GateError, match=r"fp16\.onnx.* drifts"):
        export(own_module(scale=1e6), output=tmp_path, fp16=True)


def test_weights_too_large_for_one_file_lie_beside_it_and_move_with_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "EXTERNAL_ABOVE_BYTES", 300_000)
        first = export(own_module(), output=tmp_path / "here", fp16=True)
        assert {name for name in snapshot(first.path) if name.endswith(".data")} == {"fp32.onnx.data"}
        moved = shutil.move(first.path, tmp_path / "there")
        vitexport.quantize(moved)
    assert vitexport.check(moved).passed
    (moved / "fp32.onnx.data").unlink()
    with pytest.raises(InputError, match=r"fp32\.onnx\.data is missing"):
        vitexport.load(moved)
    assert np.isfinite(vitexport.load(moved, precision="fp16").run(np.zeros((1, 3, 224, 224)))).all()
    export(own_module(), output=moved)
    assert sorted(snapshot(moved)) == ["bundle.json", "fp32.onnx", "reference.npz"]


def with_head(body):
    return Function(lambda m, x: m.head(body(x)), head=nn.Linear(3, 4))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Identity(), "fits no task"),
        (nn.Linear(3, 3), "fails on an input of shape"),
        (with_head(lambda x: x.flatten(1)[:, :3] * (1 if x.sum() > 0 else 2)), "cannot be traced"),
        (Function(lambda m, x: x.half() @ x), r"at line \d+ of test_export.py: .* take any \.cuda"),
        (Function(lambda m, x: nn.functional.dropout(x.mean(1).mean(1))), "two outputs for one image"),
        (with_head(lambda x: x.bfloat16().mean((2, 3)).float()), "computes in bfloat16"),
        (Function(lambda m, x: x.reshape(-1, 3072)), "It works with `size` 32\\."),
        (42, "is not a model"),
    ],
)
def test_what_cannot_be_exported_says_why(model, message, tmp_path, capsys):
    with pytest.raises(InputError, match=message):
        export(model, output=tmp_path / "new")
    assert snapshot(tmp_path) == {}
    assert capsys.readouterr() == ("", "")


def test_the_public_names():
    assert [name for name in vitexport.__all__ if name.islower() and callable(getattr(vitexport, name))] == [
        *("bench", "build_engine", "check", "check_pack", "doctor", "export", "info", "inspect"),
        *("list_models", "load", "load_on_ray", "pack", "quantize", "serve", "tune"),
    ]
