"""The pass against the same written plainly, on timm's class-token, pooled and distilled ViTs."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings, strategies as st
from timm.models import VisionTransformer
from timm.models.deit import VisionTransformerDistilled
from torch.nn import functional

from tests.support import tiny
from tests.support.graphs import assert_same, normal, operators, parse, run
from vitexport import InputError
from vitexport.api.options import parse_schedule
from vitexport.graph.optimize import optimize
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.graph.token_merging.schedule import even_schedule, merge_by_schedule
from vitexport.models.tracing import trace
from vitexport.stages.schedules import SHAPES, work

KINDS = {
    "class token": (VisionTransformer, {}, 1),
    "distilled": (VisionTransformerDistilled, {}, 2),
    "pooled": (VisionTransformer, {"global_pool": "avg", "class_token": False}, 0),
    "pooled after registers": (VisionTransformer, {"global_pool": "avg", "reg_tokens": 2}, 3),
}


@cache
def exact(kind):
    torch.manual_seed(0)
    family, options, _ = KINDS[kind]
    shape = {"img_size": 40, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2, "num_classes": 10}
    module = tiny.jitter(family(**shape, **options))
    for block in module.blocks:
        block.attn.qkv.weight.data *= 12  # Attention that is far from uniform, so that a wrong merge shows.
    return module, optimize(trace(module, (1, 3, 40, 40), 3 if kind == "pooled" else None))[0]


def merge_plainly(x, sizes, attention, keys, leading, keep):
    importance = attention.norm(dim=0)
    importance = importance + 0.2 * importance.mean()
    keys = functional.normalize(keys - keys.mean(1, keepdim=True))
    similarity, patches = keys @ keys.T, range(leading, len(x))

    def score(token):
        above = (similarity[token, each] for each in patches if importance[each] > importance[token])
        return importance[token] * (1 - max(above, default=-1))

    kept = sorted(patches, key=score, reverse=True)[: keep - leading]
    groups = {token: [token] for token in (*range(leading), *kept)}
    for token in set(patches) - set(kept):
        groups[max(kept, key=lambda each: similarity[token, each])].append(token)

    def merged(group):
        weights = functional.normalize((importance * sizes)[group].sqrt(), p=1, dim=0)
        return functional.normalize(weights @ x[group], dim=0) * (weights @ x[group].norm(dim=1))

    return torch.stack(list(map(merged, groups.values()))), torch.stack(
        [sizes[each].sum() for each in groups.values()]
    )


@torch.no_grad()
def run_plainly(kind, image, schedule):
    module, leading, pools = exact(kind)[0], KINDS[kind][2], "pooled" in kind
    x = module._pos_embed(module.patch_embed(torch.from_numpy(image)[None]))[0]
    sizes = torch.ones(len(x))
    for index, block in enumerate(module.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, 2, -1)).permute(1, 2, 0, 3)

        def attend(queries, k=k, sizes=sizes):
            return (queries @ k.mT / 4 + sizes.log()).softmax(-1)

        x = x + block.attn.proj((attend(q) @ v).transpose(0, 1).flatten(1))
        if index in schedule:
            attention = attend((sizes / sizes.sum())[None] @ q if pools else q[:, :1])[:, 0]
            x, sizes = merge_plainly(
                x, sizes, attention, k.transpose(0, 1).flatten(1), leading, schedule[index]
            )
        x = x + block.mlp(block.norm2(x))
    return module.forward_head(module.norm(x.repeat_interleave(sizes.round().long(), 0))[None])[0].numpy()


def schedules(blocks, tokens):
    steps = st.dictionaries(st.integers(0, blocks - 1), st.integers(4, tokens - 1), min_size=1)
    return steps.map(
        lambda each: dict(zip(sorted(each), sorted(set(each.values()), reverse=True), strict=False))
    )


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(schedule=schedules(3, 25), seed=st.integers(0, 100))
def test_it_merges_as_the_plain_version_does(kind, schedule, seed):
    unmerged = exact(kind)[1]
    model, images = unmerged.clone(), normal(3 if kind == "pooled" else 1, 3, 40, 40, seed=seed)
    assert merge_by_schedule(model, schedule) == len(schedule)
    got = run(model, images)
    assert_same(got, np.stack([run_plainly(kind, each, schedule) for each in images]), 1e-4)
    assert np.abs(got - run(unmerged, images)).max() > 1e-6
    assert not_in_tensorrt(model) == [] and "Shape" not in operators(model) - operators(unmerged)


def test_shapes_stay_static_and_the_work_shrinks():
    model = exact("distilled")[1].clone()
    merge_by_schedule(model, {0: 20, 2: 9})
    assert all(value.shape.is_static() for node in model.graph for value in node.outputs)
    assert [node.outputs[0].shape[1] for node in model.graph if "fc1/MatMul" in node.name] == [20, 20, 9, 2]


def test_equal_tokens_merge_without_any_change():
    """All importances and likenesses tie, and still no kept token may be left empty."""
    model, flat = exact("pooled")[1].clone(), np.ones((1, 3, 40, 40), np.float32)
    (positions,) = (each for each in model.graph.initializers.values() if list(each.shape) == [1, 25, 32])
    positions.const_value = ir.tensor(np.zeros((1, 25, 32), np.float32), name=positions.name)
    wanted = run(model, flat)
    merge_by_schedule(model, {0: 12, 3: 2})
    assert_same(run(model, flat), wanted, 1e-4)


@pytest.mark.parametrize(
    ("schedule", "fix"), [({3: 9}, "from 0 to 2"), ({0: 27}, "from 3 to 26"), ({0: 2}, "from 3 to 26")]
)
def test_limits_are_stated(schedule, fix):
    with pytest.raises(InputError, match=fix):
        merge_by_schedule(exact("distilled")[1].clone(), schedule)


@given(schedules(12, 200), st.sampled_from([",", " ", ", "]))
def test_a_schedule_is_read_in_any_order(schedule, comma):
    text = comma.join(f"{block}:{kept}" for block, kept in reversed(schedule.items()))
    assert (
        list(parse_schedule(text).items()) == list(parse_schedule(schedule).items()) == list(schedule.items())
    )


@pytest.mark.parametrize(
    "text", ["", "3", "3:", "3:8,3:4", "3:8,5:9", "-1:8", "3:0", "3:8:2", "3:1.5", 7, [3, 8]]
)
def test_what_is_no_schedule_is_refused(text):
    with pytest.raises(InputError, match="merge_schedule='3:128"):
        parse_schedule(text)


@given(st.sampled_from(SHAPES), st.integers(1, 32), st.integers(4, 3000), st.floats(0.01, 0.6))
def test_a_searched_schedule_is_valid_and_saves_what_was_asked(shape, blocks, tokens, saving):
    schedule = shape.schedule(blocks, tokens, 2, saving)
    assert parse_schedule(schedule) == schedule and max(schedule) < blocks
    assert all(2 <= kept < tokens for kept in schedule.values())
    assert 1 - work(schedule, blocks, tokens) >= saving or schedule == shape.schedule(blocks, tokens, 2, 1)


@pytest.mark.parametrize(
    ("kind", "each", "first_block", "schedule"),
    [
        ("class token", 1, 0, {0: 25, 1: 24, 2: 23}),
        ("class token", 12, 0, {0: 14, 1: 8, 2: 5}),
        ("class token", 4, 1, {1: 22, 2: 18}),
        ("distilled", 12, 0, {0: 15, 1: 9, 2: 6}),
        ("pooled", 12, 0, {0: 13, 1: 7, 2: 4, 3: 3}),
    ],
)
def test_so_many_a_block_is_a_schedule(kind, each, first_block, schedule):
    assert even_schedule(exact(kind)[1], each, first_block) == schedule


@pytest.mark.parametrize(("each", "first_block", "fix"), [(13, 0, "merge_tokens=12"), (1, 3, "merge_from=2")])
def test_its_limits_are_stated(each, first_block, fix):
    with pytest.raises(InputError, match=fix):
        even_schedule(exact("class token")[1], each, first_block)


def test_the_token_axis_is_not_told_by_its_length():
    module = tiny.module(replace(tiny.VIT, width=17 * 17, heads=17, depth=2, mlp_ratio=1), classes=10)
    model = optimize(trace(module, (1, 3, 64, 64)))[0]  # 17 tokens, in 17 heads of 17 channels.
    merge_by_schedule(model, {0: 12})
    assert [node.outputs[0].shape[1] for node in model.graph if "fc1/MatMul" in node.name] == [12, 1]
    assert np.isfinite(run(model, normal(1, 3, 64, 64))).all()


def attention_then(rest, **constants):
    body = f"""k = MatMul(input, w) heads = Reshape(k, by_head) t = Transpose<perm = [0, 2, 3, 1]>(heads)
        q = Transpose<perm = [0, 2, 1, 3]>(heads) s = MatMul(q, t) p = Softmax(s) m = MatMul(p, q)
        joined = Reshape(m, whole) x = Add(input, joined) n = LayerNormalization(x, scale) {rest}"""
    shapes = {"by_head": np.array([1, 9, 1, 4]), "whole": np.array([1, 9, 4])}
    text = f"g (float[1, 9, 4] input) => (logits) {{ {body} }}"
    return parse(text, w=normal(4, 4), scale=normal(4), **shapes, **constants)


@pytest.mark.parametrize(
    ("rest", "constant", "cause"),
    [
        ("logits = ReduceMax(n, c)", np.array([1]), "ReduceMax in layer10 needs them in their places"),
        ("logits = Gather<axis = 1>(n, c)", np.array(-1), "Gather in layer10"),
        ("logits = Add(n, c)", normal(9, 4), "Add in layer10"),
        ("logits = MatMul(c, n)", normal(2, 9), "MatMul in layer10"),
        ("logits = Concat<axis = 2>(n, input)", None, "Concat in layer10"),
        ("logits = Mul(n, c)", normal(4), "an output for each"),
    ],
)
def test_what_needs_every_token_is_refused(rest, constant, cause):
    with pytest.raises(InputError, match=cause):
        even_schedule(attention_then(rest, c=constant), 2)


def test_a_model_without_attention_is_refused():
    with pytest.raises(InputError, match="no attention"):
        even_schedule(parse("g (float[1, 9, 4] input) => (logits) { logits = Relu(input) }"), 2)
