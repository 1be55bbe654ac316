"""`check --layers` and `--keep-float`."""

import json
import shlex

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import vitexport
from tests.support.graphs import Function
from vitexport import InputError, VitexportWarning
from vitexport.bundle.reading import read_bundle
from vitexport.bundle.writing import editing
from vitexport.graph import files
from vitexport.graph.editing import Emitter, constant, layer_of


def spoil(bundle, file, layer, op_types, slot, factor):
    """Multiply a constant of that layer's nodes, and keep the bundle whole."""
    with editing(bundle) as draft:
        model, before = files.load(draft.file(file)), draft.manifest.files[file]
        nodes = [node for node in model.graph if layer_of(node) == layer and node.op_type in op_types]
        assert nodes
        for node in nodes:
            values = constant(node.inputs[at := slot[node.op_type] if isinstance(slot, dict) else slot])
            node.replace_input_with(at, Emitter(node).constant(values * factor, "spoiled", values.dtype))
        files.save(model, draft.stage(file))
        draft.record(file)
        draft.annotate([file], before.check, before.reference_noise)
        draft.commit()


def ranking(bundle, precision, **options):
    (found,) = vitexport.check(bundle, precision=precision, layers=True, threads=1, **options).layers
    assert sum(each.share for each in found.layers) == pytest.approx(1)
    return found


@pytest.mark.parametrize("layer", ["blocks.0.attn.proj", "blocks.0.mlp.fc1", "blocks.1.mlp.fc2"])
def test_a_spoiled_input_scale_ranks_first(layer, bundle):
    slots = {"QuantizeLinear": 1, "MatMulIntegerToFloat": 2}
    spoil(bundle, "int8-cpu.onnx", layer, slots, slots, 30)
    first, second, *_ = ranking(bundle, "int8").layers
    assert (first.name, first.share > 0.9, second.own_error < 0.03) == (layer, True, True)


@pytest.mark.parametrize(
    ("file", "layer", "op_type", "slot", "named"),
    [
        ("int8-cpu.onnx", "blocks.1.attn.qkv.k", "MatMulIntegerToFloat", 3, "blocks.1.attn.qkv"),
        ("int8.onnx", "blocks.1.mlp.fc1", "DequantizeLinear", 1, "blocks.1.mlp.fc1"),
        ("fp16.onnx", "blocks.0.mlp.fc2", "MatMul", 1, "blocks.0.mlp.fc2"),
    ],
)
def test_it_is_the_file_that_runs_that_is_measured(
    file, layer, op_type, slot, named, bundle, request, monkeypatch
):
    spoil(bundle, file, layer, [op_type], slot, 4)
    if file == "int8.onnx":  # As if its engine had been verified before the file went wrong.
        request.getfixturevalue("fake_gpu")
        passed = bundle.manifest.files[file].check
        monkeypatch.setattr("vitexport.stages.engine.check_on_references", lambda *_: passed)
        vitexport.build_engine(bundle, precision="int8")
    found = ranking(bundle, file[:4])
    assert (found.file, found.layers[0].name, found.layers[0].share > 0.9) == (file, named, True)


def test_an_overflow_is_attributed_to_its_own_layer_and_not_those_after(bundle):
    spoil(bundle, "fp16.onnx", "blocks.0.mlp.fc1", ["MatMul"], 1, 6e4)
    found = ranking(bundle, "fp16")
    assert (found.layers[0].name, found.layers[0].share, found.blocks[-1].drift) == (
        "blocks.0.mlp.fc1",
        1,
        np.inf,
    )


def test_the_last_drift_is_the_models_own(vit_bundle):
    found, samples = ranking(vit_bundle, "int8"), vit_bundle.references()[0][::3]
    exact, lossy = (vitexport.load(vit_bundle, precision=each).run(samples) for each in ("fp32", "int8"))
    layers = {each.name: each for each in found.layers}
    assert layers["head"].drift == pytest.approx(
        np.linalg.norm(lossy - exact) / np.linalg.norm(exact), rel=0.1
    )
    assert [each.name for each in found.blocks] == ["blocks.0", "blocks.1", "blocks.2"]
    in_int8 = {name for name, each in layers.items() if not each.left_in_float}
    assert in_int8 == set(vit_bundle.manifest.quantization.int8_layers)
    assert all(each.share == 0 for each in found.layers if each.left_in_float)


