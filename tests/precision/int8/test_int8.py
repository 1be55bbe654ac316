import numpy as np
import onnx_ir as ir
import pytest

from tests.support.graphs import assert_same, normal, operators, optimized_operators, parse, run
from vitexport.graph.editing import constant
from vitexport.precision.int8.forms import cpu_form, make_integer_model, tensorrt_form
from vitexport.precision.int8.scales import QuantParams, full_range, pair_limited
from vitexport.precision.int8.search import candidates
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.int8.smoothquant import smooth
from vitexport.precision.int8.statistics import SAMPLE_ROWS, collect
from vitexport.precision.session import round_fp16


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted - wanted.mean(axis=-2))


def splits(make, count=8):
    batches = [{"input": make(seed)} for seed in range(2 * count)]
    return batches[:count], batches[count:]


def one_layer(weight, activation="Identity"):
    body = f"a = {activation}(input) m = MatMul(a, w) y = Add(m, b) n = Neg(y) logits = Neg(n)"
    return parse(
        f"g (float[1, 64, {len(weight)}] input) => (logits) {{ {body} }}", w=weight, b=normal(weight.shape[1])
    )


def both_forms(model, images, x):
    integer_model = make_integer_model(model, next(candidates(model, images)).by_site)
    for_tensorrt = tensorrt_form(integer_model, images[0])
    round_fp16(for_tensorrt)
    return run(cpu_form(integer_model), x), run(for_tensorrt, x)


