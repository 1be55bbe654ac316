from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.support.graphs import normal
from vitexport.tasks.classify import TopClass
from vitexport.tasks.regress import CloseValues
from vitexport.verify.drift import Drift
from vitexport.verify.gates import Budget, judge_fp16, judge_fp32
from vitexport.verify.timing import time_interleaved

TRAINED, RANDOM = Budget(0.97, random_weights=False), Budget(0.97, random_weights=True)


def drift(logits, reference):
    result = Drift(TopClass())
    for row in range(len(logits)):
        result.add(logits[row : row + 1], reference[row : row + 1])
    return result


def with_flips(samples, flips, lead):
    """The top two classes swap in the first rows, and nothing else changes."""
    reference = normal(samples, 1000)
    reference[:, 0], reference[:, 1] = 8 + lead, 8
    logits = reference.copy()
    logits[:flips, :2] = logits[:flips, 1::-1]
    return drift(logits, reference)


def test_the_figures_are_what_their_names_say():
    reference = 3 + normal(50, 20)
    logits = reference + 0.3 * normal(50, 20, seed=1)
    found = drift(logits, reference)
    lengths = np.linalg.norm(logits, axis=1) * np.linalg.norm(reference, axis=1)
    assert found.cosine == pytest.approx(((logits * reference).sum(axis=1) / lengths).mean())
    assert found.top1_agreement == (logits.argmax(axis=1) == reference.argmax(axis=1)).mean() < 1
    assert found.max_abs_error == pytest.approx(np.abs(logits - reference).max())
    assert found.relative_error == pytest.approx(
        np.sqrt(np.square(logits - reference).mean() / reference.var(axis=0, ddof=1).mean())
    )
    assert (
        found.relative_error
        < found.relative_error_bound
        < drift(logits[:3], reference[:3]).relative_error_bound * 1.2
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_nan_fails_every_gate(value):
    reference = normal(200, 10)
    logits = reference.copy()
    logits[5, 3] = value
    for judge in (
        judge_fp32,
        judge_fp16,
        TRAINED.judge,
        TRAINED.judge_new,
        RANDOM.judge,
        partial(TRAINED.judge_stored, for_own_images=True, made_with=0.1),
        partial(TRAINED.judge_stored, for_own_images=True),
    ):
        assert judge(drift(reference, reference)).passed
        assert not judge(drift(logits, reference)).passed


def test_a_model_that_ignores_its_input_fails_though_cosine_and_top1_look_perfect():
    reference = np.linspace(-500, 500, 100) + normal(8, 100, seed=1)
    found = drift(np.tile(reference.mean(axis=0), (8, 1)), reference)
    assert found.cosine > 0.999 and found.top1_agreement == 1
    assert not any(judge(found).passed for judge in (judge_fp16, TRAINED.judge, RANDOM.judge))


@pytest.mark.parametrize(
    ("budget", "samples", "flips", "lead", "passed", "basis"),
    [
        (TRAINED, 200, 6, 0.01, True, "top-1 agreement 97.0%"),
        (TRAINED, 200, 7, 0.01, False, "top-1 agreement 96.5%"),
        (TRAINED, 20, 2, 0.01, True, "top-1 agreement 90.0% (from 68.3% to 98.8%"),
        (TRAINED, 20, 4, 0.01, False, "top-1 agreement 80.0% (from 56.3% to 94.3%"),
        (TRAINED, 20, 1, 1.0, False, "95.0% agreement (at least 97.0%) on the 20 with a clear prediction"),
        (RANDOM, 200, 100, 1.0, True, "top-1 means nothing with random weights"),
    ],
)
def test_what_the_int8_gate_rests_on(budget, samples, flips, lead, passed, basis):
    verdict = budget.judge_new(with_flips(samples, flips, lead))
    assert verdict.passed == passed
    assert basis in verdict.basis


@pytest.mark.parametrize(
    ("samples", "flips", "outcome", "more"),
    [
        (121, 0, "inconclusive", 1),
        (122, 0, "pass", None),
        (375, 4, "pass", None),
        (375, 5, "inconclusive", 103),
        (32, 1, "inconclusive", 73_504),
        (125, 7, "inconclusive", 143),
        (100, 3, "inconclusive", None),
        (375, 19, "fail", None),
        (5, 1, "inconclusive", 10),
    ],
)
def test_the_interval_decides(samples, flips, outcome, more):
    verdict = TRAINED.judge(with_flips(samples, flips, 0.01))
    assert (verdict.outcome, verdict.more_images, verdict.passed) == (outcome, more, outcome != "fail")


@settings(max_examples=40)
@given(st.integers(2, 300), st.floats(0, 0.2), st.sampled_from([0.8, 0.95, 0.97, 0.99]), st.booleans())
def test_no_gate_passes_a_figure_under_the_budget(samples, rate, wanted, random_weights):
    found, budget = with_flips(samples, round(rate * samples), 1e-5), Budget(wanted, random_weights)
    verdicts = [
        budget.judge(found),
        budget.judge_new(found),
        budget.judge_stored(found, for_own_images=False),
        *(budget.judge_float(judge_fp16(found), found, stored=stored) for stored in (False, True)),
    ]
    low, high = found.agreement_interval
    assert low <= found.top1_agreement <= high
    assert found.top1_agreement >= wanted or "pass" not in [each.outcome for each in verdicts]


def test_many_near_copies_that_agree_do_not_outvote_the_images_that_differ():
    found = with_flips(2000, 20, 0.01)
    assert TRAINED.judge(found).outcome == "pass"
    found.rest_on(400, 0.95)
    assert TRAINED.judge(found).outcome == "inconclusive"


def test_crops_of_one_image_count_once():
    found, reference = Drift(TopClass(), views=6), normal(180, 10)
    found.add(reference, reference)
    assert (found.images, TRAINED.judge_new(found).outcome) == (30, "inconclusive")


@pytest.mark.parametrize(
    ("noise", "made_with", "own", "holds"),
    [
        (0.1, 0.1, False, True),
        (0.1, 0.05, True, False),
        (0.3, 0.3, False, False),
        (0.3, 0.3, True, True),
        (0.9, 0.9, True, False),
    ],
)
def test_a_lossy_file_has_absolute_limits_beside_its_relative_one(noise, made_with, own, holds):
    reference = normal(12, 1000)
    found = drift(reference + noise * normal(12, 1000, seed=1), reference)
    assert TRAINED.judge_stored(found, for_own_images=own, made_with=made_with).passed == holds


@pytest.mark.parametrize(("probabilities", "yes", "no"), [(False, 2.0, -2.0), (True, 0.9, 0.1)])
def test_a_lone_output_that_crosses_its_threshold_is_a_flip(probabilities, yes, no):
    found = Drift(TopClass(probabilities=probabilities))
    found.add(np.array([[yes], [yes], [no], [no]]), np.array([[yes], [no], [no], [no]]))
    assert found.top1_agreement == 0.75


def test_each_value_of_a_regression_is_held_to_its_own_spread():
    wanted = normal(200, 2) * [1000, 0.01] + [0, 36]
    wild = 1e4 * normal(12, 2, seed=1)

    def off_by(errors):
        found = Drift(CloseValues(wild))
        found.add(wanted + errors * normal(200, 2, seed=2), wanted)
        return found

    close, far = off_by([10, 0]), off_by([0, 0.02])
    assert close.relative_error == pytest.approx(0.01, rel=0.2)
    assert (judge_fp16(close).outcome, TRAINED.judge(close).outcome) == ("pass", "pass")
    assert far.cosine > 0.999999 and not judge_fp16(far).passed and not TRAINED.judge(far).passed


def test_doubt_counts_against_a_new_model():
    reference = normal(4, 1000)
    found = drift(reference + np.array([[0.02], [0.02], [0.02], [0.21]]) * normal(4, 1000, seed=1), reference)
    assert RANDOM.judge(found).passed
    assert not RANDOM.judge_new(found).passed


def test_timing_takes_turns_and_drops_the_warm_up():
    order = []
    times = time_interleaved([lambda: order.append("a"), lambda: order.append("b")], rounds=2)
    assert "".join(order) == "abbaabbaab"
    assert [len(each) for each in times] == [2, 2]


def smoothed(got, wanted, views=1):
    drift = Drift(TopClass(), views)
    drift.add(got, wanted)
    return drift


def logits_and_errors(seed, images=4000):
    random = np.random.default_rng(seed)
    return 3 * random.gumbel(size=(images, 30)), random.normal(size=(images, 30))


@pytest.mark.parametrize("size", [0.05, 0.15, 0.4])
def test_the_smoothed_disagreement_estimates_the_count_at_any_scale_of_logits(size):
    wanted, errors = logits_and_errors(0)
    drifts = [smoothed(scale * (wanted + size * errors) + 7, scale * wanted) for scale in (1, 1e-3, 50)]
    estimates = [each.smoothed_disagreement[0] for each in drifts]
    assert estimates == pytest.approx([estimates[0]] * 3)
    assert estimates[0] == pytest.approx(1 - drifts[0].top1_agreement, rel=0.25)


def test_views_of_one_image_do_not_narrow_its_margin():
    wanted, errors = logits_and_errors(1, 30)
    once = smoothed(wanted + errors, wanted).smoothed_disagreement
    assert smoothed(
        *(np.tile(each, (6, 1)) for each in (wanted + errors, wanted)), 6
    ).smoothed_disagreement == pytest.approx(once)


def test_the_smoothed_gate_forgives_unlikely_classes_up_to_its_backstop():
    wanted, errors = logits_and_errors(2, 200)
    errors[wanted > np.sort(wanted)[:, [-10]]] = 0
    plain, by_estimate = Budget(0.97, False), Budget(0.97, False, is_smoothed=True)
    verdicts = [
        gate.judge_new(smoothed(wanted + size * errors, wanted)).passed
        for size in (0.8, 1.6, np.nan)
        for gate in (plain, by_estimate)
    ]
    assert verdicts == [False, True, False, False, False, False]
