"""Taking turns, with a fake model and fake cameras."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.client import wait_until
from vitexport import InputError, MachineError
from vitexport.media.sources import Reader
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.predict.live import follow
from vitexport.predict.run import Run
from vitexport.predict.scheduler import Requests, Sample, Scheduler

READER = Reader([make_preprocessing((2, 4), None, "bilinear", HALF, HALF)])


class FakePipeline:
    """It negates numbers, fails on 13, and notes when each batch starts and is waited for."""

    def __init__(self, batch, on_gpu=True):
        self.input, self.spec = SimpleNamespace(batches=range(1, batch + 1)), SimpleNamespace(on_gpu=on_gpu)
        self.overlaps, self.log = on_gpu, []

    def new_state(self):
        return None

    def start(self, batch):
        if 13 in batch:
            raise MachineError("Unlucky.", "Try 14.")
        self.log.append(batch.tolist())
        return lambda: self.log.append("waited") or {"negated": -batch}


class FakeFeed:
    batch, has_ended, has_child, error, name = 1, False, False, None, "camera"

    def __init__(self, is_ready=lambda: True):
        self._is_ready, self._is_waiting, self.latest = is_ready, is_ready(), self

    def __bool__(self):
        return self._is_waiting

    def start(self, changed, **_):
        self._changed = changed
        (thread := Thread()).start()
        return thread

    def stop(self):
        self.has_ended = True

    def take(self):
        return [lambda dropped: self], 0

    def failure(self):
        """It is asked after each turn."""
        self._changed.set()
        self._is_waiting = not self.error and self._is_ready()
        return self.error


def samples(pipeline, *numbers):
    return [Sample(pipeline, np.array(number)) for number in numbers]


def outputs(done):
    return [each.output.result(0)["negated"] for each in done]


def run_of(batch):
    return Run(Scheduler(FakePipeline(batch)), READER, {}, None)


@pytest.mark.parametrize(
    ("has_more", "log"), [(True, [[1], [2], "waited", "waited"]), (False, [[1], "waited", [2], "waited"])]
)
def test_only_a_backlog_is_uploaded_early_and_an_error_comes_after_it(has_more, log):
    def turns():
        yield from (partial(samples, runner, number) for number in (1, 2))
        raise InputError("Bad.", "Mend it.")

    done = Scheduler(runner := FakePipeline(1)).run(turns(), lambda: has_more)
    assert (outputs(islice(done, 2)), runner.log) == ([-1, -2], log)
    with pytest.raises(InputError):
        next(done)


def test_each_size_has_its_own_batch_and_its_own_failure():
    wide, tall = FakePipeline(4), FakePipeline(4)
    mixed = [*samples(wide, 1), *samples(tall, 2), *samples(wide, 3)]
    *done, failed = Scheduler(wide).run([mixed.copy, lambda: samples(tall, 4) + samples(wide, 13)])
    assert (outputs(done), wide.log[0], tall.log[0]) == ([-1, -2, -3, -4], [1, 3], [2])
    assert isinstance(failed.output.exception(0), MachineError)


def test_a_gpu_is_had_in_the_order_of_asking_and_a_batch_is_taken_only_then():
    scheduler, taken, go = Scheduler(pipeline := FakePipeline(1)), [], Event()

    def take(number):
        taken.append(number)
        go.wait(30)
        return samples(pipeline, number)

    with ThreadPoolExecutor(3) as pool:
        for number in range(3):
            pool.submit(list, scheduler.run([partial(take, number)] * 2))
            wait_until(lambda number=number: taken and len(scheduler._line) > number)
        assert taken == [0]
        go.set()
    assert taken[:3] == [0, 1, 2] and len(taken) == 6


@pytest.mark.parametrize(("on_gpu", "batches"), [(False, [1, 2, *[1] * 11]), (True, [4, 2, 4, 4])])
def test_lone_samples_do_not_wait_for_every_callers_batch(on_gpu, batches):
    scheduler = Scheduler(pipeline := FakePipeline(4, on_gpu))
    sizes, go, sent = [], Event(), samples(pipeline, *range(20, 34))
    requests = Requests(scheduler, lambda size: (sizes.append(size), go.wait(30)))
    for start, end in ((0, 4), (4, 8), (8, 12), (12, 13), (13, 14)):
        requests.submit(sent[start:end])
        wait_until(lambda: sizes)
    go.set()
    requests.close()
    assert sizes == batches and outputs(sent) == [-each.input for each in sent]


@pytest.mark.parametrize("seed", range(12))
def test_cameras_that_always_have_a_frame_are_served_equally(seed):
    chance = random.Random(seed)
    busy, batch = chance.randint(1, 6), chance.randint(1, 4)
    feeds = [FakeFeed() for _ in range(busy)] + [FakeFeed(lambda: chance.random() < 0.2), FakeFeed(bool)]
    served = Counter()
    for take in islice(follow(feeds, run_of(batch), Event()), 200):
        taken = take()
        assert min(busy, batch) <= len(set(taken)) == len(taken) <= batch
        served.update(taken)
        counts = [served[feed] for feed in feeds[:busy]]
        assert max(counts) - min(counts) <= 1
    assert served[feeds[busy]] > 0 and all(each.has_ended for each in feeds)


def test_an_outage_is_told_once_and_the_run_ends_when_all_are_down():
    def outages(turns):
        found = (each.prediction for take in turns for each in take() if isinstance(each, Sample))
        return [(each.camera, each.error) for each in found]

    first, second, error = FakeFeed(), FakeFeed(), InputError("Off.", "Turn it on.")
    turns = follow([first, second], run_of(2), Event())
    for state, count in ((error, 1), (None, 0), (error, 1)):
        first.error = state
        assert outages(islice(turns, 5)) == [(0, str(error))] * count
    second.error = error
    assert outages(turns) == [(1, str(error))]
