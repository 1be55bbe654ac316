"""Whole models. With the counts asserted, a pattern that stops matching fails, and is not just slow."""

import os

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.support import paper, tiny
from tests.support.graphs import (
    Function,
    assert_same,
    in_torch,
    normal,
    operators,
    optimized_operators,
    parse,
    run,
)
from vitexport import GateError
from vitexport.graph import files
from vitexport.graph.optimize import optimize, simplify
from vitexport.models.tracing import trace


def test_what_onnxsim_cannot_fold_is_logged_and_not_printed(capfd, caplog):
    body = "a = Gather(table, beyond) logits = Add(input, a)"
    model = parse(f"g (float[1, 4] input) => (logits) {{ {body} }}", table=normal(4), beyond=np.array(9))
    capfd.readouterr()
    with caplog.at_level("DEBUG", "vitexport"):
        assert operators(simplify(model))["Gather"] == 1
    os.write(2, b"later")
    assert capfd.readouterr().err == "later" and 'failed to run "Gather"' in caplog.text


def optimized(module, shape):
    model, counts = optimize(trace(module, shape))
    assert_same(run(model, normal(*shape)), in_torch(module, normal(*shape)))
    return model, {name: count for name, count in counts.items() if count}


@pytest.mark.parametrize(
    ("spec", "batch"), [(tiny.T2T, 1), (tiny.T2T_TRANSFORMER, 2)], ids=["performer", "transformer"]
)
def test_t2t(spec, batch):
    model, counts = optimized(tiny.module(spec), (batch, 3, 64, 64))
    assert counts == {
        "fuse_unfold_norm_linear": 2,
        "fuse_unfold_linear": 1,
        "transpose_maps": 7,
        "split_qkv": 2,
        "merge_key_transposes": 2 if spec is tiny.T2T else 4,
        "fold_scales": 4,
        "narrow_to_class_token": 19,
        "absorb_keys_and_values": 1,
        **({"stride_heads": 3} if batch == 1 else {}),
    }
    left = operators(model)
    assert left["Pad"] == left["Unfold"] == 0
    assert left["Gather"] == 1 + 4 * (spec is tiny.T2T), "the class token, and a performer's keys and queries"


def test_vit(vit_bundle, tmp_path):
    assert {name: count for name, count in vit_bundle.manifest.rewrites.items() if count} == {
        "transpose_maps": 1,
        "split_qkv": 3,
        "merge_key_transposes": 3,
        "fold_scales": 6,
        "narrow_to_class_token": 20,
        "absorb_keys_and_values": 1,
        "stride_heads": 6,
    }
    path = vit_bundle.file("fp32.onnx")
    rows = {
        node.name.split("/")[0]: node.outputs[0].shape[1]
        for node in ir.load(path).graph
        if "fc2/MatMul" in node.name
    }
    assert rows == {"blocks.0.mlp.fc2": 17, "blocks.1.mlp.fc2": 17, "blocks.2.mlp.fc2": 1}
    assert optimized_operators(path, tmp_path)["FusedMatMul"] >= 4, "the heads are strides, not copies"


def test_a_performer_as_the_paper_writes_it():
    model, counts = optimized(paper.performers(gain=1.2)[0], (1, 30, 24))
    assert counts == {"einsum_to_matmul": 5, "drop_tiles": 3}
    assert operators(model)["Einsum"] == operators(model)["Tile"] == 0


def test_attention_written_by_hand_with_a_distillation_token():
    def forward(m, x):
        parts = m.qkv(x).reshape(1, 9, 3, 2, 8).permute(2, 0, 3, 1, 4)
        weights = (parts[0] @ parts[1].transpose(-2, -1) * 0.3).softmax(-1)
        x = x + (weights @ parts[2]).transpose(1, 2).reshape(1, 9, 16)
        return x[:, 0] + x[:, 1]

    torch.manual_seed(0)
    _, counts = optimized(Function(forward, qkv=nn.Linear(16, 48)), (1, 9, 16))
    assert counts["split_qkv"] == 1
    assert (counts["fold_scales"], counts["narrow_to_class_token"]) == (1, 10)
    assert "absorb_keys_and_values" not in counts


def test_an_operator_outside_the_standard_is_refused():
    def forward(m, x):
        return torch.onnx.ops.symbolic("mine::Magic", (x,), dtype=x.dtype, shape=x.shape, version=1)

    with pytest.raises(GateError, match="mine::Magic"):
        optimize(trace(Function(forward), (1, 4)))


@pytest.mark.parametrize("name", ["fp32.onnx", "fp16.onnx", "int8.onnx"])
def test_files_are_fit_for_tensorrt_10_3(t2t_bundle, name):
    path = t2t_bundle.file(name)
    files.validate(path)
    model = ir.load(path)
    assert (model.ir_version, dict(model.opset_imports)) == (9, {"": 20})
    ends = [
        (value.name, value.dtype, list(value.shape)) for value in (*model.graph.inputs, *model.graph.outputs)
    ]
    assert ends == [("input", ir.DataType.FLOAT, [1, 3, 64, 64]), ("logits", ir.DataType.FLOAT, [1, 1000])]
    assert not [op for op in operators(model) if "Sequence" in op or op in ("If", "Shape", "Resize")]
    assert model.metadata_props["weights"] == "random"
    assert b"site-packages" not in path.read_bytes()
    assert b"encoder.py" not in path.read_bytes()
