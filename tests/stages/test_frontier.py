import numpy as np
import pytest

from vitexport.stages.frontier import Point, frontier, is_worth_its_error, largest_passing, ranked
from vitexport.verify.timing import percentile


def point(speedup, noise, passed=True, precision="int8"):
    return Point(precision, "cpu", 0, 0, 0, speedup, 1, 1, 1, noise, passed)


@pytest.mark.parametrize("seed", range(10))
def test_the_frontier_trades_speed_for_error_and_loses_no_better_point(seed):
    points = [
        point(speed, noise, noise < 0.5)
        for speed, noise in np.random.default_rng(seed).random((30, 2)).tolist()
    ]
    kept = frontier(points)
    assert [each.noise for each in kept] == sorted(each.noise for each in kept)
    assert all(
        any(best.speedup >= each.speedup and best.noise <= each.noise for best in kept) for each in points
    )
    assert ranked(points)[0] in kept


def test_accuracy_is_not_given_up_for_a_speed_up_within_the_scatter():
    exact = point(1, 0, precision="fp32")
    assert ranked([point(1.04, 0.1), exact, point(3, 0.5, passed=False)])[0] == exact
    assert ranked([point(1.06, 0.1), exact])[0] != exact
    assert [each.noise for each in ranked([point(2, 0.2), point(1.98, 0.1), point(1.9, 0.01)])] == [
        0.1,
        0.2,
        0.01,
    ]


def test_more_error_must_buy_more_speed_than_merging_would():
    plain = point(2, 0.04)
    others = point(2.1, 0.045), point(2.1, 0.1), point(1.99, 0.03), point(3, 0.045, passed=False)
    assert [is_worth_its_error(each, plain, 0.12) for each in others] == [True, False, False, False]


@pytest.mark.parametrize("limit", [0, 1, 7, 19, 35, 98])
def test_bisection_finds_the_limit_in_few_steps(limit):
    tried = []
    found = largest_passing(lambda tokens: tried.append(tokens) or tokens <= limit, 98)
    assert found == limit
    assert len(tried) == len(set(tried)) <= 7 and 1 <= min(tried) <= max(tried) <= 98


def test_percentiles_are_measured_times():
    assert [percentile(range(200, 0, -1), percent) for percent in (50, 95, 99)] == [100, 190, 198]
    assert (percentile(range(1, 31), 99), percentile([7], 95)) == (30, 7)
