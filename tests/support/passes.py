"""Trying one pass on a small graph."""

import numpy as np
from hypothesis import strategies as st

from tests.support.graphs import assert_same, normal, operators, parse, run
from vitexport.graph.editing import tidy

SIDE = st.integers(1, 4)


def pairs(least, most):
    """For the two directions of an image."""
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


def apply(rewrite, body, shape, expected, /, **constants):
    """The pass changes so many places, and no number. Returns the operators that are left."""
    x = normal(*shape, seed=9)
    model = parse(f"g (float{list(shape)} input) => (logits) {{ {body} }}", **constants)
    before = run(model, x)
    assert rewrite(model) == expected
    tidy(model)
    assert_same(run(model, x), before)
    assert model.graph.outputs[0].name == "logits"
    return operators(model)


def integers(*values):
    return np.array(values, np.int64)
