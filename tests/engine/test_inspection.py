"""The inspector's JSON. These layers are made up, in the forms that NVIDIA's manual and issues show."""

import json
import random

import pytest

from vitexport.engine.inspection import read_layers


def layer(name, kind, *types, tactic="", key="Format/Datatype"):
    return {"Name": name, "LayerType": kind, "Inputs": [{key: each} for each in types], "TacticName": tactic}


def read(*layers):
    return read_layers(json.dumps({"Layers": layers}), 2)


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
    assert not read_layers(pick([None, "", "[]", '{"Layers": 3}', "{"]), 0).products
