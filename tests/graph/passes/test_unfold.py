import numpy as np
import torch
from hypothesis import example, given, settings, strategies as st
from torch import nn

from tests.support.graphs import Function, assert_same, in_torch, normal, operators, run, traced
from tests.support.passes import SIDE, pairs
from tests.support.tiny import jitter
from vitexport.graph.editing import tidy
from vitexport.graph.optimize import optimize, simplify
from vitexport.graph.passes.windows import fuse_unfold_linear, fuse_unfold_norm_linear, unfold_to_conv
from vitexport.models.tracing import trace


def unfold_case(kernel, stride, dilation, padding, batch, channels, size):
    """An Unfold, its input's shape, and a window's length."""
    return (
        nn.Unfold(kernel, dilation, padding, stride),
        (batch, channels, *size),
        channels * kernel[0] * kernel[1],
    )


UNFOLDS = st.builds(unfold_case, pairs(2, 4), pairs(1, 3), pairs(1, 2), pairs(0, 2), SIDE, SIDE, pairs(9, 13))
LOPSIDED = unfold_case((4, 3), (2, 1), (1, 2), (0, 1), 2, 3, (9, 12))


def token_layer(unfold, *layers):
    return jitter(
        Function(
            lambda m, x: m.layers(m.unfold(x).transpose(1, 2)), unfold=unfold, layers=nn.Sequential(*layers)
        )
    )


def rewritten(rewrite, module, shape):
    model = traced(module, shape)
    assert rewrite(model) == 1
    tidy(model)
    assert not {"Unfold", "Pad", "Gather"} & set(operators(model))
    return simplify(model)


def test_the_textbook_example():
    model, counts = optimize(trace(nn.Unfold(kernel_size=2, stride=1), (1, 4, 3, 3)))
    columns = run(model, np.arange(1, 37).reshape(1, 4, 3, 3))
    assert counts["unfold_to_conv"] == 1
    assert operators(model) == {"Conv": 1, "Reshape": 1}
    assert columns[0].T.tolist() == [
        [1, 2, 4, 5, 10, 11, 13, 14, 19, 20, 22, 23, 28, 29, 31, 32],
        [2, 3, 5, 6, 11, 12, 14, 15, 20, 21, 23, 24, 29, 30, 32, 33],
        [4, 5, 7, 8, 13, 14, 16, 17, 22, 23, 25, 26, 31, 32, 34, 35],
        [5, 6, 8, 9, 14, 15, 17, 18, 23, 24, 26, 27, 32, 33, 35, 36],
    ]


@settings(max_examples=4)
@given(UNFOLDS)
@example(LOPSIDED)
def test_any_unfold_is_a_convolution(case):
    unfold, shape, _ = case
    x = normal(*shape)
    assert np.array_equal(run(rewritten(unfold_to_conv, unfold, shape), x), in_torch(unfold, x))


@settings(max_examples=2)
@given(UNFOLDS, st.booleans())
@example(LOPSIDED, True)
def test_unfold_and_linear_are_one_convolution(case, has_bias):
    unfold, shape, width = case
    torch.manual_seed(0)
    module = token_layer(unfold, nn.Linear(width, 6, bias=has_bias))
    model = rewritten(fuse_unfold_linear, module, shape)
    assert operators(model)["MatMul"] == 0
    assert_same(run(model, normal(*shape)), in_torch(module, normal(*shape)))


@settings(max_examples=2)
@given(UNFOLDS, st.booleans(), st.booleans(), st.booleans())
@example(LOPSIDED, True, True, True)
@example(LOPSIDED, True, False, False)
def test_the_norm_between_them_is_fused_too(case, is_affine, is_shifted, has_bias):
    unfold, shape, width = case
    torch.manual_seed(0)
    norm = nn.LayerNorm(width, eps=1e-2, elementwise_affine=is_affine, bias=is_shifted)
    module = token_layer(unfold, norm, nn.Linear(width, 6, bias=has_bias))
    model = rewritten(fuse_unfold_norm_linear, module, shape)
    assert not {"MatMul", "LayerNormalization"} & set(operators(model))
    assert_same(run(model, normal(*shape)), in_torch(module, normal(*shape)))


def test_an_output_that_is_cut_up_is_still_one_convolution():
    def forward(m, x):
        first, second = m.layer(x).split([2, 4], dim=-1)
        return first.sum(-1, keepdim=True) * second

    unfold, shape, width = LOPSIDED
    torch.manual_seed(0)
    module = Function(forward, layer=token_layer(unfold, nn.LayerNorm(width), nn.Linear(width, 6)))
    model = rewritten(fuse_unfold_norm_linear, module, shape)
    assert operators(model)["Conv"] == 2, "the other is the variance's"
    assert_same(run(model, normal(*shape)), in_torch(module, normal(*shape)))


def test_flat_and_saturated_images_do_not_cancel():
    torch.manual_seed(0)
    module = token_layer(nn.Unfold(7, stride=4, padding=2), nn.LayerNorm(147), nn.Linear(147, 8))
    model = rewritten(fuse_unfold_norm_linear, module, (1, 3, 32, 32))
    module.double()
    for level in (-2.12, 0.0, 0.37, 2.64):
        for grain in (0, 3e-3):
            x = (level + grain * normal(1, 3, 32, 32)).astype(np.float32)
            assert_same(run(model, x), in_torch(module, x.astype(np.float64)), 1e-3)


def test_windows_that_are_also_read_elsewhere_are_still_built():
    def forward(m, x):
        tokens = nn.functional.unfold(x, 3).transpose(1, 2)
        return m.linear(tokens) + tokens

    module = Function(forward, linear=nn.Linear(18, 18))
    model, counts = optimize(trace(module, (1, 2, 6, 6)))
    assert (counts["fuse_unfold_linear"], counts["unfold_to_conv"]) == (0, 1)
    assert_same(run(model, normal(1, 2, 6, 6)), in_torch(module, normal(1, 2, 6, 6)))
