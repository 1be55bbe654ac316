"""DETR's published weights, damaged. This measures the figures for detectors in docs/gates.md.

The gate sees only the calibration photos. The evaluation photos give the truth.
"""

import shutil

import numpy as np
import pytest

import vitexport
from tests.support.damage import DETR_DAMAGES
from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.bundle.writing import editing
from vitexport.data.calibration import Inputs
from vitexport.data.folders import find_files
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import HeldOut
from vitexport.verify.checks import measure, new_drift, rows

pytestmark = [pytest.mark.real_weights, pytest.mark.full_size]
BUDGET, MUST_FAIL_UNDER = 0.97, 0.96


@pytest.fixture(scope="module")
def detr(shared, tmp_path_factory):
    options = {"size": "192x256", "int8": True, "calib": shared / "images/calibration"}
    return vitexport.export("hf:facebook/detr-resnet-50", output=tmp_path_factory.mktemp("detr"), **options)


@pytest.fixture(scope="module")
def judged(detr, shared):
    """From a bundle to the gate's check of its int8-cpu.onnx, and that file's true mAP50."""
    held_out = HeldOut(detr, read_calibration(detr, shared / "images/calibration"), BUDGET)
    batches = list(Inputs(find_files(shared / "images/eval"), detr.manifest.preprocessing))
    with open_pipeline(detr, RunSpec(Variant("fp32"), "cpu", 1)) as exact:
        wanted = np.concatenate([rows(exact, each) for each in batches])

    def judge(bundle, record_property):
        with open_pipeline(bundle, RunSpec(Variant("int8"), "cpu", 1)) as pipeline:
            check = held_out.judge(bundle, pipeline)
            agreement = measure(pipeline, batches, wanted, new_drift(detr.manifest)).top1_agreement
        record_property("figures", f"{agreement:.1%}, {check.verdict}, by {check.basis}")
        return check, agreement

    return judge


def test_the_sound_files_hold_the_budget_and_fail_nowhere(detr, judged, record_property):
    check, agreement = judged(detr, record_property)
    record_property("INT8 share", detr.manifest.quantization.int8_share)
    assert (check.verdict, vitexport.check(detr, threads=1).passed) == ("inconclusive", True)
    assert agreement >= BUDGET


def test_a_file_with_too_few_float_layers_fails(detr, judged, shared, tmp_path, record_property):
    copy = shutil.copytree(detr.path, tmp_path / "copy")
    careless = vitexport.quantize(copy, calib=shared / "images/calibration", min_agreement=0.8)
    check, agreement = judged(careless, record_property)
    assert agreement < BUDGET and check.verdict == "fail"


@pytest.mark.parametrize("name", DETR_DAMAGES)
def test_damage_that_costs_a_point_more_than_the_budget_fails(name, detr, judged, record_property):
    with editing(detr) as draft:
        DETR_DAMAGES[name].do(draft, "int8-cpu.onnx")
        check, agreement = judged(draft, record_property)
    assert check.verdict == "fail" or (check.verdict == "inconclusive" and agreement >= MUST_FAIL_UNDER)
