"""The detectors' gate, on made-up outputs whose true mAP50 is known from many more of them."""

import numpy as np
import pytest

from vitexport.backends.choice import open_pipeline
from vitexport.backends.runner import RunSpec
from vitexport.bundle.variants import Variant
from vitexport.stages.calibration import read_calibration
from vitexport.stages.conversion import HeldOut
from vitexport.tasks.average_precision import Matches
from vitexport.tasks.prediction import Detections
from vitexport.tasks.rows import joined
from vitexport.verify.checks import new_drift
from vitexport.verify.gates import Budget

TRAINED = Budget(0.97, random_weights=False)
CORNERS = np.arange(8)[:, None] * 10.0 + (0, 0, 5, 5)


def matches(seeds, noise, classes=60):
    """Each image has eight boxes. Those over 0.5 are its objects, and the scores are then disturbed."""
    result = Matches()
    for seed in seeds:
        random = np.random.default_rng(seed)
        labels, scores = random.integers(0, classes, 8), random.random(8)
        truth = Detections(labels, scores, CORNERS, labels)[scores > 0.5]
        found = Detections(labels, scores + random.normal(0, noise, 8), CORNERS, labels)
        result.add(found[np.argsort(-found.scores)], truth)
    return result


def test_on_few_images_map_is_too_high_and_the_pooled_loss_is_not():
    loss = 1 - matches(range(600), 0.2).mean_average_precision()
    few = [matches(range(start, start + 10), 0.2) for start in range(0, 600, 10)]
    assert np.mean([1 - each.mean_average_precision() for each in few]) < 0.5 * loss
    assert np.mean([each.pooled_losses().mean() for each in few]) == pytest.approx(loss, rel=0.15)


def test_the_pooled_losses_scatter_as_the_jackknifes_do():
    losses = matches(range(20), 0.2).pooled_losses()
    without = [matches(np.delete(range(20), each), 0.2).pooled_losses().mean() for each in range(20)]
    np.testing.assert_allclose(losses, 20 * losses.mean() - 19 * np.array(without), atol=0.04)
    assert losses.std() > 0.05 and matches(range(20), 0).pooled_losses() == pytest.approx(0)


@pytest.fixture
def drift(detector):
    def make(images, lost, objects=12, views=1):
        """In each of the first images a box is lost. It is of the common class, which mAP hardly notices."""
        logits, boxes = np.zeros((images, 24, 4)), np.full((images, 24, 4), 0.02)
        boxes[..., 0], logits[..., 3] = np.arange(24) / 24, 9
        boxes[..., 1] = np.random.default_rng(0).random((images, 1))
        for query in range(objects):  # The error is measured on the best, so the last one's goes unseen.
            logits[:, query, max(2 - query, 0)] = 14 - query / 4
        moved = boxes.copy()
        moved[:lost, objects - 1, 1] += 0.1
        result = new_drift(detector.manifest, views=views)
        result.add(joined((logits, moved)), joined((logits, boxes)))
        return result

    return make


def test_a_new_file_fails_though_its_map_and_its_error_hold(drift):
    damaged = drift(20, 10)
    assert damaged.top1_agreement > 0.97 and damaged.relative_error == 0
    assert damaged.smoothed_disagreement[0] == pytest.approx(10 / 240, rel=0.1)
    assert "smoothed disagreement 0.04" in (verdict := TRAINED.judge_new(damaged)).basis
    assert (verdict.outcome, TRAINED.judge_new(drift(20, 2)).outcome) == ("fail", "inconclusive")
    assert Budget(0.97, random_weights=True).judge_new(damaged).passed


def test_on_more_views_doubt_counts_against_it(drift):
    verdict = TRAINED.judge_new(drift(20, 2))
    outcomes = [TRAINED.confirm(verdict, drift(40, lost, views=2)).outcome for lost in (6, 13)]
    assert drift(40, 13).smoothed_disagreement[0] < 0.03 and outcomes == ["inconclusive", "fail"]


def test_a_check_fails_it_only_if_both_figures_do_and_never_on_the_built_in_photos(drift):
    assert TRAINED.judge(drift(20, 14)).outcome == "inconclusive"
    damaged = drift(20, 20)
    assert damaged.top1_agreement < 0.97 < damaged.agreement_interval[1]
    assert TRAINED.judge(damaged).outcome == "fail"
    assert TRAINED.judge_stored(damaged, for_own_images=True).outcome == "inconclusive"


@pytest.mark.parametrize(("objects", "outcome"), [(12, "pass"), (0, "inconclusive")])
def test_images_without_objects_pass_nothing(objects, outcome, drift):
    found = drift(40, 0, objects)
    assert found.agreement_interval[0] > 0.9 and Budget(0.9, False).judge(found).outcome == outcome


def test_nor_does_a_map_that_the_smoothed_disagreement_doubts(drift):
    found = drift(200, 160)
    estimate, margin = found.smoothed_disagreement
    verdicts = [Budget(1 - estimate - each * margin, False).judge(found) for each in (-0.5, 0.5, 1.5)]
    assert [each.outcome for each in verdicts] == ["inconclusive", "inconclusive", "pass"]
    assert [each.more_images for each in verdicts[:2]] == [None, pytest.approx(600, abs=1)]


def test_a_detector_is_held_out_on_more_views(detector, photos):
    data = read_calibration(detector, photos)
    with open_pipeline(detector, RunSpec(Variant("int8"))) as pipeline:
        check = HeldOut(detector, data, 0.9).judge(detector, pipeline)
    assert check.passed and f"on {6 * len(data.held_out.paths)} views, smoothed" in check.basis
