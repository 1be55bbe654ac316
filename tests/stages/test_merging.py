"""Bundles that merge tokens. test_schedule.py holds the arithmetic to a plain version."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest

import vitexport
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.graphs import assert_same, in_torch, operators
from vitexport import GateError, InputError, VitexportWarning, extras


@pytest.fixture
def copy(merging_bundle, tmp_path):
    return shutil.copytree(merging_bundle.path, tmp_path / "copy")


def test_it_is_off_unless_asked_for(vit_bundle):
    assert vit_bundle.manifest.merging is None
    assert "TopK" not in operators(ir.load(vit_bundle.file("fp32.onnx")))
    assert not (vit_bundle.path / "unmerged.onnx").exists()


def test_every_file_merges_and_is_judged_against_the_unmerged_model(merging_bundle):
    files = merging_bundle.manifest.files
    for name in ("fp32.onnx", "fp16.onnx", "int8.onnx", "int8-cpu.onnx"):
        assert operators(ir.load(merging_bundle.file(name)))["ArgMax"] == 2
        assert files[name].check.reference in ("unmerged.onnx", "PyTorch's stored logits")
        assert "merging tokens by the schedule 0:14,1:11" in files[name].check.how
    assert files["fp32.onnx"].check.noise > 100 * files["unmerged.onnx"].check.noise
    inputs, stored = merging_bundle.references()
    assert_same(stored, in_torch(tiny.load(tiny.VIT, random_weights=True).module, inputs))


def test_a_row_of_a_batch_is_that_image_alone(merging_bundle):
    model, inputs = vitexport.load(merging_bundle), merging_bundle.references()[0][:3]
    assert_same(model.run(inputs), np.concatenate([model.run(each[None]) for each in inputs]))


def test_check_gives_the_same_drift_with_and_without_pytorch(merging_bundle, photos, monkeypatch):
    assert vitexport.check(merging_bundle).passed
    with_pytorch = vitexport.check(merging_bundle, data=photos, precision="fp32")
    monkeypatch.setattr(extras, "has_exporter", lambda: False)
    with pytest.warns(VitexportWarning, match=r"compared with unmerged\.onnx"):
        without = vitexport.check(merging_bundle, data=photos, precision="fp32")
    assert (with_pytorch.reference, without.reference) == ("PyTorch", "unmerged.onnx")
    assert without.stages[0].noise == pytest.approx(with_pytorch.stages[0].noise, rel=1e-2)
    assert without.stages[0].noise > 1e-3


def test_merging_past_the_budget_writes_nothing(copy, cli):
    before = snapshot(copy)
    arguments = ("--random-weights", "--merge-tokens", 8, "--min-agreement", 0.9999)
    outcome = cli("onnx", tiny.VIT.name, "-o", copy, *arguments)
    assert (outcome.code, "Merge fewer tokens" in outcome.err) == (1, True)
    with pytest.raises(GateError, match="Token merging alone misses the budget"):
        vitexport.quantize(copy, min_agreement=0.9999)
    assert snapshot(copy) == before


def test_a_schedule_is_judged_by_the_smoothed_disagreement_on_more_views(scheduled_bundle, photos):
    manifest = scheduled_bundle.manifest
    assert manifest.merging.schedule == {0: 13, 1: 8}
    for name in ("fp32.onnx", "int8.onnx", "int8-cpu.onnx", "fp8.onnx"):
        check = manifest.files[name].check
        assert (check.samples, check.basis.startswith("smoothed disagreement")) == (60, True)
        assert "merging tokens by the schedule 0:13,1:8" in check.how
    report = vitexport.check(scheduled_bundle, data=photos, layers=True)
    assert report.passed and all("smoothed disagreement" in each.basis for each in report.stages)
    assert [each.precision for each in report.layers] == ["fp16", "int8", "fp8"]


def test_the_blocks_after_a_schedules_step_are_fp16(scheduled_bundle):
    model = ir.load(scheduled_bundle.file("fp16.onnx"))
    products = [node for node in model.graph if node.op_type == "MatMul" and ".merge" not in node.name]
    assert {node.outputs[0].dtype for node in products} == {ir.DataType.FLOAT16}


def test_a_schedule_past_the_budget_writes_nothing(cli, photos, tmp_path):
    arguments = ("onnx", tiny.VIT.name, "-o", "b", "--random-weights", "--merge-schedule", "0:2")
    outcome = cli(*arguments, "--calib", photos, "--min-agreement", 0.99)
    assert (outcome.code, "smoothed disagreement" in outcome.err, (tmp_path / "b").exists()) == (
        1,
        True,
        False,
    )
    assert "two ways to merge" in cli(*arguments, "--merge-tokens", 2).err


def test_tensorrt_fuses_attention_round_a_schedules_steps(scheduled_bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    layers = vitexport.build_engine(shutil.copytree(scheduled_bundle, tmp_path / "b"), retry=False).layers
    assert layers.fused_attention >= 2


def test_a_later_quantize_keeps_the_merging_and_its_budget(copy):
    manifest = vitexport.quantize(copy).manifest
    assert (manifest.merging.schedule, manifest.quantization.min_agreement) == ({0: 14, 1: 11}, 0.95)
    assert manifest.files["int8-cpu.onnx"].check.reference == "unmerged.onnx"


def test_without_its_unmerged_model_the_bundle_is_damaged(copy):
    content = json.loads((copy / "bundle.json").read_text())
    del content["files"]["unmerged.onnx"]
    (copy / "bundle.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="does not list all of its files"):
        vitexport.load(copy)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_builds_it(copy, precision):
    pytest.importorskip("tensorrt_rtx")
    assert vitexport.build_engine(copy, precision=precision).path.stat().st_size > 100_000


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_engine_is_still_refused(copy, precision, fake_gpu):
    assert vitexport.build_engine(copy, precision=precision).verified
    fake_gpu.spoil = lambda logits: logits * 1.1
    with pytest.raises(GateError, match="drifts from PyTorch"):
        vitexport.build_engine(copy, precision=precision)


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_both_back_ends_run_it(backend, scheduled_bundle):
    report = vitexport.check(scheduled_bundle, backend=backend)
    assert report.passed and [stage.backend for stage in report.stages[:3]] == [backend] * 3
