from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import vitexport
from tests.support.graphs import (
    Function,
    assert_same,
    normal,
    operators,
    optimized_operators,
    parse,
    random_convolution,
    run,
)
from vitexport import InputError, VitexportWarning
from vitexport.graph import files
from vitexport.graph.editing import constant
from vitexport.graph.layers import Convolution
from vitexport.precision.int8.forms import cpu_form, make_integer_model, tensorrt_form
from vitexport.precision.int8.search import candidates
from vitexport.precision.session import round_fp16


@pytest.mark.parametrize("seed", range(10))
def test_a_convolution_is_a_linear_layer_on_its_windows(seed):
    convolution, kernel = random_convolution(seed)
    model = parse(
        f"g (float[2, 17, 9, 8] input) => (logits) {{ logits = {convolution}(input, w) }}", w=kernel
    )
    layer, x = Convolution.at(model.graph[0]), normal(2, 17, 9, 8)
    assert_same(np.moveaxis(layer.windows(np.moveaxis(x, 1, -1)) @ layer.weight, -1, 1), run(model, x))
    assert np.array_equal(layer.as_kernel(layer.weight), kernel)


@pytest.mark.parametrize("seed", range(6))
def test_both_forms_are_close_despite_outlier_channels(seed):
    convolution, kernel = random_convolution(seed)
    before, after = ("Relu", "Identity", "Gelu")[seed % 3], ("Relu", "Identity")[seed % 2]
    spread = np.where(np.arange(17) < 2, 50, 1).astype(np.float32)[:, None, None]
    body = f"a = {before}(input) c = {convolution}(a, w, b) d = {after}(c) logits = Neg(d)"
    model = parse(f"g (float[1, 17, 16, 16] input) => (logits) {{ {body} }}", w=kernel / spread, b=normal(16))
    *images, x = (spread * normal(1, 17, 16, 16, seed=seed) for seed in range(9))
    images = [{"input": each} for each in images]
    integer_model = make_integer_model(model, next(candidates(model, (images[:4], images[4:]))).by_site)
    for_tensorrt, wanted = tensorrt_form(integer_model, images), run(model, x)
    round_fp16(for_tensorrt)
    for form in (cpu_form(integer_model), for_tensorrt):
        assert 1e-3 < np.linalg.norm(run(form, x) - wanted) / np.linalg.norm(wanted) < 0.03


def test_near_maximum_weights_and_inputs_give_the_right_output():
    body = "a = Relu(input) c = Conv<pads = [1, 1, 1, 1]>(a, w) logits = Neg(c)"
    weight = 1 - 0.02 * np.abs(normal(32, 32, 3, 3))
    model = parse(f"g (float[1, 32, 8, 8] input) => (logits) {{ {body} }}", w=weight)
    *images, x = (1 - 0.02 * np.abs(normal(1, 32, 8, 8, seed=seed)) for seed in range(5))
    images = [{"input": each} for each in images]
    by_site = next(candidates(model, (images[:2], images[2:]))).by_site
    assert_same(run(cpu_form(make_integer_model(model, by_site)), x), run(model, x), 0.01)


def residual_network():
    def forward(m, x):
        x = m.stem(x).relu()
        return m.head((x + m.block(x)).relu().amax((2, 3)))

    torch.manual_seed(0)
    block = nn.Sequential(
        nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32)
    )
    return Function(forward, stem=nn.Conv2d(3, 32, 4, 4), block=block, head=nn.Linear(32, 10))


export = partial(vitexport.export, size=32, preprocessing="imagenet")


def test_a_convolutional_model_gets_integer_convolutions(tmp_path):
    bundle = export(residual_network(), output=tmp_path / "b", int8=True)
    made = bundle.manifest.quantization
    inside, others = 64 * 32 * 16 * (1 + 9), 64 * 32 * 48 + 320
    assert (made.int8_layers, made.int8_share) == (
        ("block.0", "block.2"),
        round(inside / (inside + others), 3),
    )
    assert optimized_operators(bundle.file("int8-cpu.onnx"), tmp_path)["QLinearConv"] == 2
    written = operators(ir.load(bundle.file("int8-cpu.onnx")))
    assert (written["QuantizeLinear"], written["DequantizeLinear"]) == (1, 1), "no float between the two"
    for node in ir.load(bundle.file("int8.onnx")).graph:
        if node.op_type == "QuantizeLinear":
            assert not constant(node.inputs[2]).any()
            assert constant(node.inputs[0]) is None or node.attributes["axis"].value == 0
    pytest.importorskip("tensorrt_rtx")
    assert vitexport.build_engine(bundle, precision="int8").path.stat().st_size > 10_000


def test_convolutions_too_large_for_one_file_go_through_every_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "EXTERNAL_ABOVE_BYTES", 2000)
    bundle = export(residual_network(), output=tmp_path, fp16=True, int8=True)
    assert len(list(tmp_path.glob("*.onnx.data"))) == 4
    assert vitexport.check(bundle).passed
    pytest.importorskip("tensorrt_rtx")
    assert vitexport.build_engine(bundle).path.stat().st_size > 10_000


def test_where_int8_gains_little_or_nothing_it_says_so(tmp_path):
    def network(*layers):
        return nn.Sequential(nn.Conv2d(3, 64, 8, 4), *layers, nn.AdaptiveMaxPool2d(1))

    torch.manual_seed(0)
    with pytest.raises(InputError, match="INT8 would gain nothing"):
        export(network(), output=tmp_path, task="classify", int8=True)
    with pytest.warns(VitexportWarning, match="Only 25% of the multiply-adds are INT8: it gains little"):
        export(network(nn.Conv2d(64, 64, 1)), output=tmp_path, task="classify", int8=True)
