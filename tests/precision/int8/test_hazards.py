"""The two INT8 patterns that TensorRT builds wrongly. The fake plays both."""

import json
import sys

import numpy as np
import pytest

import vitexport
from tests.support import fakes
from tests.support.fakes import parsing
from tests.support.graphs import normal, parse
from vitexport.errors import VitexportWarning
from vitexport.graph import files
from vitexport.precision.int8 import sites
from vitexport.precision.int8.sites import find_sites, in_groups, reads_attention
from vitexport.precision.sensitivity import fallbacks

WEIGHTS = {"w": normal(16, 16), "b": normal(16), "narrow": normal(16, 4)}
FIRST = "m = MatMul(input, w) a = Add(m, b)"


@pytest.mark.parametrize(
    ("rest", "groups"),
    [
        ("g = Gelu(a) y = MatMul(g, w)", [[0, 3]]),
        ("g = Relu(a) y = MatMul(g, w)", [[0, 3]]),
        ("s = Sigmoid(a) g = Mul(a, s) y = MatMul(g, w)", [[0, 4]]),
        ("g = Gelu(a) t = Transpose<perm = [0, 2, 1]>(g) y = MatMul(t, w)", [[0, 4]]),
        ("g = Gelu(a) n = MatMul(g, w) h = Gelu(n) y = MatMul(h, w)", [[0, 3, 5]]),
        ("y = MatMul(a, w)", [[0], [2]]),
        ("g = Gelu(a) y = MatMul(g, narrow)", []),
        ("g = Gelu(a) n = MatMul(g, w) h = Gelu(n) y = MatMul(h, narrow)", []),
        ("g = Gelu(a) n = LayerNormalization(g, b) y = MatMul(n, w)", [[4]]),
        ("y = Gelu(a)", []),
        ("g = Relu(a) y = MatMul(g, narrow)", [[0]]),
    ],
)
def test_which_layers_go_together_or_not_at_all(rest, groups):
    model = parse(
        f"g (float[1,16,16] input) => (logits) {{ {FIRST} {rest} logits = Identity(y) }}", **WEIGHTS
    )
    assert in_groups(find_sites(model)) == [[f"layer{each}" for each in group] for group in groups]


@pytest.mark.parametrize("seed", range(3))
def test_sensitivity_never_parts_an_mlp(seed, vit_bundle):
    model, random = files.load_fp32(vit_bundle), np.random.default_rng(seed)
    found = find_sites(model)

    def errors_of(site, values):
        size = 10 ** random.uniform(-4, 0)
        return [size * normal(*values.shape[:-1], layer.shape[1]) for layer in site.layers]

    steps = list(fallbacks(model, found, errors_of, [{"input": vit_bundle.references()[0][:1]}]))
    assert len(steps) > 3 and len(steps[-1]) < len(found)
    for floats in steps:
        mlps = [name for name in floats if ".mlp." in name]
        assert sorted(mlps) == sorted({f"{name[:-1]}{layer}" for name in mlps for layer in (1, 2)})


def test_keeping_one_layer_of_an_mlp_in_float_keeps_both_and_gives_no_nan(bundle, photos, monkeypatch):
    def build():
        made = vitexport.quantize(bundle, calib=photos, keep_float="blocks.0.mlp.fc2")
        return vitexport.build_engine(made, precision="int8", retry=False).bundle.manifest.quantization

    fakes.install(monkeypatch, "10.16.2")
    assert build().float_layers == ("blocks.0.mlp.fc1", "blocks.0.mlp.fc2")
    monkeypatch.setattr(sites, "after_activation", lambda *_, **__: ())
    with pytest.raises(vitexport.GateError, match="drifts"):
        build()


@pytest.mark.parametrize("fixture", ["vit_bundle", "t2t_bundle", "merging_bundle"])
def test_the_fallback_differs_only_in_the_layers_that_read_attention(fixture, request):
    bundle = request.getfixturevalue(fixture)
    usual, fallback = (
        parsing.Graph(parsing.onnx.load(bundle.file(name))) for name in ("int8.onnx", "int8-fallback.onnx")
    )
    found = find_sites(files.load_fp32(bundle, variant=bundle.manifest.exact))
    projections = [
        name for name in bundle.manifest.quantization.int8_layers if reads_attention(found[name].input)
    ]
    assert len(parsing.attentions_into_int8(usual)) == len(projections) > 0
    assert parsing.attentions_into_int8(fallback) == []
    assert len(usual.nodes("QuantizeLinear")) - len(fallback.nodes("QuantizeLinear")) == len(projections)
    assert bundle.manifest.files["int8-fallback.onnx"].check.passed


def test_tensorrt_11_falls_back_on_it_without_the_tools(bundle, cli, monkeypatch):
    gpu = fakes.install(monkeypatch, "11.3.0")
    monkeypatch.setitem(sys.modules, "onnx", None)
    refused = cli("trt", bundle.path, "--int8", "--no-retry")
    assert (refused.code, "Try again with retries" in refused.err) == (1, True)
    gpu.builds.clear()
    outcome = cli("trt", bundle.path, "--int8")
    assert (outcome.code, [each.file for each in gpu.builds]) == (0, ["int8.onnx", "int8-fallback.onnx"])
    assert "It worked with int8-fallback.onnx." in outcome.err
    assert json.loads((bundle.path / "engines/int8.json").read_text())["source"] == "int8-fallback.onnx"
    assert vitexport.check(bundle, precision="int8").passed
    assert vitexport.pack(bundle, "deepstream").source == "engines/int8.engine"


def test_a_fallback_that_is_no_longer_needed_goes_and_so_does_its_engine(bundle, photos, fake_gpu):
    vitexport.build_engine(bundle, precision="int8")
    with pytest.warns(VitexportWarning, match=r"Deleted engines/int8.engine.*precision='int8'"):
        made = vitexport.quantize(bundle, calib=photos, keep_float="*.attn.proj")
    assert [name for name in made.manifest.files if "fallback" in name] == []
    assert list(bundle.path.glob("**/*fallback*")) == []
