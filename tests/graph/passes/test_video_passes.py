import pytest
import torch
from hypothesis import given, settings, strategies as st
from transformers import activations

from tests.support.graphs import Function, assert_same, in_torch, normal, operators, run, traced
from tests.support.passes import SIDE, apply, pairs
from vitexport.graph.editing import tidy
from vitexport.graph.passes.operators import fuse_tanh_gelus
from vitexport.graph.passes.windows import tubelets_to_conv


@settings(max_examples=30)
@given(
    st.tuples(SIDE, SIDE, SIDE, SIDE),
    pairs(1, 3),
    pairs(1, 2),
    pairs(1, 2),
    pairs(0, 2),
    pairs(0, 2),
    st.booleans(),
)
def test_any_tubelet_convolution_becomes_a_planar_one(
    sides, patch, strides, dilations, before, after, has_bias
):
    batch, colours, tubelet, steps = sides
    settings = (
        f"strides = {[tubelet, *strides]}, dilations = {[1, *dilations]}, pads = {[0, *before, 0, *after]}"
    )
    apply(
        tubelets_to_conv,
        f"logits = Conv<{settings}>(input, w{', b' * has_bias})",
        (batch, colours, steps * tubelet, 7, 9),
        1,
        w=normal(5, colours, tubelet, *patch),
        b=normal(5),
    )


@pytest.mark.parametrize(
    ("settings", "frames"),
    [
        ("strides = [1, 2, 2]", 4),
        ("strides = [2, 2, 2]", 5),
        ("strides = [2, 2, 2], pads = [1, 0, 0, 0, 0, 0]", 4),
        ("strides = [2, 2, 2], dilations = [2, 1, 1]", 4),
        ('strides = [2, 2, 2], auto_pad = "SAME_UPPER"', 4),
    ],
)
def test_windows_that_do_not_tile_time_are_left(settings, frames):
    body = f"logits = Conv<{settings}>(input, w)"
    apply(tubelets_to_conv, body, (1, 3, frames, 5, 5), 0, w=normal(4, 3, 2, 2, 2))


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (activations.FastGELUActivation(), 1),
        (activations.NewGELUActivation(), 1),
        (lambda x: x * (torch.tanh(0.7978845608 * x + 0.0356774081 * x**3) + 1) / 2, 1),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.045 * x**3))), 0),
        (lambda x: 0.5 * x.flip(1) * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), 0),
        (torch.tanh, 0),
    ],
)
def test_only_the_true_tanh_gelu_is_fused(activation, fused):
    module, x = Function(lambda _, x: activation(2 * x + 1)), normal(2, 50)
    model = traced(module, x.shape)
    assert fuse_tanh_gelus(model) == fused
    tidy(model)
    assert (operators(model)["Gelu"], operators(model)["Tanh"]) == (fused, 1 - fused)
    assert_same(run(model, x), in_torch(module, x))
