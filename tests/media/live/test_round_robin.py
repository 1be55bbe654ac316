"""Taking turns, with fake feeds."""

import random
from collections import Counter
from itertools import islice
from threading import Event, Thread

import pytest

from vitexport import InputError
from vitexport.media.live.round_robin import Outage, follow


class FakeFeed:
    batch, has_ended, has_child, error = 1, False, False, None

    def __init__(self, is_ready=lambda: True):
        self._is_ready = is_ready

    def start(self, changed, **_):
        self._changed = changed
        (thread := Thread()).start()
        return thread

    def stop(self):
        self.has_ended = True

    def take(self):
        self._changed.set()
        return (["frame"], 0) if not self.error and self._is_ready() else ([], 0)

    def failure(self):
        return self.error


@pytest.mark.parametrize("seed", range(12))
def test_those_that_always_have_a_frame_are_served_equally(seed):
    chance = random.Random(seed)
    busy, batch = chance.randint(1, 6), chance.randint(1, 4)
    feeds = [FakeFeed() for _ in range(busy)] + [FakeFeed(lambda: chance.random() < 0.2), FakeFeed(bool)]
    served = Counter()
    for taken in islice(follow(feeds, batch, Event()), 200):
        assert min(busy, batch) <= len({each.feed for each in taken}) == len(taken) <= batch
        served.update(each.feed for each in taken)
        counts = [served[index] for index in range(busy)]
        assert max(counts) - min(counts) <= 1
    assert served[busy] > 0 and all(each.has_ended for each in feeds)


def test_an_outage_is_told_once_and_the_run_ends_when_all_are_down():
    first, second, error = FakeFeed(), FakeFeed(), InputError("Off.", "Turn it on.")
    run = follow([first, second], 2, Event())
    for state, outages in ((error, 1), (None, 0), (error, 1)):
        first.error = state
        assert [each for each in islice(run, 5) if isinstance(each, Outage)] == [Outage(0, error)] * outages
    second.error = error
    assert list(run) == [Outage(1, error)]
