"""The memory of all the requests under way. Each claims what it will need, and waits until there is room.

It is in two shares, since a request keeps its body while it waits for room to decode it. Only the event loop
uses them.
"""

import asyncio
import ctypes
import platform
import traceback
from itertools import takewhile
from time import monotonic

import anyio
from starlette.exceptions import HTTPException

from vitexport.serving.http.connections import Connection

BODIES, WORK = 100_000_000, 780_000_000
"""In bytes. What is left of a gigabyte is for the connections' buffers."""
SECONDS_TO_WAIT = 30.0
_SMALLER, _LEFT_FREE = 4, 8
"""A claim leaves free a quarter of its size, up to an eighth of the share, for the small ones."""
_STALLED_SECONDS, _PROMPT_SECONDS = 1.0, 3.0
_MOST_WAITING = 64
_PAUSE = 0.1
_IN_USE = "The memory for requests is in use."
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK = 4 << 20


class Busy(HTTPException):
    def __init__(self, reason: str) -> None:
        super().__init__(503, f"{reason} Try again shortly.", {"Retry-After": "1"})


class Share:
    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self.largest = size - size // _LEFT_FREE
        """That one claim can be."""
        self._holders: set[Claim] = set()
        self._waiting: dict[Claim, int] = {}
        """In the order of their asking, with the amount that each asks for."""

    async def take(self, claim: "Claim", amount: int) -> None:
        """Only once there is room for the rest of the claim, so that some claim can always be finished."""
        if self._may_take(claim):
            self._add(claim, amount)
            return
        if len(self._waiting) >= _MOST_WAITING:
            raise Busy(_IN_USE)
        self._waiting[claim] = amount
        claim.granted.clear()
        try:
            while claim in self._waiting:
                if claim.waited > SECONDS_TO_WAIT:
                    raise Busy(_IN_USE)
                self._make_room(claim)
                if claim is next(iter(self._waiting)):  # What is expected lapses with time.
                    self._grant()
                started = monotonic()
                with anyio.move_on_after(_PAUSE):
                    await claim.granted.wait()
                claim.waited += monotonic() - started
        finally:
            self._waiting.pop(claim, None)

    def hold(self, claim: "Claim", amount: int) -> None:
        """What it has from now on. It never waits."""
        self._add(claim, amount - claim.held)
        claim.most = amount
        self._grant()

    def _grant(self) -> None:
        for claim in filter(self._may_take, list(self._waiting)):
            self._add(claim, self._waiting.pop(claim))
            claim.granted.set()

    def _add(self, claim: "Claim", amount: int) -> None:
        self.used += amount
        claim.since = claim.since if claim.held and amount > 0 else monotonic()
        claim.held += amount
        (self._holders.add if claim.held else self._holders.discard)(claim)

    def _may_take(self, claim: "Claim") -> bool:
        """One that has not begun lets those go first that lack room, came earlier and are not much larger."""
        if (lacking := self._lacking(claim)) > 0 or claim.held:
            return lacking <= 0
        earlier = takewhile(lambda each: each is not claim, self._waiting)
        if any(each.most <= 2 * claim.most and self._lacking(each) > 0 for each in earlier):
            return False
        # Or dozens of large bodies would each arrive in part, and leave room for only one to finish.
        is_large = claim.most > self.size // _LEFT_FREE
        return not is_large or lacking + sum(each.expected for each in self._holders) <= 0

    def _lacking(self, claim: "Claim") -> int:
        lacking = self.used + claim.most - claim.held - self.size
        left_free = min(claim.most // _SMALLER, self.size // _LEFT_FREE)
        if lacking + left_free > 0:  # The small ones may be using what is left for them.
            left_free -= sum(each.held for each in self._holders if _SMALLER * each.most <= claim.most)
        return lacking + max(left_free, 0)

    def _make_room(self, claim: "Claim") -> None:
        """At the cost of transfers that have stalled, and of far larger ones that have had their time."""

        def gives_way(other: Claim) -> bool:
            if (lag := other.connection.lag) is None:
                return False
            is_larger = other.held > _SMALLER * claim.most
            return max(lag, is_larger * (monotonic() - other.since)) >= _STALLED_SECONDS

        others = sorted(filter(gives_way, self._holders), key=lambda each: each.held)
        lacking = self._lacking(claim)
        if sum(each.held for each in others) >= lacking:
            while lacking > 0:
                lacking -= others[-1].held
                others.pop().connection.stop_waiting()


class Claim:
    """One request's part of a share."""

    def __init__(self, share: Share, connection: Connection) -> None:
        self._share, self.connection = share, connection
        self.held = self.most = 0
        self.since, self.waited, self.granted = monotonic(), 0.0, asyncio.Event()

    @property
    def expected(self) -> int:
        """What it is about to take: the rest, if it has only just begun and its client keeps up."""
        is_prompt = monotonic() - self.since < _PROMPT_SECONDS and (self.connection.lag or 0) < _PAUSE
        return (self.most - self.held) * is_prompt

    async def take(self, amount: int, *, of: int) -> None:
        """More, `of` the most that it will come to."""
        self.most = of
        await self._share.take(self, amount)

    def hold(self, amount: int) -> None:
        self._share.hold(self, amount)


def map_large_blocks() -> None:
    """By default glibc learns to keep blocks of up to 32 MB, and keeps them in each thread's own arena."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK)


def trim_heap() -> None:
    """So that what a request has freed leaves the process."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def forget_locals(error: BaseException | None) -> None:
    """An error's traceback would keep a request's pixels until the garbage collector came by."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
