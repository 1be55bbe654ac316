"""ViT-Tiny's published weights, damaged. With --full-size this measures the tables of docs/gates.md.

The gates see only the calibration photos and the stored ones. The evaluation photos give the truth.
"""

import shutil

import pytest

import vitexport
from tests.support.damage import DAMAGES
from tests.support.domains import NARROW, NO_EVIDENCE, write_domain
from tests.support.scores import evaluation_set, vectors
from vitexport.backends.cpu import CpuRunner
from vitexport.backends.pipeline import Pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle.records import Merging
from vitexport.bundle.variants import Variant
from vitexport.bundle.writing import editing
from vitexport.data.folders import find_files
from vitexport.graph.files import load_fp32
from vitexport.media.images import read_image
from vitexport.precision.session import open_session
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import HeldOut
from vitexport.stages.merging import merged
from vitexport.stages.schedules import SHAPES
from vitexport.verify.checks import budget, check_on_references
from vitexport.verify.comparing import open_faithful

pytestmark = pytest.mark.real_weights
BUDGET, MUST_FAIL_UNDER = 0.97, 0.94


@pytest.fixture(scope="module")
def tiny(shared, tmp_path_factory):
    return vitexport.export(
        "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        output=tmp_path_factory.mktemp("vit_tiny"),
        fp16=True,
        int8=True,
        calib=shared / "images/calibration",
    )


@pytest.fixture(scope="module")
def held_out(tiny, shared):
    return HeldOut(tiny, read_calibration(tiny, shared / "images/calibration"), BUDGET)


@pytest.fixture(scope="module")
def true_agreement(tiny, shared):
    inputs = evaluation_set(tiny, shared)[1]
    wanted = vitexport.load(tiny, threads=1).run(inputs).argmax(1)
    return lambda runner: (vectors(runner, inputs).argmax(1) == wanted).mean()


@pytest.fixture(scope="module")
def ordinary(shared):
    return [read_image(path).resize((320, 256)) for path in find_files(shared / "images/calibration")[:40]]


@pytest.fixture
def copy(tiny, tmp_path):
    yield shutil.copytree(tiny.path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy")


def test_the_sound_files_fail_nowhere(tiny, true_agreement):
    made = [file.check for file in tiny.manifest.files.values() if file.check]
    checks = [*made, *vitexport.check(tiny, threads=1).stages]
    assert len(checks) == 8 and [each.how for each in checks if each.verdict == "fail" or each.caveat] == []
    assert true_agreement(vitexport.load(tiny, precision="int8", threads=1)) >= 0.955


@pytest.mark.full_size
def test_nor_on_the_evaluation_photos(tiny, shared, record_property):
    report = vitexport.check(tiny, data=shared / "images/eval", threads=1)
    record_property(
        "figures", [(each.precision, each.top1_agreement, each.verdict) for each in report.stages]
    )
    assert (report.samples, report.passed) == (375, True)


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_that_costs_three_points_fails(name, tiny, held_out, true_agreement, step, record_property):
    damage = DAMAGES[name]
    with editing(tiny) as draft:
        damage.do(draft, draft.manifest.graph.onnx(Variant(damage.precision), for_cpu=True))
        with open_faithful(draft, RunSpec(Variant(damage.precision), "cpu", 1)) as runner:
            stored = check_on_references(draft, runner)
            export = held_out.judge(draft, runner) if damage.precision == "int8" else stored
            # What fails is safe whatever it agrees on, and measuring that takes most of the time.
            if step == 1 or stored.passed or export.passed:
                agreement = true_agreement(runner)
                record_property(
                    "figures", f"{agreement:.1%}, export {export.verdict}, check {stored.verdict}"
                )
                assert agreement >= MUST_FAIL_UNDER or (export.verdict, stored.verdict) == ("fail", "fail")
    assert "pass" not in (export.verdict, stored.verdict)


def assert_smoothed_gate_is_safe(held_out, tiny, runner, true_agreement, step, record_property):
    """That of a model that merges by a schedule."""
    drift = held_out.measure(tiny, runner, with_more_views=True)
    verdict = budget(tiny.manifest, BUDGET, Merging(schedule={0: 1}, min_agreement=BUDGET)).judge_new(drift)
    if step == 1 or verdict.passed:
        agreement = true_agreement(runner)
        estimate = f"estimated {1 - drift.smoothed_disagreement[0]:.1%}, error {drift.relative_error:.3f}"
        record_property("figures", f"{agreement:.1%}, {estimate}, {verdict.outcome}")
        assert agreement >= MUST_FAIL_UNDER or not verdict.passed
    assert verdict.outcome != "pass"
    return verdict


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full_size] * ("bit short" not in name)) for name in DAMAGES],
)
def test_it_fails_by_the_smoothed_disagreement_too(
    name, tiny, held_out, true_agreement, step, record_property
):
    damage = DAMAGES[name]
    with editing(tiny) as draft:
        damage.do(draft, draft.manifest.graph.onnx(Variant(damage.precision), for_cpu=True))
        with open_faithful(draft, RunSpec(Variant(damage.precision), "cpu", 1)) as runner:
            assert_smoothed_gate_is_safe(held_out, draft, runner, true_agreement, step, record_property)


@pytest.mark.parametrize(
    "saving",
    [10, 45, *(pytest.param(each, marks=pytest.mark.full_size) for each in (15, 20, 25, 30, 35, 55))],
)
def test_so_does_too_much_merging_and_a_little_does_not(
    saving, tiny, held_out, true_agreement, step, record_property
):
    merging = Merging(schedule=SHAPES[1].schedule(11, 197, 12, saving / 100), min_agreement=BUDGET)
    session = open_session(merged(load_fp32(tiny), merging), 1)
    spec = RunSpec(Variant("fp32"))
    with Pipeline(
        tiny.manifest, spec, [CpuRunner(tiny.manifest.graph, spec, tiny.file("fp32.onnx"), session)]
    ) as runner:
        verdict = assert_smoothed_gate_is_safe(held_out, tiny, runner, true_agreement, step, record_property)
    assert verdict.passed or saving > 10


@pytest.mark.parametrize("name", NO_EVIDENCE)
def test_a_calibration_set_that_is_no_evidence_is_refused(name, tiny, ordinary, tmp_path):
    make, words = NO_EVIDENCE[name]
    with pytest.raises(vitexport.InputError, match=f"are no evidence.*{words}"):
        vitexport.quantize(tiny, calib=write_domain(tmp_path / "set", ordinary, make))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full_size] * (name != "night")) for name in NARROW]
)
def test_a_narrow_domain_is_accepted_with_a_caveat(
    name, copy, ordinary, true_agreement, tmp_path, record_property
):
    with pytest.warns(vitexport.VitexportWarning, match="only for images like yours"):
        bundle = vitexport.quantize(copy, calib=write_domain(tmp_path / "set", ordinary, NARROW[name]))
    (stored,) = vitexport.check(bundle, precision="int8", threads=1).stages
    assert stored.verdict == "inconclusive" and "only for images like yours" in stored.caveat
    agreement, made = (
        true_agreement(vitexport.load(bundle, precision="int8", threads=1)),
        bundle.manifest.quantization,
    )
    record_property("figures", f"{agreement:.1%}, noise {stored.noise:.3f}, added {made.built_in_added}")
    assert agreement >= MUST_FAIL_UNDER
