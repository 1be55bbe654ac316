"""Tracks, votes, lines and zones, on boxes whose true paths are known."""

import gc
from collections import Counter, deque
from itertools import islice, takewhile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.support.traffic import BLOCK, MIDDLE, Road, frame_of, scene_of

CAR, TRUCK, PERSON = range(3)


def follow(scene, frames, step=0.04, start=0):
    return [scene.update(frame_of(rows, start + at * step), None) for at, rows in enumerate(frames)]


def car(x, y=500, index=CAR, score=0.9, side=100):
    return [(x, y, side, side, index, score)]


def happened(predictions):
    return [(it.kind, it.track, it.direction) for each in predictions for it in each.events]


def tracks(predictions):
    return [[box.track for box in each.boxes] for each in predictions]


@pytest.mark.parametrize("rate", [25, 8, 3])
def test_traffic_is_counted_at_any_frame_rate(rate):
    road, scene = Road(seed=rate), scene_of(line=MIDDLE, zone=BLOCK)
    found = [scene.update(each, None) for each in takewhile(lambda it: it.time < 12, road.frames(rate))]
    wanted, last = road.crossings(found[-1].time), found[-1].counts
    assert min(wanted.values()) >= 10
    assert last["middle"] == pytest.approx(wanted, abs=1), "one may be on the line at the end"
    kinds = Counter(kind for kind, *_ in happened(found))
    assert (kinds["cross"], kinds["enter"] - kinds["leave"]) == (
        sum(last["middle"].values()),
        last["block"]["inside"],
    )
    assert found[0].counts["middle"] == {"in": 0, "out": 0}, "an earlier result is not changed"


def test_a_track_moves_on_by_the_time_that_has_passed():
    """After the gap, another car is just where one step would have taken the first."""
    scene = scene_of()
    follow(scene, [car(100 + 20 * at) for at in range(10)])
    (after,) = follow(scene, [car(300) + car(780, score=0.8)], start=1.36)
    assert tracks([after]) == [[None, 1]]


@pytest.mark.parametrize(
    ("step", "gap", "track"), [(0.04, 1.8, 1), (0.04, 2.2, None), (5, 10, 1), (5, 15, None)]
)
def test_a_track_waits_for_two_seconds_or_a_missed_frame(step, gap, track):
    scene = scene_of()
    last = follow(scene, [car(100)] * 3, step)[-1]
    assert tracks([last, *follow(scene, [car(100)], start=last.time + gap)]) == [[1], [track]]


@pytest.mark.filterwarnings("error")
def test_times_that_stand_still_or_go_back():
    scene = scene_of(zone=BLOCK)
    assert tracks(follow(scene, [car(700 + 15 * at + at * at) for at in range(15)], 0, 9))[1:] == [[1]] * 14
    assert happened(follow(scene, [car(1100)] * 2)) == [("leave", 1, "out"), ("enter", 2, "in")]


def test_a_time_that_is_only_a_little_early_keeps_the_tracks():
    scene = scene_of(line=MIDDLE)
    last = follow(scene, map(car, range(880, 960, 20)))[-1]
    assert happened(follow(scene, [car(965)], start=last.time - 0.001)) == [("cross", 1, "in")]


@pytest.mark.parametrize(("rate", "pillar"), [(30, 100), (10, 200), (3, 100)])
def test_one_that_passes_behind_a_pillar_on_the_line_keeps_its_track(rate, pillar):
    def shown(x):
        left, right = (
            (x - 50, min(x + 50, 960 - pillar / 2)) if x < 960 else (max(x - 50, 960 + pillar / 2), x + 50)
        )
        return [((left + right) / 2, 500, right - left, 200, PERSON, 0.9)] * (right - left > 15)

    found = follow(
        scene_of(line=MIDDLE), [shown(x) for x in np.arange(600, 1300, 200 / rate).tolist()], 1 / rate
    )
    assert happened(found) == [("cross", 1, "in")] and tracks(found)[-1] == [1]


def test_one_that_drives_out_of_the_image_leaves_at_once_and_the_next_is_another():
    path = [*map(car, range(1700, 1920, 20)), *[[]] * 5, *map(car, range(1910, 1800, -20))]
    found = follow(scene_of(zone="edge=1500,0,1920,0,1920,1080,1500,1080"), path)
    assert happened(found) == [("enter", 1, "in"), ("leave", 1, "out"), ("enter", 2, "in")]
    assert found[14].counts["edge"]["inside"] == 0


def test_a_close_vote_does_not_take_a_parked_car_in_and_out_but_a_clear_one_takes_it_out():
    votes = [CAR] * 2 + [TRUCK, TRUCK, TRUCK, CAR, CAR, CAR] * 8 + [TRUCK] * 10
    found = follow(scene_of(zone=BLOCK, classes="car"), [car(700, index=each) for each in votes])
    assert happened(found[:-5]) == [("enter", 1, "in")] and happened(found[-5:]) == [("leave", 1, "out")]


def test_one_that_appears_beside_a_shallow_zone_enters_it():
    scene = scene_of(zone="mat=500,450,1500,450,1500,550,500,550")
    assert happened(follow(scene, [car(x, side=400) for x in range(460, 900, 20)])) == [("enter", 1, "in")]


