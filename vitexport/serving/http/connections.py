"""The server's connections: how many there may be, and how long each may keep it waiting.

uvicorn accepts without limit, and has a deadline only between one request and the next.
"""

import asyncio
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol  # It limits the headers' size, unlike httptools.

PATIENCE_SECONDS = 10.0
"""For a request's headers, and how far a body or a reply may fall behind `PACE`."""
PACE = 32_000
"""Bytes a second."""
_KEEP_ALIVE_SECONDS, _SECONDS_TO_FINISH = 75, 30
_GRACE_SECONDS, _GRACE_IN_A_REQUEST = 1.0, 3.0
"""A client may keep the server waiting for so long, however many others want its place."""
_MOST_CONNECTIONS, _ACCEPTED_AT_ONCE = 1000, 64
_HEADERS_READ, _BODY_READ = 1 << 14, 1 << 18
_PAUSE = 0.05


class TooSlow(Exception):
    """The client kept the server waiting for too long."""


class Connection(H11Protocol):
    """It knows how far its client is behind. A request finds it with `connection_of`."""

    def __init__(self, server: "HttpServer") -> None:
        super().__init__(server.config, server.server_state, {"connection": self})
        self._open, self._requests, self._is_resting = server.open, 0, False
        self._lag = 0.0
        self._since: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._waiting: anyio.CancelScope | None = None

    @property
    def lag(self) -> float | None:
        """In seconds. None while it is the server's turn."""
        return None if self._since is None else self._lag + monotonic() - self._since

    @property
    def overdue(self) -> float:
        """By how much its lag has passed its grace."""
        return (self.lag or 0) - (_GRACE_IN_A_REQUEST if self._requests else _GRACE_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._read_at_once(_HEADERS_READ)
        self._close_after(PATIENCE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if self._is_resting:
            self._close_after(PATIENCE_SECONDS)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self._close_after(None)
        super().connection_lost(exc)
        # They refer back to this, so their buffers would wait for the garbage collector.
        self.app_state.clear()
        vars(self).update(scope=None, cycle=None)

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._requests += 1  # A pipelined request may begin before the last one has returned.
        self._close_after(None)
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests and self in self._open:
                self._close_after(PATIENCE_SECONDS if self.transport.is_closing() else _KEEP_ALIVE_SECONDS)
                self._is_resting = True

    @contextmanager
    def waiting(self, *, for_a_body: bool) -> Iterator[None]:
        """For the client to send, or else to read. What it then has `moved` makes up for the time."""
        self._since = monotonic()
        self._read_at_once(_BODY_READ if for_a_body else _HEADERS_READ)
        try:
            with anyio.move_on_after(PATIENCE_SECONDS - self._lag) as scope:
                self._waiting = scope
                yield
        finally:
            self._lag, self._since, self._waiting = self.lag or 0, None, None
            self._read_at_once(_HEADERS_READ)
        if scope.cancelled_caught:
            self._lag = 0
            raise TooSlow

    def moved(self, size: int) -> None:
        self._lag = max(self._lag - size / PACE, 0)

    def stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def abort(self) -> None:
        """Closing would wait until the client had read what is buffered."""
        self._open.discard(self)
        self.transport.abort()

    def _read_at_once(self, size: int) -> None:
        """What a client sends unasked stays in memory. asyncio would read 256 kB of it on each connection."""
        vars(self.transport)["max_size"] = size

    def _close_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._lag, self._is_resting = 0, False
        self._since = None if seconds is None else monotonic()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self.abort)


def connection_of(scope: Scope) -> Connection:
    return scope["state"]["connection"]


class HttpServer(uvicorn.Server):
    """At its limit, the connection that is furthest behind makes way for a new one."""

    def __init__(self, app: ASGIApp, listener: socket.socket, *, spare: int) -> None:
        """So many file descriptors are left `spare`, beside those that are in use."""
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            loop="asyncio",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        super().__init__(config)
        self.app, self._listener, self._most = app, listener, _most_connections(spare)
        self.open: set[Connection] = set()
        self._slowest: list[Connection] = []
        self._connecting: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: Any = None) -> None:
        self._listener.setblocking(False)
        await super().startup([])
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: Any = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting, *self._connecting])
        await super().shutdown([self._listener])

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            for _ in range(_ACCEPTED_AT_ONCE):
                try:
                    accepted, _ = await loop.sock_accept(self._listener)
                except OSError:  # The client has left, or something else has used up the descriptors.
                    self._make_way()
                    await asyncio.sleep(_PAUSE)
                    continue
                try:
                    while len(self.open) >= self._most and not self._make_way():
                        await asyncio.sleep(_PAUSE)
                except asyncio.CancelledError:
                    accepted.close()
                    raise
                self.open.add(connection := Connection(self))
                self._connecting.add(task := loop.create_task(self._connect(connection, accepted)))
                task.add_done_callback(self._connecting.discard)
            await asyncio.sleep(0)

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:
            self.open.discard(connection)
            accepted.close()

    def _make_way(self) -> bool:
        if not self._slowest:
            self._slowest = sorted(self.open, key=lambda each: each.overdue)[-_ACCEPTED_AT_ONCE:]
        while self._slowest:
            if (connection := self._slowest.pop()) in self.open and connection.overdue > 0:
                connection.abort()
                return True
        return False

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = connection_of(scope)

        async def send_in_time(message: Message) -> None:
            try:
                with connection.waiting(for_a_body=False):
                    await send(message)
            except TooSlow:
                connection.abort()
                await asyncio.sleep(0)  # uvicorn then knows, and drops the rest.
            connection.moved(len(message.get("body", b"")))

        with connection.answering():
            await self.app(scope, receive, send_in_time)


def _most_connections(spare: int) -> int:
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed == resource.RLIM_INFINITY:
        return _MOST_CONNECTIONS
    in_use = sum(1 for _ in Path("/dev/fd").iterdir())
    return min(max(allowed - in_use - spare, allowed // 4), _MOST_CONNECTIONS)
