"""Passes on generated shapes and attributes: each changes the places that it should, and no number."""

import math

import numpy as np
import onnx_ir as ir
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.support.graphs import assert_same, normal, operators, parse, run
from tests.support.passes import SIDE, apply, integers
from vitexport.graph.optimize import optimize
from vitexport.graph.passes.attention import drop_nan_guards, merge_key_transposes
from vitexport.graph.passes.folding import fold_batch_norms, fold_scales, fold_shifts
from vitexport.graph.passes.moves import drop_tiles, pin_reshapes
from vitexport.graph.passes.narrow_to_class_token import narrow_to_class_token
from vitexport.graph.passes.operators import gemm_to_matmul
from vitexport.graph.passes.tensorrt import add_norm_biases

FEW = settings(max_examples=30)


def shapes(fewest, most):
    return array_shapes(min_dims=fewest, max_dims=most, max_side=4)


def broadcasting_to(shape):
    """Some of its last axes, each whole or of length 1."""
    sides = st.tuples(*(st.sampled_from([side, 1]) for side in shape))
    return st.builds(lambda each, skipped: each[skipped:], sides, st.integers(0, len(shape)))


def linear(has_bias):
    return "m = MatMul(input, w) y = Add(m, b)" if has_bias else "y = MatMul(input, w)"


@FEW
@given(
    shapes(2, 4),
    SIDE,
    st.booleans(),
    st.sampled_from(["Mul(y, f)", "Mul(f, y)", "Div(y, f)", "Div(f, y)"]),
    st.data(),
)
def test_a_factor_folds_if_it_is_one_number_or_one_a_channel(shape, width, has_bias, product, data):
    factor = data.draw(broadcasting_to((*shape[:-1], width)))
    expected = math.prod(factor[:-1]) == 1 and product != "Div(f, y)"
    constants = {"w": normal(shape[-1], width), "b": normal(width), "f": np.asarray(np.exp(normal(*factor)))}
    apply(fold_scales, f"{linear(has_bias)} logits = {product}", shape, expected, **constants)


@FEW
@given(
    shapes(3, 3),
    SIDE,
    st.booleans(),
    st.sampled_from([1.0, -0.5]),
    st.sampled_from([1.0, 0.0, 2.0]),
    st.data(),
)
def test_gemm_on_more_rows_than_images(shape, width, transposed, alpha, beta, data):
    (batch, tokens, channels), bias = (
        shape,
        data.draw(st.none() | broadcasting_to((shape[0] * shape[1], width))),
    )
    gemm = f"Gemm<transB = {int(transposed)}, alpha = {alpha}, beta = {beta}>"
    body = f"r = Reshape(input, rows) logits = {gemm}(r, w{', b' * (bias is not None)})"
    weight = normal(width, channels) if transposed else normal(channels, width)
    expected = tokens > 1 and bias in (None, (width,))
    apply(
        gemm_to_matmul,
        body,
        shape,
        expected,
        rows=integers(batch * tokens, channels),
        w=weight,
        b=normal(*bias or ()),
    )


@FEW
@given(shapes(2, 4), SIDE, st.booleans(), st.booleans(), st.sampled_from([1e-5, 0.1]))
def test_batch_norm_folds_where_its_channels_are_the_layers(shape, width, has_bias, flattened, epsilon):
    normed = (math.prod(shape[:-1]), width) if flattened else (*shape[:-1], width)
    body = f"""{linear(has_bias)} r = Reshape(y, rows)
        logits = BatchNormalization<epsilon = {epsilon:f}>(r, scale, shift, mean, variance)"""
    names = ("scale", "shift", "mean", "variance")
    statistics = {name: np.exp(normal(normed[1], seed=seed)) for seed, name in enumerate(names)}
    constants = {"w": normal(shape[-1], width), "b": normal(width), "rows": integers(*normed), **statistics}
    apply(fold_batch_norms, body, shape, len(normed) == 2, **constants)


@FEW
@given(shapes(1, 4), st.sampled_from(["Tile", "Expand"]), st.sampled_from(["Add", "Mul", "Sub"]), st.data())
def test_a_copy_that_only_broadcasts_goes(shape, copy, arithmetic, data):
    small = data.draw(st.tuples(*(st.sampled_from([1, side]) for side in shape)))
    by = integers(*shape) // (integers(*small) if copy == "Tile" else 1)
    body = f"t = {copy}(input, by) e = Exp(t) logits = {arithmetic}(whole, e)"
    assert apply(drop_tiles, body, small, 1, by=by, whole=normal(*shape))[copy] == 0


@FEW
@given(shapes(3, 5), st.booleans())
def test_key_transposes_merge_if_they_swap_the_last_axes(shape, swaps):
    *leading, tokens, size = shape
    stacked = (tokens, size) if swaps else (size, tokens)
    body = "r = Reshape(input, a) t = Transpose<perm = [0, 2, 1]>(r) u = Reshape(t, b) logits = Neg(u)"
    constants = {"a": integers(-1, *stacked), "b": integers(*leading, *stacked[::-1])}
    apply(merge_key_transposes, body, shape, swaps or tokens == size, **constants)


