"""Server-sent events, from one thread to any client. A slow client loses its oldest, and delays nobody."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import anyio

_MOST_LISTENERS = 64
_BACKLOG = 256
_SENT_AT_ONCE = 8
"""Listeners share the lines that wait, but each has its own copy of those that are being sent."""
_HEARTBEAT_SECONDS = 15.0
"""Proxies close a connection that is silent."""


class _Listener:
    def __init__(self, topic: int | None, first: Sequence[str]) -> None:
        self.topic, self.lines, self.has_news = topic, deque(first, _BACKLOG), asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.has_news.set)


class Broadcast:
    def __init__(self) -> None:
        self._listeners: set[_Listener] = set()
        self._is_closed = False

    @property
    def is_heard(self) -> bool:
        return bool(self._listeners)

    @property
    def is_full(self) -> bool:
        return len(self._listeners) >= _MOST_LISTENERS

    def send(self, topic: int, line: str) -> None:
        for listener in self._listeners.copy():
            if listener.topic in (None, topic):
                listener.lines.append(line)
                listener.wake()

    async def listen(self, topic: int | None, first: Sequence[str]) -> AsyncIterator[str]:
        """To one topic, or with None to all."""
        self._listeners.add(listener := _Listener(topic, first))
        try:
            while not self._is_closed:
                listener.has_news.clear()
                lines = [listener.lines.popleft() for _ in range(min(len(listener.lines), _SENT_AT_ONCE))]
                yield "".join(f"data: {line}\n\n" for line in lines) or ":\n\n"
                with anyio.move_on_after(0 if listener.lines else _HEARTBEAT_SECONDS):
                    await listener.has_news.wait()
        finally:
            self._listeners.remove(listener)

    def close(self) -> None:
        self._is_closed = True
        for listener in self._listeners.copy():
            listener.wake()
