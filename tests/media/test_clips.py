import weakref

import numpy as np
import pytest

from vitexport import InputError
from vitexport.media.clips import Views, Window, first_frame


def sliding(frames, length, hop):
    window = Window(length, hop)
    yield from filter(None, map(window.push, frames))
    yield from filter(None, [window.last()])


@pytest.mark.parametrize(
    ("count", "clips"),
    [
        (0, []),
        (1, [[0] * 32]),
        (5, [[0, 1, 2, 3, *[4] * 28]]),
        (31, [[*range(31), 30]]),
        (32, [[*range(32)]]),
        (33, [[*range(32)], [*range(1, 33)]]),
    ],
)
def test_short_videos_hold_their_last_frame_and_no_ending_is_lost(count, clips):
    assert list(sliding(range(count), 32, 16)) == clips


@pytest.mark.parametrize("seed", range(30))
def test_sliding_clips_are_slices_of_the_video(seed):
    length, hop, extra = np.random.default_rng(seed).integers(1, 12, 3).tolist()
    total = length + 3 * extra
    starts = [*range(0, total - length + 1, hop), *[total - length] * (hop <= length)]
    wanted = [list(range(start, start + length)) for start in sorted(set(starts))]
    assert list(sliding(range(total), length, hop)) == wanted


def test_only_one_clip_is_held():
    class Frame:
        def __init__(self):
            alive.add(self)

    alive = weakref.WeakSet()
    assert max(len(alive) for _ in sliding((Frame() for _ in range(1000)), 8, 2)) <= 10


def test_views_reach_both_ends():
    assert [first_frame(100, 8, 2, place) for place in (0, 0.5, 1)] == [0, 42, 85]
    assert first_frame(5, 8, 2, 1) == 0


def test_views_as_people_write_them():
    spellings = ("4x3", "4X3", " 4 x 3", "4\N{MULTIPLICATION SIGN}3", (4, 3))
    assert {Views.parse(each) for each in spellings} == {Views(4, 3)}
    assert Views.parse(4) == Views(4, 1)
    for bad in ("", "0", "4x0", "x3", "4x3x2", "-1", "2.5", "11x10", "9" * 5000):
        with pytest.raises(InputError, match="`views='4x3'`"):
            Views.parse(bad)
