"""A file in an older opset computes the same, and is read back as it was."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.nn import functional

import vitexport
from tests.support.graphs import Function, parse, traced
from vitexport import InputError
from vitexport.graph import opsets

SHAPE = (1, 5, 6, 6)


def changed_since_17(_, x):
    first, second = functional.gelu(x).chunk(2, 1)
    sampled = functional.grid_sample(second, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)
    large = functional.interpolate(
        functional.gelu(first, approximate="tanh"), scale_factor=2, mode="bilinear"
    )
    return (
        functional.avg_pool2d(functional.pad(large, (1, 1, 1, 1)), 3).mean((1, 2))
        + sampled.amax((1, 2))[:, :4]
    )


@pytest.fixture(scope="module")
def model():
    return traced(Function(changed_since_17), SHAPE)


@pytest.mark.parametrize("opset", [17, 18, 19])
def test_it_is_valid_equal_and_undone(model, opset):
    x = np.random.default_rng(opset).normal(size=SHAPE).astype(np.float32)
    old = ir.to_proto(opsets.lowered(model, opset))
    again = opsets.raised(ir.from_proto(old))
    for proto, version in ((old, opset), (ir.to_proto(again), 20)):
        onnx.checker.check_model(proto, full_check=True)
        (got,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"input": x})
        np.testing.assert_allclose(got, changed_since_17(None, torch.tensor(x)), atol=1e-5)
        assert proto.opset_import[0].version == version
    assert Counter(node.op_type for node in again.graph) == Counter(node.op_type for node in model.graph)


@pytest.mark.parametrize("node", ["Mish(x)", "AveragePool<kernel_shape=[2], dilations=[2]>(x)"])
def test_what_the_opset_lacks_is_named(node):
    with pytest.raises(InputError, match=f"Opset 17 lacks this model's {node[:4]}"):
        opsets.lowered(parse(f"g (float[1,1,8] x) => (float[1,1,?] y) {{ y = {node} }}"), 17)


def test_every_file_of_a_bundle_is_in_it(detector):
    files = [onnx.load(each) for each in detector.path.glob("*.onnx")]
    assert [next(it.version for it in each.opset_import if not it.domain) for each in files] == [17] * 4
    for options, says in (({"opset": 16}, "not from 17 to 20"), ({"opset": 18, "fp8": True}, "has no FP8")):
        with pytest.raises(InputError, match=says):
            vitexport.export("vit_tiny_patch16_224", **options)
