"""FP8: the file's arithmetic, its gate, its plan, and the GPUs that lack it."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings, strategies as st

import vitexport
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.graphs import assert_same, normal, operators, parse
from vitexport import GateError, InputError
from vitexport.backends.tensorrt.library import load_library
from vitexport.backends.tensorrt.settings import Settings
from vitexport.bundle import writing
from vitexport.bundle.reading import open_bundle
from vitexport.bundle.variants import Variant
from vitexport.graph import editing
from vitexport.graph.files import load_fp32
from vitexport.precision.fp8 import convert_to_fp8
from vitexport.precision.int8.forms import make_integer_model, tensorrt_form
from vitexport.precision.int8.search import candidates
from vitexport.precision.session import fold_weight_quantizers, measure_ranges, open_session, round_fp16
from vitexport.stages.engine import EngineJob
from vitexport.stages.staging import write_model
from vitexport.targets import RTX


@pytest.fixture(scope="module")
def made(exported_once, photos):
    """With 65 tokens, which are enough for attention to fuse in 8 bits."""
    options = {"size": 128, "fp8": True, "min_agreement": 0.9}
    return exported_once("fp8", tiny.VIT, random_weights=True, calib=photos, **options)


@pytest.fixture
def copy(made, tmp_path):
    return shutil.copytree(made, tmp_path / "copy")


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([0.05, 1, 30]))
def test_the_emulation_rounds_as_pytorchs_own_fp8_does(seed, size):
    x, weight = size * normal(1, 20, 32, seed=seed), normal(32, 16, seed=seed + 1) / 6
    model = parse("g (float[1, 20, 32] input) => (logits) { y = MatMul(input, w) logits = Neg(y) }", w=weight)
    model.graph[0].replace_input_with(
        0, editing.Emitter(model.graph[0]).op("Identity", model.graph.inputs[0])
    )
    editing.tidy(model)
    convert_to_fp8(model, measure_ranges(model, [{"input": x}]), [model.graph[1].name], attention=False)
    scales = [float(editing.constant(each.inputs[1])) for each in editing.nodes(model, "DequantizeLinear")]
    fold_weight_quantizers(model)
    round_fp16(model)

    def rounded(values, scale):
        return (torch.from_numpy(values).float() / scale).to(torch.float8_e4m3fn).float().numpy() * scale

    got = open_session(model, optimize=False).run(None, {"input": x})[0]
    assert_same(got, -rounded(x.astype(np.float16), scales[0]) @ rounded(weight, scales[1]), 1e-3)
    assert 0.01 < np.std(got + x @ weight) / np.std(got) < 0.06


def test_weights_are_a_byte_each_and_attention_is_included(made):
    model, record = ir.load(made.file("fp8.onnx")), made.manifest.fp8
    assert (record.attention, record.float_layers, made.manifest.format_version) == (True, (), 4)
    assert operators(model)["QuantizeLinear"] == len(record.layers) + 2 * 4
    stored = [editing.constant(each.inputs[0]) for each in editing.nodes(model, "DequantizeLinear")]
    assert [each.itemsize for each in stored if each is not None] == [1] * 12


def test_it_is_checked_and_predicts_on_the_cpu_but_is_not_timed_there(made, photos):
    fp16, _, fp8 = vitexport.check(made).stages[1:]
    assert (fp8.precision, fp8.verdict) == ("fp8", "inconclusive") and fp8.noise > 10 * fp16.noise
    with vitexport.load(made, precision="fp8") as model:
        assert "widened" in model.how
        assert_same(model.run(made.references()[0]), made.references()[1], 0.2)
    assert [each.precision for each in vitexport.bench(made, runs=1).stages] == ["fp32", "int8"]
    with pytest.raises(InputError, match="FP8 is for TensorRT"):
        vitexport.load(made, precision="fp8", backend="openvino")
    with pytest.raises(InputError, match="only as a verified engine"):
        vitexport.pack(made, "triton", precision="fp8", output=made.path.parent / "pack")


def test_layers_fall_back_until_the_budget_holds_or_nothing_is_written(copy, made):
    tight = 1 - made.manifest.files["fp8.onnx"].check.noise / 4 * 0.8
    with pytest.warns(vitexport.VitexportWarning, match="To hold the budget"):
        manifest = vitexport.quantize(copy, fp8=True, min_agreement=tight).manifest
    assert manifest.fp8.float_layers and manifest.files["fp8.onnx"].check.noise <= 4 * (1 - tight)
    before = snapshot(copy)
    with pytest.raises(GateError, match="Even one FP8 layer"):
        vitexport.quantize(copy, fp8=True, min_agreement=0.99999)
    assert snapshot(copy) == before


def test_the_plan_for_sm_120_has_fp8_products_and_attention(copy, cli):
    pytest.importorskip("tensorrt_rtx")
    outcome = cli("trt", copy, "--fp8", "--no-retry", "--json")
    layers = json.loads(outcome.out)["layers"]
    assert (layers["quantized_attention"], layers["unreadable"], layers["work"]["fp8"] > 0.5) == (2, 0, True)


def test_attention_fuses_in_int8_too(copy):
    pytest.importorskip("tensorrt_rtx")
    with writing.editing(copy) as draft:
        model, images = load_fp32(draft), [{"input": draft.references()[0][:1]}]
        integers = make_integer_model(model, next(candidates(model, (images, images))).by_site)
        variant = Variant("int8", "attention")
        write_model(draft, draft.manifest.graph, variant, tensorrt_form(integers, images, attention=True))
        (built,) = EngineJob(draft, load_library(RTX), None, variant, False).add(Settings(), [None]).values()
    assert (built.layers.quantized_attention, built.layers.unscaled_sums) == (2, 0)


@pytest.mark.parametrize("has_file", [True, False])
def test_an_orin_refuses_it_at_once(has_file, copy, old_bundle, fake_gpu, cli):
    outcome = cli("trt", copy if has_file else old_bundle, "--fp8")
    assert (outcome.code, fake_gpu.builds) == (3, [])
    assert "(SM 8.7) has no FP8" in outcome.err and "Use INT8" in outcome.err


def test_a_thor_builds_and_verifies_it(copy, fake_gpu):
    fake_gpu.capability = (11, 0)
    assert vitexport.build_engine(copy, precision="fp8").verified
    assert vitexport.load(open_bundle(copy)).precision == "fp8"
    with pytest.raises(InputError, match="Leave out `weak_typing`"):
        vitexport.build_engine(copy, precision="fp8", weak_typing=True)
