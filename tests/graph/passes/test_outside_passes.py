"""The passes that only other people's models need, each on a small graph."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional

from tests.support.graphs import Function, assert_same, in_torch, normal, operators, parse, run, traced
from tests.support.passes import SIDE, apply, integers, pairs
from vitexport.graph.passes.attention import drop_nan_guards, spell_out_heads
from vitexport.graph.passes.folding import fold_batch_norms, fold_scales
from vitexport.graph.passes.operators import gemm_to_matmul
from vitexport.graph.passes.windows import fold_to_conv_transpose
from vitexport.graph.tensorrt_support import not_in_tensorrt


@settings(max_examples=40)
@given(pairs(1, 3), pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(5, 10), SIDE)
def test_any_fold_becomes_conv_transpose(kernel, stride, dilation, padding, size, channels):
    images = torch.from_numpy(normal(2, channels, *size))
    columns = functional.unfold(images, kernel, dilation, padding, stride)
    settings = f"strides = {stride}, dilations = {dilation}, pads = {padding * 2}"
    model = parse(
        f"g (float{list(columns.shape)} input) => (logits) {{ logits = Col2Im<{settings}>(input, hw, k) }}",
        hw=integers(*size),
        k=integers(*kernel),
    )
    assert not_in_tensorrt(model) == ["Col2Im (in layer0)"]
    assert fold_to_conv_transpose(model) == 1
    assert_same(
        run(model, columns), functional.fold(columns, size, kernel, dilation, padding, stride).numpy()
    )


@settings(max_examples=40)
@given(st.permutations(range(3)), st.booleans(), st.tuples(*[st.integers(2, 4)] * 4))
def test_heads_are_found_however_the_projection_is_cut(inner, tokens_first, lengths):
    """The parts, heads and head size lie in any order in the layer's output, and tokens may come first."""
    sides, leading = [(3, *lengths[:2])[axis] for axis in inner], lengths[2:]
    width, (batch, tokens) = 3 * lengths[0] * lengths[1], (1, 0) if tokens_first else (0, 1)
    part, head, size = (2 + inner.index(axis) for axis in range(3))
    body = f"""m = MatMul(input, w) y = Add(m, b) r = Reshape(y, shape)
        t = Transpose<perm = {[part, batch, head, tokens, size]}>(r)
        q = Gather(t, zero) k = Gather(t, one) v = Gather(t, two) kt = Transpose<perm = [0, 1, 3, 2]>(k)
        s = MatMul(q, kt) p = Softmax(s) logits = MatMul(p, v)"""
    indices = {name: np.array(index) for index, name in enumerate(("zero", "one", "two"))}
    constants = {
        "w": normal(6, width) / 3,
        "b": normal(width),
        "shape": integers(*leading, *sides),
        **indices,
    }
    left = apply(spell_out_heads, body, (*leading, 6), 1, **constants)
    assert (left["Gather"], left["MatMul"], left["Transpose"]) == (0, 5, 3 + tokens_first)


def test_a_reshape_that_mixes_tokens_is_not_taken_for_heads():
    body = "y = MatMul(input, w) h = Reshape(y, shape) logits = MatMul(h, h)"
    apply(spell_out_heads, body, (1, 4, 6), 0, w=normal(6, 8), shape=integers(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("tail", "factor", "expected"),
    [
        ("logits = Mul(y, f)", normal(8), 1),
        ("logits = Div(y, f)", normal(1, 1, 8), 1),
        ("logits = Div(f, y)", normal(8), 0),
        ("logits = Mul(y, f)", normal(8, 1), 0),
        ("t = Transpose<perm = [0, 2, 1]>(y) logits = Mul(t, f)", normal(8), 0),
        ("z = Mul(y, f) logits = Add(z, y)", normal(8), 0),
        ("s = MatMul(y, input) logits = Div(s, f)", normal(1), 1),
        ("s = MatMul(y, y) logits = Div(s, f)", normal(1), 0),
    ],
)
def test_scales(tail, factor, expected):
    apply(
        fold_scales,
        f"m = MatMul(input, w) y = Add(m, b) {tail}",
        (1, 8, 8),
        expected,
        w=normal(8, 8),
        b=normal(8),
        f=factor,
    )


@pytest.mark.parametrize(("rows", "expected"), [(6, 1), (1, 0)])
def test_gemm_on_tokens(rows, expected):
    body = "r = Reshape(input, shape) logits = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(r, w, b)"
    apply(gemm_to_matmul, body, (1, rows, 4), expected, shape=integers(rows, 4), w=normal(3, 4), b=normal(3))


@pytest.mark.parametrize(("shape", "expected"), [((8, 4), 1), ((2, 4, 4), 0)])
def test_batch_norm_on_tokens(shape, expected):
    body = "y = MatMul(input, w) r = Reshape(y, shape) logits = BatchNormalization(r, a, b, c, d)"
    statistics = {name: np.exp(normal(4, seed=seed)) for seed, name in enumerate("abcd")}
    apply(fold_batch_norms, body, (2, 4, 3), expected, w=normal(3, 4), shape=integers(*shape), **statistics)


@pytest.mark.parametrize(("masked", "expected"), [(np.s_[:, 0], 1), (np.s_[0], 0)])
def test_a_nan_guard_stays_only_where_a_whole_row_is_masked(masked, expected):
    mask = np.zeros((4, 4), np.float32)
    mask[masked] = -np.inf
    body = "s = MatMul(input, input) m = Add(s, mask) p = Softmax(m) n = IsNaN(p) logits = Where(n, zero, p)"
    apply(drop_nan_guards, body, (1, 4, 4), expected, mask=mask, zero=np.zeros((), np.float32))


def test_only_resizes_of_constants_are_done_beforehand():
    def forward(m, x):
        table = functional.interpolate(m.table, (5, 5), mode="bicubic", antialias=True)
        return functional.interpolate(x, (5, 5), mode="bilinear") + table

    module = Function(forward, table=nn.Parameter(torch.randn(1, 2, 9, 9)))
    model, x = traced(module, (1, 2, 3, 3)), normal(1, 2, 3, 3)
    assert (operators(model)["Resize"], not_in_tensorrt(model)) == (1, [])
    assert_same(run(model, x), in_torch(module, x))
