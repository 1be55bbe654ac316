import numpy as np
import pytest

from tests.support.graphs import normal
from vitexport.evaluate.drift import Drift
from vitexport.evaluate.gates import Budget, judge_fp16, judge_fp32, judge_on_references
from vitexport.evaluate.timing import time_interleaved

TRAINED, RANDOM = Budget(0.97, random_weights=False), Budget(0.97, random_weights=True)


def drift(logits, reference):
    result = Drift()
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
    assert found.noise == pytest.approx(
        np.sqrt(np.square(logits - reference).mean() / reference.var(axis=0, ddof=1).mean())
    )
    assert found.noise < found.noise_bound < drift(logits[:3], reference[:3]).noise_bound * 1.2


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
        lambda d: judge_on_references(d, 0.1),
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
        (TRAINED, 20, 2, 0.01, True, "20 samples are too few"),
        (TRAINED, 20, 1, 1.0, False, "95.0% agreement (at least 97.0%) on the 20 with a clear answer"),
        (RANDOM, 200, 100, 1.0, True, "top-1 means nothing with random weights"),
    ],
)
def test_what_the_int8_gate_rests_on(budget, samples, flips, lead, passed, basis):
    verdict = budget.judge_new(with_flips(samples, flips, lead))
    assert verdict.passed == passed
    assert basis in verdict.basis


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
