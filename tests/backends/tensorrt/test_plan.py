"""These layers are made up, in the forms that NVIDIA's manual and issues and TensorRT-RTX's log show."""

import json
import random

import pytest

from vitexport.backends.tensorrt.kernels import from_inspector, from_log
from vitexport.backends.tensorrt.plan import Network, read_layers


def layer(name, kind, *types, tactic="", key="Format/Datatype"):
    return {"Name": name, "LayerType": kind, "Inputs": [{key: each} for each in types], "TacticName": tactic}


def read(*layers):
    return read_layers(from_inspector(json.dumps({"Layers": layers})), Network(2, {}))


@pytest.mark.parametrize(
    ("found", "products"),
    [
        (layer("fc1_myl0_7", "gemm", "Half", tactic="sm80_xmma_gemm_f16f16_f16f32_f32_tn"), {"fp16": 1}),
        (layer("fc1", "gemm", "Int8", "Float", "Half", key="Datatype"), {"int8": 1}),
        (layer("fc1", "gemm", tactic="sm80_xmma_gemm_i8i8_i8i32_f32_tn"), {"int8": 1}),
        (layer("patches", "CaskConvolution", "Row major linear FP32"), {"fp32": 1}),
        (layer("patches", "correlation", "Channel major FP16 format where channel % 8 == 0"), {"fp16": 1}),
        (layer("__myl_FcAdd_myl0_3", "kgen", "Half"), {"fp16": 1}),
        (layer("__myl_CastMul_myl0_4", "kgen", "Int8"), {}),
        (layer("copy", "Reformat", "Row major Int8 format"), {}),
        (layer("patches", "correlation", "UInt8", "Float"), {"fp32": 1}),
    ],
)
def test_a_layers_precision(found, products):
    assert read(found).products == products


def test_only_tensorrts_own_names_show_fused_attention():
    own_name = layer("blocks.0.mha.MatMul", "gemm", "Half")
    assert str(read(own_name)).endswith("Attention did not fuse.")
    assert read(own_name, layer("_gemm_mha_v2_myl0_5", "kgen", "Half")).fused_attention == 1


def test_what_is_hidden_is_not_taken_to_be_lacking():
    shown = layer("patches", "CaskConvolution", "Half")
    assert read(shown, layer("__myl_CastMul_myl0_4", "kgen", "Int8")).lacks("int8")
    assert not read(shown, layer("fc1_myl0_4", "kgen", "Int8")).lacks("int8")
    for hidden in (layer("{ForeignNode[a...b]}", "Myelin", "Half"), "only a name", layer("fc1", "gemm")):
        assert not read(shown, hidden).lacks("int8") and "did not fuse" not in str(read(shown, hidden))


@pytest.mark.parametrize("seed", range(30))
def test_no_other_shape_of_json_breaks_a_build(seed):
    pick = random.Random(seed).choice
    odd = [None, 3, "gemm", [], [None], {}, {"Datatype": 1}, [{"Datatype": "Half"}]]
    layers = [{key: pick(odd) for key in ("Name", "LayerType", "Inputs", "TacticName")} for _ in range(20)]
    assert set(read(*layers).products) <= {"fp16"}
    assert from_inspector(pick([None, "", "[]", '{"Layers": 3}', "{"])) == []


def logged(name, kind, inputs=(), constants=(), outputs=(), nodes=()):
    """Each tensor is its type and its sides, as in "Half 1,17,32"."""

    def listed(tensors):
        form = " {{ Name: t, Dimensions: [{1}], Strides: [1], Datatype: {0}, Format: (Linear) Row major }}"
        return ",".join(form.format(*each.split()) for each in tensors)

    metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)
    return (
        f"Name: {name}, LayerType: {kind}, Inputs: [{listed(inputs)}], Constants: [{listed(constants)}], "
        f"Outputs: [{listed(outputs)}], TacticName: , StreamId: 0, Metadata: {metadata}"
    )


def read_log(*lines, multiply_adds=None):
    message = "\n".join(["Layers:", *lines, "", "I/O Tensors:", " Name: input, IOMode: Input"])
    return read_layers(from_log(message), Network(1, multiply_adds or {}))


def test_the_log_gives_kernels_types_and_work():
    layers = read_log(
        logged("__myl_Tran", "kgen", ["Float 4,4"], nodes=["q[0], k/MatMul"]),
        logged("__mye1", "signal"),
        logged("qkv", "gemm", ["Int8 4,4"], ["Int8 4,4"], ["Float 4,4"], ["q[0], k/MatMul", "v/MatMul"]),
        logged("__mye2", "wait"),
        logged("_gemm_mha_v2", "kgen", ["Half 4,4"], [], ["Int8 4,4"], ["scores"]),
        logged("__myl_MulSum", "kgen", ["Float 1,4"], ["Float 4,4"], ["Float 1,4"], ["head"]),
        multiply_adds={"q[0], k/MatMul": 50, "v/MatMul": 25, "scores": 20, "head": 4, "not named": 1},
    )
    assert [(each.name, each.takes, each.gives, each.multiply_adds) for each in layers.product_types] == [
        ("qkv", "int8", "fp32", 75),
        ("_gemm_mha_v2", "fp16", "int8", 20),
        ("__myl_MulSum", "fp32", "fp32", 4),
    ]
    assert (layers.stream_events, str(layers)) == (
        2,
        "4 kernels. Multiply-adds: 75.0% in INT8, 20.0% in FP16, 4.0% in FP32. "
        "Attention fused in 1 of the model's 1 softmaxes.",
    )


@pytest.mark.parametrize(
    ("kind", "floats", "gives", "unscaled"),
    [
        ("gemm", ["Float 1", "Float 1"], "Half", 1),
        ("correlation", ["Float 1"], "Half", 1),
        ("gemm", ["Float 1", "Float 1"], "Float", 0),
        ("gemm", ["Float 1", "Float 1,96"], "Half", 0),
        ("runtime_fusion", [], "Half", 0),
    ],
)
def test_an_integer_sum_in_fp16_is_unscaled_without_a_scale_for_each_channel(kind, floats, gives, unscaled):
    line = logged("fc1", kind, ["Int8 1,17,32"], ["Int8 1,32,96", *floats], [f"{gives} 1,17,96"])
    assert read_log(line).unscaled_sums == unscaled


def test_where_constants_are_not_listed_no_sum_is_taken_to_be_unscaled():
    assert read(layer("fc1", "gemm", "Int8") | {"Outputs": [{"Datatype": "Half"}]}).unscaled_sums == 0


@pytest.mark.parametrize("seed", range(30))
def test_a_log_in_another_form_breaks_no_build(seed):
    line = logged("fc1", "gemm", ["Half 1,17,32"], ["Half 32,96"], ["Half 1,17,96"], ["fc1"])
    start, end = sorted(random.Random(seed).sample(range(6, len(line)), 2))
    layers = read_log(line[:start] + line[end:])
    assert layers.kernels == 1 and set(layers.products) <= {"fp16"}
    assert read_log().kernels is None


def test_a_convolution_that_became_a_product_is_counted():
    line = logged("__myl_FcAdd", "runtime_fusion", ["Half 4,4"], nodes=["conv1"]) + "__gemm_from_conv1x1"
    assert read_log(line, multiply_adds={"conv1": 9}).work == {"fp16": 1}