@pytest.mark.parametrize("fixture", ["t2t_bundle", "merging_bundle"])
def test_tokens_line_up_in_other_graphs(fixture, request, photos):
    for found in vitexport.check(
        request.getfixturevalue(fixture), data=photos, layers=True, threads=1
    ).layers:
        assert found.blocks and max(each.drift for each in found.blocks) < 0.1
        assert len({each.name for each in found.layers}) == len(found.layers)
        assert not any("kqv" in each.name for each in found.blocks)
        assert max(each.own_error for each in found.layers) < (0.005 if found.precision == "fp16" else 0.05)


def test_a_chain_of_integer_convolutions(tmp_path):
    torch.manual_seed(0)
    convolutions = [part for width in (3, 32, 32, 32) for part in (nn.Conv2d(width, 32, 3), nn.ReLU())]
    module = Function(
        lambda m, x: m.head(m.body(x).mean((2, 3))), body=nn.Sequential(*convolutions), head=nn.Linear(32, 5)
    )
    options = {"size": 16, "preprocessing": "imagenet", "int8": True, "min_agreement": 0.9}
    bundle = vitexport.export(module, output=tmp_path / "b", **options)
    assert max(each.own_error for each in ranking(bundle, "int8").layers) < 0.05
    spoil(bundle, "int8-cpu.onnx", "body.6", ["QLinearConv"], 4, 2)
    assert ranking(bundle, "int8").layers[0].name == "body.6"


def test_layers_that_share_an_input_have_their_own_rows_and_are_kept_together(tmp_path):
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("a", "b", "out")})

    def forward(m, x):
        return m.part.out(m.part.a(x := x.flatten(1, 2)) * m.part.b(x)).mean(1)

    options = {"size": 32, "int8": True, "min_agreement": 0.8, "keep_float": "part.a"}
    options |= {"preprocessing": "imagenet", "task": "classify"}
    bundle = vitexport.export(Function(forward, part=parts), output=tmp_path / "b", **options)
    reasons = {each.name: each.why_float for each in ranking(bundle, "int8").layers}
    assert reasons == {"part.a": "named", "part.b": "named", "part.out": None}


def test_the_hint_keeps_the_worst_layer_in_float(bundle, cli, photos):
    outcome = cli("check", bundle.path, "--layers", "--precision", "int8")
    command = shlex.split(outcome.err.partition("vitexport ")[2])
    assert outcome.out.split("runs in\n")[1].startswith(command[-1])
    assert cli(*command, "--keep-float", "blocks.0.mlp").code == 0
    (found,) = json.loads(cli("check", bundle.path, "--layers", "--precision", "int8", "--json").out)[
        "layers"
    ]
    kept = {command[-1], "blocks.0.mlp.fc1", "blocks.0.mlp.fc2"}
    reasons = {each["name"]: each["why_float"] for each in found["layers"] if each["left_in_float"]}
    assert {name for name, why in reasons.items() if why == "named"} == kept and reasons["head"] == "rule"
    assert set(json.loads((bundle.path / "bundle.json").read_text())["quantization"]["float_layers"]) == kept
    assert read_bundle(bundle).manifest.quantization.calibration == str(photos)


def test_in_fp16_it_is_kept_in_fp32(bundle):
    engine = vitexport.build_engine(bundle, keep_float=["*.fc2,blocks.0.attn"])
    products = (
        node for node in files.load(engine.bundle.file("fp16.onnx")).graph if node.op_type == "MatMul"
    )
    wide = {layer_of(node) for node in products if node.outputs[0].dtype == ir.DataType.FLOAT}
    assert {"blocks.0.attn.proj", "blocks.2.mlp.fc2"} <= wide and "blocks.0.mlp.fc1" not in wide
    assert not vitexport.build_engine(bundle).added_precision
    more = vitexport.build_engine(bundle, keep_float="blocks.1").bundle
    assert more.manifest.keep_float == {"fp16": ("*.fc2", "blocks.0.attn", "blocks.1")}


def test_names_that_cannot_be_kept(bundle):
    with pytest.raises(InputError, match=r"Did you mean blocks\.1\.mlp\.fc2"):
        vitexport.quantize(bundle, keep_float="blocks.1.mpl.fc2")
    with pytest.raises(InputError, match="leaves no layer"):
        vitexport.quantize(bundle, keep_float="blocks")
    with pytest.raises(InputError, match="`int8=True`"):
        vitexport.export("tiny_vit", random_weights=True, keep_float="head")
    with pytest.warns(VitexportWarning, match="head is never made INT8"):
        vitexport.quantize(bundle, keep_float="head,blocks.0,blocks.1.mlp")