@FEW
@given(shapes(3, 4), st.sampled_from(["Softmax", "LayerNormalization"]), st.data())
def test_narrowing_passes_an_operator_unless_it_mixes_the_picked_axis(shape, operator, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    picked = data.draw(st.integers(1, len(shape) - 1))
    index = data.draw(st.integers(-1, shape[picked] - 1))
    first = axis % len(shape)
    mixes = first == picked if operator == "Softmax" else first <= picked
    inputs = "h" if operator == "Softmax" else "h, scale, scale"
    body = f"""h = Add(input, table) y = {operator}<axis = {axis}>({inputs})
        logits = Gather<axis = {picked}>(y, index)"""
    table = normal(*data.draw(broadcasting_to(shape)))
    expected = 2 * (0 <= index < shape[picked] - 1 and not mixes)
    apply(
        narrow_to_class_token,
        body,
        shape,
        expected,
        table=table,
        scale=normal(*shape[first:]),
        index=np.array(index),
    )


@FEW
@given(st.integers(1, 3), st.sampled_from([-1, 2, 1]), st.data())
def test_a_nan_guard_goes_only_where_no_softmax_is_wholly_masked(tokens, axis, data):
    masked = np.array(data.draw(st.lists(st.booleans(), min_size=tokens**2, max_size=tokens**2)))
    masked = masked.reshape(1, tokens, tokens)
    body = f"""s = MatMul(input, input) m = Add(s, mask) p = Softmax<axis = {axis}>(m) n = IsNaN(p)
        logits = Where(n, zero, p)"""
    constants = {"mask": np.where(masked[0], -np.inf, 0).astype(np.float32), "zero": np.zeros((), np.float32)}
    apply(drop_nan_guards, body, masked.shape, not masked.all(axis).any(), **constants)


@FEW
@given(shapes(1, 4), st.booleans(), st.data())
def test_a_norm_gets_a_bias_if_it_has_none(shape, has_bias, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    body = f"logits = LayerNormalization<axis = {axis}>(input, scale{', scale' * has_bias})"
    apply(add_norm_biases, body, shape, not has_bias, scale=normal(*shape[axis:]))


@FEW
@given(shapes(1, 3), st.data())
def test_a_reshape_computed_from_the_batch_becomes_constant(sample, data):
    target = data.draw(st.permutations(sample))
    body = "n = Shape<end = 1>(input) s = Concat<axis = 0>(n, rest) r = Reshape(input, s) logits = Neg(r)"
    model = parse(
        f"g (float[batch, {str(list(sample))[1:]} input) => (logits) {{ {body} }}", rest=integers(*target)
    )
    model.graph[2].outputs[0].shape = ir.Shape(["batch", *target])  # As tracing gives it.
    assert pin_reshapes(model) == 1
    for x in (normal(1, *sample), normal(3, *sample)):
        assert_same(run(model, x), -x.reshape(len(x), *target), 0)


@settings(max_examples=12)
@given(st.sampled_from([1, 2, "batch"]), st.integers(2, 4), st.integers(2, 4), st.integers(2, 4), st.data())
def test_all_passes_on_attention_of_which_one_token_is_read(batch, tokens, heads, size, data):
    """With sides this small, the tokens, heads and channels often cannot be told apart by their lengths."""
    width, token = heads * size, data.draw(st.integers(0, tokens - 1))
    body = f"""{linear(data.draw(st.booleans()))} r = Reshape(y, parts)
        t = Transpose<perm = [2, 0, 3, 1, 4]>(r)
        q = Gather(t, zero) k = Gather(t, one) v = Gather(t, two) kt = Transpose<perm = [0, 1, 3, 2]>(k)
        s = MatMul(q, kt) scaled = Mul(s, scale) p = Softmax(scaled) mixed = MatMul(p, v)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, whole) x = Add(input, joined)
        logits = Gather<axis = 1>(x, token)"""
    constants = {
        name: np.array(index) for name, index in {"zero": 0, "one": 1, "two": 2, "token": token}.items()
    }
    constants |= {"parts": integers(0, tokens, 3, heads, size), "whole": integers(0, tokens, width)}
    constants |= {
        "w": normal(width, 3 * width) / 3,
        "b": normal(3 * width),
        "scale": np.array(0.3, np.float32),
    }
    model = parse(f"g (float[{batch}, {tokens}, {width}] input) => (logits) {{ {body} }}", **constants)
    x = normal(3 if batch == "batch" else batch, tokens, width)
    before, (model, counts) = run(model, x), optimize(model)
    assert_same(run(model, x), before)
    assert (counts["split_qkv"], counts["fold_scales"], operators(model)["Mul"]) == (1, 1, 0)
    assert bool(counts["narrow_to_class_token"]) == (token < tokens - 1)
    assert counts["absorb_keys_and_values"] == (token == 0)
    assert counts["stride_heads"] == (3 if batch == 1 and token else 0)


@FEW
@given(st.sampled_from([(3, 1, 1), (1, 3, 1, 1), (3,), (3, 1), (3, 3, 3)]), st.booleans(), st.booleans())
def test_a_shift_folds_only_if_it_is_by_channel(shape, has_bias, comes_first):
    body = f"y = Conv(input, w{', b' * has_bias}) logits = Add({'s, y' if comes_first else 'y, s'})"
    constants = {"w": normal(3, 2, 2, 2), "b": normal(3, seed=1), "s": normal(*shape, seed=2)}
    apply(fold_shifts, body, (2, 2, 4, 4), shape[-2:] == (1, 1), **constants)
