"""Any tensors are kept by name, and each is gated."""

import json

import numpy as np
import pytest
import torch

import vitexport
from tests.support import dense, tiny
from tests.support.drawing import blobs
from tests.support.graphs import Function
from tests.support.loading import opened
from vitexport import InputError
from vitexport.models.outputs import tensors_in
from vitexport.tasks import task_of
from vitexport.tasks.rows import joined
from vitexport.verify.checks import new_drift
from vitexport.verify.gates import judge_fp16, judge_fp32

NAMES = ["linear", "again", "aux.0", "aux.1", "output_input", "file", "is_it_so_"]


def test_every_output_is_kept_by_name_and_type(cli, raw_bundle, tmp_path):
    blobs(1).save(tmp_path / "a.png")
    line = json.loads(cli("predict", raw_bundle.path, "a.png", "-o", "out", "--json").out)
    sample = vitexport.load(raw_bundle).preprocess(blobs(1))
    with torch.no_grad(), np.load(line["outputs"]) as saved:
        assert list(saved) == NAMES
        for name, wanted in zip(
            NAMES, tensors_in(dense.Many()(torch.tensor(sample[None]))).values(), strict=True
        ):
            wanted = (wanted if name == "file" else wanted[0]).numpy()
            assert (saved[name].dtype, saved[name].shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(saved[name].astype(float), wanted, rtol=1e-3, atol=1e-4)
    assert "aux.0 (2) from " in cli("predict", raw_bundle.path, "a.png").out


def test_a_small_output_cannot_hide_behind_a_large_one(raw_bundle):
    wanted, drift = raw_bundle.references()[1], new_drift(raw_bundle.manifest)
    outputs = task_of(raw_bundle.manifest).flat.split(wanted)
    drift.add(joined(list((outputs | {"aux.0": outputs["aux.0"][::-1]}).values())), wanted)
    assert drift.top1_agreement < 0.5
    for verdict in (judge_fp32(drift), judge_fp16(drift)):
        assert verdict.outcome == "fail" and " in aux.0 " in verdict.basis


def test_drift_by_layer_follows_every_output(raw_bundle):
    (found,) = vitexport.check(raw_bundle, precision="fp16", layers=True).layers
    assert {"large", "small"} <= {each.name for each in found.layers if each.share > 0}


@pytest.mark.parametrize(
    ("module", "options", "says"),
    [
        (dense.Mapper(4), {}, r"output of shape \(1, 4, 4, 6\).*`task='raw'`.*allow `task='segment'`"),
        (dense.Many(), {}, r"output\['aux'\]\[0\] of shape.*`task='raw'`"),
        (dense.Mapper(4), {"task": "detect"}, r"needs logits of shape.*gives output of shape"),
        (dense.Many(), {"task": "raw", "keep_output": "other"}, "It has linear, again"),
        (Function(lambda m, x: (x, x[:, :0])), {"task": "raw"}, r"output\[1\].* is empty"),
    ],
)
def test_a_model_without_a_task_is_told_its_outputs(module, options, says):
    with pytest.raises(InputError, match=says):
        opened(module, size=dense.SIZE, **options)


def test_integers_that_float32_would_round_stay_exact(tmp_path):
    module = Function(lambda m, x: (x.mean((2, 3)), (x.amax((2, 3)) > -9).long() + 2**25))
    model = vitexport.load(
        vitexport.export(module, size=dense.SIZE, task="raw", output=tmp_path, preprocessing="imagenet")
    )
    found = model.predict(blobs(1)).outputs["output_1"]
    assert (found.dtype, found.tolist()) == (np.int64, [2**25 + 1] * 3)


def test_any_source_can_be_raw():
    encoder = opened(tiny.transformers_model("ViTModel"), task="raw")
    assert [(each.name, each.shape) for each in encoder.outputs] == [
        ("last_hidden_state", (17, 64)),
        ("pooler_output", (64,)),
    ]
    assert opened(tiny.VIT.name, task="raw", random_weights=True).outputs[0].shape == (1000,)
