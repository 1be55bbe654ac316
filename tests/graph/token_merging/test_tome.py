"""The pass against token merging written plainly, a token at a time."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional

from tests.support import tiny
from tests.support.graphs import assert_same, normal, operators, parse, run
from vitexport import InputError
from vitexport.graph.optimize import optimize
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.graph.token_merging.tome import merge_tokens
from vitexport.models.tracing import trace


def merge_plainly(tokens, sizes, keys, pairs):
    keys = functional.normalize(keys - keys.mean(1, keepdim=True))

    def cost(source, target):
        return float((1 - keys[source] @ keys[target]) / (1 / sizes[source] + 1 / sizes[target]))

    picks = [
        min((cost(source, target), source, target) for target in range(1, len(tokens), 2))
        for source in range(2, len(tokens), 2)
    ]
    groups = {position: [position] for position in range(len(tokens))}
    for _, source, target in sorted(picks)[:pairs]:
        groups[target] += groups.pop(source)
    means = [sizes[group] @ tokens[group] / sizes[group].sum() for group in groups.values()]
    return torch.stack(means), torch.stack([sizes[group].sum() for group in groups.values()])


@torch.no_grad()
def run_plainly(module, image, pairs, first_block):
    x = (torch.cat([module.cls_token, module.tokenize(torch.from_numpy(image)[None])], 1) + module.pos_embed)[
        0
    ]
    sizes = torch.ones(len(x))
    for index, block in enumerate(module.blocks):
        q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, block.attn.heads, -1)).permute(1, 2, 0, 3)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).exp() * sizes
        x = x + block.attn.proj((weights / weights.sum(-1, keepdim=True) @ v).transpose(0, 1).flatten(1))
        if first_block <= index < len(module.blocks) - 1:
            x, sizes = merge_plainly(x, sizes, k.transpose(0, 1).flatten(1), pairs)
        x = x + block.mlp(block.norm2(x))
    return module.head(module.norm(x[0])).numpy()


@cache
def exact(spec, batch=1, max_batch=None):
    module = tiny.module(spec, classes=10)
    for name, parameter in module.named_parameters():
        if "blocks" in name and "qkv.weight" in name:
            parameter.data *= 3  # Attention that is far from uniform, so that a wrong merge shows.
    return module, optimize(trace(module, (batch, 3, spec.size, spec.size), max_batch))[0]


# 17 tokens in 17 heads of 17 channels: the token axis cannot be told by its length.
AMBIGUOUS = replace(tiny.VIT, width=17 * 17, heads=17, depth=4, mlp_ratio=1)


@pytest.mark.parametrize(
    ("made", "pairs", "first_block", "left"),
    [
        ((AMBIGUOUS,), 1, 0, [16, 15, 14]),
        ((AMBIGUOUS,), 5, 0, [12, 7, 4]),
        ((AMBIGUOUS,), 8, 0, [9, 5, 3]),
        ((AMBIGUOUS,), 4, 1, [13, 9]),
        ((AMBIGUOUS,), 6, 2, [11]),
        ((replace(tiny.T2T_TRANSFORMER, depth=3), 1, 3), 4, 0, [13, 9]),
    ],
)
def test_it_merges_as_the_plain_version_does(made, pairs, first_block, left):
    module, unmerged = exact(*made)
    model, images = unmerged.clone(), normal(made[-1] if len(made) > 1 else 1, 3, 64, 64, seed=pairs)
    assert merge_tokens(model, pairs, first_block) == left
    got = run(model, images)
    assert_same(got, np.stack([run_plainly(module, each, pairs, first_block) for each in images]), 1e-4)
    assert np.abs(got - run(unmerged, images)).max() > 1e-3 * np.abs(got).max()
    assert not_in_tensorrt(model) == []
    assert not {"Shape", "NonZero", "ScatterND", "ScatterElements"} & set(
        operators(model) - operators(unmerged)
    )


def test_shapes_stay_static_and_the_work_shrinks():
    model = exact(AMBIGUOUS)[1].clone()
    merge_tokens(model, 5)
    assert all(value.shape.is_static() for node in model.graph for value in node.outputs)
    assert [node.outputs[0].shape[1] for node in model.graph if "fc1/MatMul" in node.name] == [12, 7, 4, 1]


def test_equal_tokens_merge_without_any_change():
    """All likenesses tie, and every choice must still be a valid one."""
    model, flat = exact(AMBIGUOUS)[1].clone(), np.ones((1, 3, 64, 64), np.float32)
    (positions,) = (
        each for each in model.graph.initializers.values() if list(each.shape) == [1, 17, 17 * 17]
    )
    positions.const_value = ir.tensor(np.zeros((1, 17, 17 * 17), np.float32), name=positions.name)
    wanted = run(model, flat)
    merge_tokens(model, 7)
    assert_same(run(model, flat), wanted, 1e-4)


@pytest.mark.parametrize(
    ("pairs", "first_block", "fix"), [(9, 0, "`merge_tokens=8`"), (1, 3, "`merge_from=2`")]
)
def test_limits_are_stated(pairs, first_block, fix):
    with pytest.raises(InputError, match=fix):
        merge_tokens(exact(AMBIGUOUS)[1].clone(), pairs, first_block)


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
        ("logits = Gather<axis = 1>(n, c)", np.array(1), "reads 2. Use `merge_schedule`"),
        ("logits = Add(n, c)", normal(9, 4), "Add in layer10"),
        ("logits = MatMul(c, n)", normal(2, 9), "MatMul in layer10"),
        ("logits = Concat<axis = 2>(n, input)", None, "Concat in layer10"),
        ("logits = Mul(n, c)", normal(4), "an output for each"),
    ],
)
def test_what_needs_every_token_is_refused(rest, constant, cause):
    with pytest.raises(InputError, match=cause):
        merge_tokens(attention_then(rest, c=constant), 2)


def test_a_model_without_attention_is_refused():
    with pytest.raises(InputError, match="no attention"):
        merge_tokens(parse("g (float[1, 9, 4] input) => (logits) { logits = Relu(input) }"), 2)