def test_a_class_is_voted_for_before_it_is_filtered():
    def flickering(y, usual, other):
        return [car(800 + 20 * at, y, other if at % 4 == 0 else usual) for at in range(1, 20)]

    both = map(list.__add__, flickering(200, CAR, TRUCK), flickering(800, TRUCK, CAR))
    found = follow(scene_of(line=MIDDLE, zone=BLOCK, classes="car"), both)
    assert {(it.label, it.index, it.box[1]) for each in found for it in each.boxes} == {("car", CAR, 150)}
    assert all(each.boxes for each in found)
    assert found[-1].counts == {"middle": {"in": 1, "out": 0}, "block": {"inside": 1}}


def test_two_boxes_of_one_object_count_once():
    twice = [car(x) + car(x + 4, index=TRUCK, score=0.6) for x in range(800, 1100, 20)]
    assert happened(follow(scene_of(line=MIDDLE), twice)) == [("cross", 1, "in")]


def test_a_faint_box_continues_a_track_but_starts_none_and_steals_none():
    faint = car(700, score=0.3) + car(1000, score=0.3)
    found = follow(scene_of(zone=BLOCK), [car(700)] * 2 + [faint] * 60 + [car(720, score=0.3, side=200)] * 60)
    assert tracks(found) == [[None]] + [[1]] * 61 + [[]] * 60
    assert happened(found) == [("enter", 1, "in"), ("leave", 1, "out")]


@settings(max_examples=15)
@given(st.lists(st.floats(-20, 20), max_size=60), st.booleans())
def test_jitter_on_an_edge_counts_once(jitter, goes_on):
    path = [*range(860, 960, 20), 965, *np.add(960, jitter), *range(980, 1100 * goes_on, 20)]
    scene = scene_of(line=MIDDLE, zone="right=960,0,1900,0,1900,900,960,900")
    assert happened(follow(scene, map(car, path))) == [("cross", 1, "in"), ("enter", 1, "in")]


def test_one_that_turns_back_counts_both_ways_and_one_that_only_stands_there_never():
    there_and_back = map(car, [*range(865, 966, 20), *range(945, 800, -20)])
    assert happened(follow(scene_of(line=MIDDLE), there_and_back)) == [
        ("cross", 1, "in"),
        ("cross", 1, "out"),
    ]
    assert happened(follow(scene_of(line=MIDDLE), map(car, [955, 965] * 20))) == []


def test_a_short_line_counts_what_goes_between_its_ends():
    def counted(path):
        return len(happened(follow(scene_of(line="door=960,480,960,520"), [car(*each) for each in path])))

    assert counted((x, x - 460) for x in range(810, 1100, 30)) == 1, "wider than the line, and at an angle"
    assert counted((x, 530) for x in range(810, 1100, 30)) == 0
    assert counted([(940, 500), (990, 500)]) == 1, "before its track was confirmed"


def test_the_anchor_can_be_the_feet_even_below_the_image():
    floor = "floor=0,1050,900,1050,900,1080,0,1080"
    found = (follow(scene_of(zone=floor, anchor=it), [car(300, 1040)] * 2)[-1] for it in ("middle", "bottom"))
    assert [each.counts["floor"]["inside"] for each in found] == [0, 1]


def test_after_a_break_the_counts_go_on_and_no_id_is_used_again():
    scene, path = scene_of(line=MIDDLE, zone=BLOCK), range(900, 1040, 20)
    follow(scene, map(car, path))
    found = follow(scene.after_a_break(), map(car, [1020, *path[::-1]]), start=0.3)
    assert happened(found) == [("leave", 1, "out"), ("enter", 2, "in"), ("cross", 2, "out")]
    assert found[-1].counts == {"middle": {"in": 1, "out": 1}, "block": {"inside": 1}}


def test_nothing_is_kept_of_a_track_that_has_ended():
    scene, frames = scene_of(line=MIDDLE, zone=BLOCK), Road(speed=1000).frames(10)

    def objects_after(count):
        (last,) = deque((scene.update(each, None) for each in islice(frames, count)), 1)
        gc.collect()
        return len(gc.get_objects()), last.detections.tracks.max()

    (before, first), (after, last) = objects_after(50), objects_after(500)
    assert last - first > 350 > after - before


@pytest.mark.parametrize("seed", range(5))
def test_the_filter_gives_the_librarys_boxes(seed):
    from trackers.core.bytetrack.tracklet import ByteTrackTracklet
    from trackers.utils.predict_timing import PredictTiming

    from vitexport.predict.kalman import BoxFilter

    random, box = np.random.default_rng(seed), np.array([10.0, 20, 110, 70])
    own, theirs = ByteTrackTracklet(box, BoxFilter), ByteTrackTracklet(box)
    for step in random.choice([0.3, 0.8, 1.2, 4], 60):  # At exactly 1 the library has other noise.
        timing, box = PredictTiming(step, step, frame_rate=1), box + 9 * step + random.normal(0, 3, 4)
        np.testing.assert_allclose(own.predict(timing), theirs.predict(timing))
        if random.random() < 0.8:
            own.update(box)
            theirs.update(box)
