"""The graphs of token reuse, against the same idea written out in PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import vitexport
from tests.support import families, tiny
from tests.support.graphs import Function, assert_same, normal, traced
from vitexport.graph.files import load_fp32
from vitexport.graph.optimize import optimize
from vitexport.graph.passes import Refusal
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.graph.token_reuse import Rewrite
from vitexport.models.tracing import trace
from vitexport.precision.int8.sites import multiply_adds
from vitexport.precision.session import open_session

SHAPE, PATCHES, WIDTH, HEADS = (1, 3, 14, 21), 15, 16, 2
"""Patches of 4, which leave two rows and a column over."""


class Model(nn.Module):
    """Given `rows`, it computes only those tokens, and takes the others from the last call."""

    def __init__(self, leading, readout, rotary=False):
        super().__init__()
        torch.manual_seed(0)
        self.leading, self.readout, self.rotary, tokens = leading, readout, rotary, leading + PATCHES
        self.embed, self.norm, self.kept = nn.Conv2d(3, WIDTH, 4, 4), nn.LayerNorm(WIDTH), {}
        self.first, self.places = (nn.Parameter(torch.randn(1, each, WIDTH)) for each in (leading, tokens))
        self.bias, self.turn = (
            nn.Parameter(torch.randn(HEADS, tokens, tokens)),
            nn.Parameter(torch.randn(PATCHES, 8)),
        )
        self.qkv, self.gated = (nn.ModuleList(nn.Linear(WIDTH, n * WIDTH) for _ in range(2)) for n in (3, 2))

    def forward(self, images, rows=None):
        def whole(name, new, axis):
            if rows is not None:
                new = self.kept[name].index_copy(axis, rows, new.index_select(axis, rows))
            if not torch.compiler.is_exporting():
                self.kept[name] = new
            return new

        x = self.embed(images).flatten(2).transpose(1, 2)
        x = (torch.cat([self.first, x], 1) if self.leading else x) + self.places
        for block, (qkv, gated) in enumerate(zip(self.qkv, self.gated, strict=True)):
            q, k, v = qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            q, k = (self._turned(each) if self.rotary else each for each in (q, k))
            weights = (q @ whole(f"k{block}", k, 2).transpose(2, 3) + self.bias).softmax(-1)
            x = x + (weights @ whole(f"v{block}", v, 2)).transpose(1, 2).flatten(2)
            gate, value = gated(x * x.square().mean(-1, keepdim=True).rsqrt()).chunk(2, -1)
            x = x + gate.sigmoid() * value
        return self.readout(whole("tokens", x, 1))

    def _turned(self, heads):
        first, patches = heads[:, :, : self.leading], heads[:, :, self.leading :]
        swapped = torch.cat([-patches[..., 4:], patches[..., :4]], -1)
        return torch.cat([first, patches * self.turn.cos() + swapped * self.turn.sin()], 2)


MODELS = {
    "class token, rotary positions": Model(2, lambda x: x[:, 0], rotary=True),
    "each token": Model(0, lambda x: x),
    "a head that mixes tokens": Model(
        1, lambda x: (x[:, 1:] * x[:, :1]).transpose(1, 2).unflatten(2, (3, 5))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_computes_the_chosen_patches_and_keeps_the_rest(name):
    module, random = MODELS[name].eval(), np.random.default_rng(0)
    model = optimize(trace(module, SHAPE))[0]
    rewrite = Rewrite(model)
    assert (rewrite.patch, rewrite.patches, rewrite.leading, len(rewrite.state)) == (
        (4, 4),
        15,
        module.leading,
        5 - module.rotary,
    )
    names, graphs = (
        [each.name for each in rewrite.state],
        {count: Rewrite(model).for_some_patches(count) for count in (1, 6)},
    )
    assert not_in_tensorrt(graphs[6]) == []
    sessions = {count: open_session(each, 1) for count, each in graphs.items()}
    with torch.no_grad():
        output, *state = open_session(rewrite.for_all_patches(), 1).run(None, {"input": normal(*SHAPE)})
        assert_same(output, module(torch.from_numpy(normal(*SHAPE))).numpy())
        for seed, count in enumerate(random.choice([1, 6], 8), 1):
            image, patches = normal(*SHAPE, seed=seed), random.permutation(PATCHES)[:count]
            feeds = {"input": image, "patches": patches[None], **dict(zip(names, state, strict=True))}
            output, *state = sessions[count].run(None, feeds)
            rows = torch.tensor([*range(module.leading), *patches + module.leading])
            assert_same(output, module(torch.from_numpy(image), rows).numpy(), 1e-4)


def test_a_detectors_head_reads_every_token_as_it_is_now(owl_bundle):
    rewrite = Rewrite(load_fp32(owl_bundle))
    assert [each.shape for each in rewrite.state] == [(1, 17, 32)] * 9


def _mixing(m, x):
    tokens = m.embed(x).flatten(2).transpose(1, 2).roll(1, 1)
    return (tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (_mixing, "needs all the tokens"),
        (lambda m, x: m.embed(x).relu().mean((2, 3)), "its patches stay a map after embed"),
    ],
)
def test_a_refusal_says_why(forward, reason):
    with pytest.raises(Refusal, match=reason):
        Rewrite(traced(Function(forward, embed=nn.Conv2d(3, 4, 4, 4)), SHAPE))


def test_t2ts_soft_split_is_refused(t2t_bundle):
    with pytest.raises(Refusal, match="overlap, so no token is one patch's alone"):
        Rewrite(load_fp32(t2t_bundle))


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("DepthAnythingForDepthEstimation", None),
        ("DPTForSemanticSegmentation", None),
        ("CLIPModel", None),
        ("Dinov2WithRegistersModel", None),
        ("DINOv3ViTModel", None),
        ("DetrForObjectDetection", "overlap"),
        ("SwinModel", "needs all the tokens"),
    ],
)
def test_published_families(name, reason, tmp_path):
    if name in families.FAMILIES:
        families.saved(name, tmp_path / "model")
    else:
        shallow = {
            "embed_dim": 16,
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "depths": [2],
            "num_attention_heads": [2],
            "window_size": 4,
            "patch_size": 4,
        }
        settings = shallow if name == "SwinModel" else {"num_register_tokens": 2}
        tiny.transformers_model(name, **settings).save_pretrained(tmp_path / "model")
        transformers.ViTImageProcessorPil(size=families.SQUARE).save_pretrained(tmp_path / "model")
    prompts = families.PROMPTS if name == "CLIPModel" else None
    bundle = vitexport.export(
        f"hf:{tmp_path / 'model'}", output=tmp_path / "out", prompts=prompts, uint8_input="DPT" in name
    )
    if reason:
        with pytest.raises(Refusal, match=reason):
            Rewrite(load_fp32(bundle))
        return
    model, (before, now) = load_fp32(bundle), bundle.references()[0][:2, None]
    rewrite, some = Rewrite(model), Rewrite(model).for_some_patches(4)
    names = [each.name for each in rewrite.state]
    assert multiply_adds(some) < multiply_adds(model) and len(names) <= 12
    whole, session = open_session(rewrite.for_all_patches()), open_session(some)
    found = whole.run(None, {"input": before})
    # Each sweep over all the patches makes one more block exact.
    for patches in np.tile(np.arange(16), 6).reshape(-1, 1, 4):
        found = session.run(
            None, {"input": now, "patches": patches, **dict(zip(names, found[-len(names) :], strict=True))}
        )
    assert_same(found[0], whole.run(None, {"input": now})[0], 1e-4)
