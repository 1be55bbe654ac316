"""The rewrites and INT8 find their patterns in other people's graphs. The counts say that they still do."""

import numpy as np
import pytest
import torch

from tests.support import outside, tiny
from tests.support.graphs import assert_same, normal, operators, run
from vitexport.graph.optimize import optimize
from vitexport.graph.tensorrt_support import not_in_tensorrt
from vitexport.models.random_weights import make_checkable
from vitexport.models.request import Request, Source
from vitexport.models.sources import from_module
from vitexport.models.tracing import trace
from vitexport.precision.int8.scales import QuantParams
from vitexport.precision.int8.sites import find_sites
from vitexport.precision.int8.smoothquant import smooth

# The rewrites that matter to each, its INT8 sites, and how many of those are smoothed at no cost.
EXPECTED = {
    "distillation token": ({"split_qkv": 2, "narrow_to_class_token": 20}, 5, 3),
    "registers and LayerScale": ({"fold_scales": 8, "absorb_keys_and_values": 1}, 4, 3),
    "position bias": ({"split_qkv": 2, "fold_scales": 8}, 8, 6),
    "windows": ({"split_qkv": 2, "fold_scales": 2}, 8, 6),
    "separate q, k and v": ({"drop_nan_guards": 2, "fold_scales": 8, "absorb_keys_and_values": 1}, 4, 3),
    "nn.MultiheadAttention": ({"gemm_to_matmul": 2, "spell_out_heads": 2, "absorb_keys_and_values": 1}, 4, 3),
    "unfold and einsum": (
        {"fuse_unfold_norm_linear": 2, "fuse_unfold_linear": 1, "spell_out_heads": 1},
        12,
        4,
    ),
    "fold": ({"fold_to_conv_transpose": 1, "unfold_to_conv": 1}, 9, 3),
}
WITH_A_RANGE = ("windows", "separate q, k and v")


@pytest.mark.parametrize("name", outside.MAKERS)
def test_rewrites_and_sites(name):
    torch.manual_seed(0)
    theirs = from_module.load(outside.MAKERS[name](), Request(Source("module", name), size=(64, 64)))
    make_checkable(theirs)
    tiny.jitter(theirs.module)
    max_batch, (rewrites, site_count, free) = (4 if name in WITH_A_RANGE else None), EXPECTED[name]
    model, counts = optimize(trace(theirs.module, (1, 3, 64, 64), max_batch))
    x = normal(3 if max_batch else 1, 3, 64, 64)
    assert_same(run(model, x), theirs.run(x))
    assert not {"Resize", "Einsum", "Tile", "IsNaN", "Unfold"} & set(operators(model))
    assert not_in_tensorrt(model) == []

    grids = {
        site.name: QuantParams(
            normal(site.channels) * (not site.convolutions), np.exp(normal(site.channels, seed=1)), 128, 1.0
        )
        for site in find_sites(model).values()
    }
    assert ({key: counts[key] for key in rewrites}, len(grids), smooth(model, grids)) == (
        rewrites,
        site_count,
        free,
    )
    assert_same(run(model, x), theirs.run(x), 3e-5)
