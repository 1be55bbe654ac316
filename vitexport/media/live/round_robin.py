"""Several live sources, served in turn. One that is fast, slow or dead takes nothing from the others."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Generic, TypeVar

from vitexport.errors import InputError, VitexportError
from vitexport.media.live.feed import Feed
from vitexport.threads import join_within

T = TypeVar("T")

_PAUSE = 0.1
"""Between two looks at whether to stop."""
_SECONDS_TO_FINISH, _SECONDS_FOR_A_FRAME = 3, 0.3


@dataclass(frozen=True)
class Taken(Generic[T]):
    feed: int
    item: T
    dropped: int
    """Since that feed's last item."""


@dataclass(frozen=True)
class Outage:
    """It is given once, and not again until that feed has recovered."""

    feed: int
    error: VitexportError


def follow(
    feeds: Sequence[Feed[T]], batch: int, stop: Event, *, for_ever: bool = False
) -> Generator[list[Taken[T]] | Outage, None, None]:
    """A batch of the newest items whenever one is asked for, until each feed has ended or is down."""
    changed, turns, reported = Event(), list(range(len(feeds))), set[int]()
    keeps_trying = for_ever or len(feeds) > 1
    threads = [feed.start(changed, keeps_trying=keeps_trying, restarts=for_ever) for feed in feeds]
    try:
        while not stop.is_set():
            changed.clear()
            if taken := _take(feeds, turns, batch):
                reported -= {each.feed for each in taken}
                yield taken
            # Asked first: a feed that ends between the two questions must still have its error seen.
            ended = [feed.has_ended for feed in feeds]
            failures = [feed.failure() for feed in feeds]
            for index, error in enumerate(failures):
                if error and not (for_ever or isinstance(error, InputError)):
                    raise error
                if error and index not in reported:
                    reported.add(index)
                    yield Outage(index, error)
            if not for_ever and all(map(any, zip(ended, failures, strict=True))):
                return
            if not taken:
                changed.wait(_PAUSE)
    finally:
        for feed in feeds:
            feed.stop()
        with_children = (thread for feed, thread in zip(feeds, threads, strict=True) if feed.has_child)
        join_within(with_children, _SECONDS_TO_FINISH)
        # FFmpeg's read of a stalled camera cannot be interrupted, and ends by itself.
        join_within(threads, _SECONDS_FOR_A_FRAME)


def _take(feeds: Sequence[Feed[T]], turns: list[int], batch: int) -> list[Taken[T]]:
    """A feed that is served goes to the back of `turns`."""
    taken: list[Taken[T]] = []
    for index in list(turns):
        if len(taken) + feeds[index].batch > batch:
            break
        items, dropped = feeds[index].take()
        taken += [Taken(index, item, 0 if at else dropped) for at, item in enumerate(items)]
        if items:
            turns.remove(index)
            turns.append(index)
    return taken