@pytest.mark.parametrize("seed", range(20))
def test_weights_are_close_and_on_the_cpu_safe_without_vnni(seed):
    random = np.random.default_rng(seed)
    weight = random.standard_t(1 + seed, (random.integers(16, 70), 24)).astype(np.float32) * 10.0 ** (
        seed % 5 - 4
    )
    weight[:, 0], weight[:, 1] = 0, np.abs(weight[:, 1]).max()
    for quantized in (full_range(weight), pair_limited(weight)):
        assert (np.abs(quantized.values - weight) <= 0.5001 * quantized.scale).all()
        assert (quantized.scale > 0).all()
    assert (np.abs(full_range(weight).levels[:, 1:]).max(axis=0) == 127).all()
    levels = pair_limited(weight).levels.astype(int)
    # Whatever two inputs from 0 to 255 meet a pair of neighbours, the sum fits 16 bits.
    pairs = levels[: len(levels) // 2 * 2].reshape(-1, 2, 24)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() <= 32767
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -32768


def test_near_maximum_weights_and_inputs_give_the_right_output():
    def image(seed):
        signs = np.sign(normal(1, 64, 1, seed=seed))
        return signs * (1 - 0.02 * np.abs(normal(1, 64, 128, seed=seed)))

    model = one_layer(1 - 0.02 * np.abs(normal(128, 32)))
    for got in both_forms(model, splits(image), image(99)):
        assert relative_error(got, run(model, image(99))) < 0.01


def test_outlier_channels_and_offsets_cost_no_accuracy():
    spread, offset = np.where(np.arange(64) < 2, 100, 1).astype(np.float32), 10 * normal(64, seed=5)
    model = one_layer(normal(64, 32) / spread[:, None])
    x = offset + spread * normal(1, 64, 64, seed=99)
    for got in both_forms(model, splits(lambda seed: offset + spread * normal(1, 64, 64, seed=seed)), x):
        assert relative_error(got, run(model, x)) < 0.025


def test_after_gelu_all_levels_are_used_and_zero_is_exact():
    model, images = one_layer(normal(64, 32), "Gelu"), splits(lambda seed: 3 * normal(1, 64, 64, seed=seed))
    (params,) = next(candidates(model, images)).by_site.values()
    assert 0 < params.zero_point < 20
    assert not params.levels(np.zeros((1, 64), np.float32)).any()
    x = 3 * normal(1, 64, 64, seed=99)
    for got in both_forms(model, images, x):
        assert relative_error(got, run(model, x)) < 0.02


def test_channels_that_were_quiet_in_calibration_are_not_clipped_later():
    def image(seed):
        """Each image excites other channels, as each class does in a late block."""
        x = 0.05 * normal(1, 64, 256, seed=seed)
        x[..., np.random.default_rng(seed).choice(256, 4)] *= 100
        return x

    model = one_layer(normal(256, 32), "Relu")
    for got in both_forms(model, splits(image), image(99)):
        assert relative_error(got, run(model, image(99))) < 0.1


@pytest.mark.parametrize(("loudest", "smoothed"), [(1, False), (30, True)])
def test_smoothquant_gets_an_operator_only_where_it_is_worth_one(loudest, smoothed):
    spread = np.where(np.arange(64) < 2, loudest, 1).astype(np.float32)
    model = one_layer(normal(64, 32) / spread[:, None], "Gelu")
    images, x = (
        splits(lambda seed: 3 * spread * normal(1, 64, 64, seed=seed)),
        3 * spread * normal(1, 64, 64),
    )
    for_cpu = cpu_form(make_integer_model(model, next(candidates(model, images)).by_site))
    assert operators(for_cpu)["Mul"] == smoothed
    assert for_cpu.graph[0].attributes["approximate"].value == "tanh"
    for got in both_forms(model, images, x):
        assert relative_error(got, run(model, x)) < 0.02


def test_a_gelu_that_float_also_reads_stays_exact():
    body = "a = Gelu(input) m = MatMul(a, w) logits = Add(m, a)"
    model = parse(f"g (float[1, 64, 32] input) => (logits) {{ {body} }}", w=normal(32, 32))
    by_site = next(candidates(model, splits(lambda seed: normal(1, 64, 32, seed=seed)))).by_site
    assert "approximate" not in cpu_form(make_integer_model(model, by_site)).graph[0].attributes


def test_the_bias_is_corrected():
    """Inputs far from zero turn each weight's rounding into a constant error."""
    model, images = (
        one_layer(normal(64, 32), "Relu"),
        splits(lambda seed: 20 + normal(1, 64, 64, seed=seed)),
    )
    x = [each["input"] for each in images[1]]
    integer_model = cpu_form(make_integer_model(model, next(candidates(model, images)).by_site))
    errors = np.concatenate([run(integer_model, each) - run(model, each) for each in x], axis=1)[0]
    assert np.abs(errors.mean(axis=0)).max() < 0.05 * errors.std()


def test_smoothquant_changes_no_output_and_mostly_costs_nothing(vit_bundle):
    model, x = ir.load(vit_bundle.file("fp32.onnx")), normal(1, 3, 64, 64)
    before, wanted = operators(model), run(model, x)
    by_site = {
        name: QuantParams(
            normal(site.channels, seed=seed) * (not site.one_sided),
            np.exp(normal(site.channels, seed=seed + 9)),
            128,
            1.0,
        )
        for seed, (name, site) in enumerate(find_sites(model).items())
    }
    assert list(by_site) == [
        f"blocks.{i}.{part}" for i in (0, 1) for part in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    ]
    assert smooth(model, by_site) == 6
    assert operators(model) - before == {"Mul": 2}
    assert_same(run(model, x), wanted)


def test_the_most_sensitive_layer_falls_back_first():
    # The middle layer's input has a token so large that all the others round to nothing.
    body = "a = MatMul(input, u) b = Mul(a, spike) c = MatMul(b, v) d = Div(c, spike) e = MatMul(d, w)"
    spike = np.where(np.arange(64) == 0, 500, 1).astype(np.float32)[:, None]
    weights = {name: normal(32, 32, seed=seed) / 6 for seed, name in enumerate("uvw")}
    model = parse(
        f"g (float[1, 64, 32] input) => (logits) {{ {body} logits = Neg(e) }}", spike=spike, **weights
    )
    found = list(candidates(model, splits(lambda seed: normal(1, 64, 32, seed=seed))))
    assert [len(candidate.by_site) for candidate in found] == [3, 2, 1]
    assert found[1].float_layers == ["layer2"]
    assert found[1].int8_fraction == pytest.approx(2 / 3)


def test_statistics_see_every_image_and_do_not_grow():
    model = one_layer(normal(16, 16))
    images = splits(lambda seed: np.full((1, 64, 16), seed, np.float32), count=160)
    (found,) = collect(model, find_sites(model), images).values()
    assert (found.extent.low[0], found.first_split.high[0], found.extent.high[0]) == (0, 159, 319)
    assert len(found.rows) <= SAMPLE_ROWS


@pytest.mark.parametrize(("fixture", "products"), [("vit_bundle", 12), ("t2t_bundle", 12)])
def test_every_int8_layer_runs_as_an_integer_kernel(fixture, products, request, tmp_path):
    bundle = request.getfixturevalue(fixture)
    sites = find_sites(ir.load(bundle.file("fp32.onnx")))
    assert sum(len(sites[name].layers) for name in bundle.manifest.quantization.int8_layers) == products
    running = optimized_operators(bundle.file("int8-cpu.onnx"), tmp_path)
    assert running["MatMulIntegerToFloat"] == products
    assert running["DequantizeLinear"] == 0


def test_the_tensorrt_form_has_fp32_scales_and_full_range_weights(vit_bundle):
    graph = ir.load(vit_bundle.file("int8.onnx")).graph
    dequantizers = [node for node in graph if node.op_type == "DequantizeLinear"]
    assert len(dequantizers) == 12 + 8
    for node in dequantizers:
        quantizer, scale, zero = node.inputs[0].producer(), constant(node.inputs[1]), constant(node.inputs[2])
        assert (scale.dtype, zero.dtype, zero.shape) == (np.float32, np.int8, scale.shape)
        assert (scale > 0).all() and not zero.any()
        assert {reader.op_type for reader in node.outputs[0].consumers()} == {"MatMul"}
        for product in node.outputs[0].consumers():
            (bias,) = product.outputs[0].consumers()
            assert (bias.op_type, bias.outputs[0].dtype) == ("Add", ir.DataType.FLOAT)
            assert [reader.op_type for reader in bias.outputs[0].consumers()] == ["Cast"]
        if (weight := constant(node.inputs[0])) is not None:
            assert (node.attributes["axis"].value, weight.dtype) == (1, np.int8)
            assert (np.abs(weight).max(axis=0) == 127).all()
        else:
            assert quantizer.inputs[1:] == node.inputs[1:]
            assert scale.shape == ()
