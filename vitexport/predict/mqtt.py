"""Events and counts, published to an MQTT broker. Whoever has a result only adds to a queue."""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from threading import Lock
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from vitexport.backends.runner import Closable
from vitexport.errors import InputError, first_line, opt, warn
from vitexport.extras import require
from vitexport.media.live.cameras import without_secrets
from vitexport.phrases import counted
from vitexport.predict.analytics import Analytics
from vitexport.results import plain
from vitexport.tasks.prediction import Counts, Prediction

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MOST_WAITING, _MOST_IN_FLIGHT = 10_000, 20
_KEEP_ALIVE, _SECONDS_TO_FINISH = 10, 5
_PAUSES = (1, 4)
"""The first and the longest, between two tries at connecting."""


class Publisher(Closable):
    """It connects again for as long as it is open. Where the queue is full, the oldest event is dropped."""

    def __init__(self, url: str) -> None:
        self.name, parts = _parse(url)
        self.dropped, self._prefix = 0, unquote(parts.path).strip("/") or "vitexport"
        self._status = f"{self._prefix}/status"
        self.on_drop: Callable[[], object] = lambda: None
        self._events, self._queuing = deque[tuple[str, str]](maxlen=_MOST_WAITING), Lock()
        self._counts: dict[int, tuple[str | None, Counts]] = {}
        self._retained, self._sent = {self._status: "online"}, dict[str, str]()
        self._in_flight, self._acknowledged = dict[int, str](), deque[int]()
        """By each message's id, its topic."""
        self._sending, self._is_due = Lock(), False
        self._is_closed, self._fault = False, ""

        paho = require("paho.mqtt.client", extra="mqtt")
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        if parts.username:
            client.username_pw_set(unquote(parts.username), parts.password and unquote(parts.password))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(self._status, "offline", qos=1, retain=True)
        client.reconnect_delay_set(*_PAUSES)
        client.on_connect, client.on_publish = self._connected, self._published
        # paho passes no reason, but calls this while it handles the error.
        client.on_connect_fail = lambda *_: self._failed(first_line(sys.exc_info()[1] or OSError()))
        client.on_disconnect = lambda *_: self._failed(self._fault or "the connection was lost")
        client.connect_async(parts.hostname, parts.port or _PORTS[parts.scheme], _KEEP_ALIVE)
        client.loop_start()

    @classmethod
    def open(cls, url: str | None, analytics: Analytics) -> "Publisher | None":
        if url is not None and not analytics.regions:
            raise InputError(f"{opt.mqtt} has no events to publish.", f"Add {opt.line} or {opt.zone}.")
        return None if url is None else cls(url)

    def is_up(self) -> bool:
        return bool(self._client.is_connected())

    def waiting(self) -> int:
        """The events that the broker has not yet acknowledged."""
        return len(self._events) + sum(each.endswith("/events") for each in self._in_flight.copy().values())

    def publish(self, prediction: Prediction) -> None:
        if self._is_closed:
            raise InputError(f"The connection to {self.name} is closed.", "Start another session.")
        if prediction.counts is None:
            return
        camera, counts = prediction.camera or 0, (prediction.source, prediction.counts)
        if not prediction.events and counts == self._counts.get(camera):
            return
        about = {name: prediction.rounded(name) for name in ("source", "camera", "time", "timestamp")}
        for event in prediction.events or ():
            self._enqueue(f"{self._prefix}/{camera}/events", _as_json(event.to_dict() | about))
        self._counts[camera] = counts
        self._retained[f"{self._prefix}/{camera}/counts"] = _as_json({"counts": prediction.counts} | about)
        self._send()

    def close(self) -> None:
        if loss := self.finish():
            warn(loss)

    def finish(self) -> str | None:
        """It waits a little for the broker, disconnects, and says what was lost."""
        if self._is_closed:
            return None
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        counts = {topic: each for topic, each in self._retained.items() if topic != self._status}
        self._retained = counts | {self._status: "offline"}  # Last, so that it is sent after them.
        self._send()
        while self._is_behind() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._is_closed = True
        self._client.disconnect()
        self._client.loop_stop()
        self.dropped += self.waiting()
        if not (self.dropped or self._pending() - {self._status}):
            return None
        lost = counted(self.dropped, "event") if self.dropped else "The last counts"
        return f"{lost} did not reach {self.name}: {self._fault or 'it was too slow'}."

    def _enqueue(self, topic: str, payload: str) -> None:
        with self._queuing:
            is_full = len(self._events) == self._events.maxlen
            self._events.append((topic, payload))
        if is_full:
            self.dropped += 1
            self.on_drop()
            if self.dropped == 1:
                warn(f"{_MOST_WAITING:,} events wait for {self.name}, so the oldest are being dropped.")

    def _pending(self) -> set[str]:
        """The topics that have a message which the broker has not acknowledged."""
        unsent = {topic for topic, _ in self._retained.copy().items() - self._sent.copy().items()}
        return unsent | {*self._in_flight.copy().values()}

    def _is_behind(self) -> bool:
        """A broker that is away is not waited for only to be told that we are too."""
        needless = {self._status} if self._fault else set()
        return bool(self._events or self._pending() - needless)

    def _send(self) -> None:
        """No thread waits here: one that finds another at it leaves its own work to that one."""
        if self._in_flight and not self._acknowledged:
            return  # The next acknowledgement will, so nothing overtakes what paho sends again after a break.
        self._is_due = True
        while self._is_due and not self._is_closed and self._sending.acquire(blocking=False):
            try:
                self._is_due = False
                self._hand_over()
            finally:
                self._sending.release()

    def _hand_over(self) -> None:
        """paho only queues them. It gets a few at a time, since it holds a lock while it sends them again."""
        while self._acknowledged:
            self._in_flight.pop(self._acknowledged.popleft(), None)
        while self.is_up() and len(self._in_flight) < _MOST_IN_FLIGHT:
            sent = self._sent
            changed = (each for each in self._retained.copy().items() if each not in sent.items())
            if self._events:
                with self._queuing:
                    event = self._events.popleft()
                self._in_flight[self._client.publish(*event, qos=1).mid] = event[0]
            elif message := next(changed, None):
                self._in_flight[self._client.publish(*message, qos=1, retain=True).mid] = message[0]
                sent.update([message])
            else:
                break

    def _connected(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            self._failed(f"it says {str(reason)!r}")
            return
        if self._fault:
            warn(f"Publishing to {self.name} again, since {time.strftime('%X')}.")
        self._fault, self._sent = "", {}  # A broker that has restarted may have forgotten what it retained.
        self._send()

    def _published(self, client: Any, data: Any, mid: int, *_: Any) -> None:
        self._acknowledged.append(mid)
        self._send()

    def _failed(self, why: str) -> None:
        if self._is_closed:
            return
        if not self._fault:
            warn(f"Cannot publish to {self.name} since {time.strftime('%X')}: {why}. Trying again.")
        self._fault = why


def publishing(
    predictions: Generator[Prediction, None, None], url: str | None, analytics: Analytics, *, is_live: bool
) -> Generator[Prediction, None, None]:
    """Files can be run again, so for them a loss is an error, which follows the last result."""
    if not (publisher := Publisher.open(url, analytics)):
        return (yield from predictions)
    with publisher, closing(predictions):
        for each in predictions:
            publisher.publish(each)
            yield each
        if not is_live and (loss := publisher.finish()):
            fix = "Check the broker, its address and its password, and run it again."
            yield Prediction(publisher.name, [], error=f"{loss} {fix}")


def _parse(url: str) -> tuple[str, SplitResult]:
    """The name to show, and the address."""
    if re.search("@.*/.*@", url):  # A wrong reading would send the password to another host.
        raise InputError(
            f"The address for {opt.mqtt} has several @, so either could come before its host.",
            "Write an @ in the password or the topic as %40.",
        )
    name, _, address = without_secrets(url)
    with suppress(ValueError):  # From the port, or from text that cannot be sent.
        parts = urlsplit(address)
        has_host = parts.scheme in _PORTS and (parts.hostname or "").encode("idna") and parts.port != 0
        if has_host and not re.search(rb"[?#]", address.encode()) and not {*"+#\0"} & {*unquote(parts.path)}:
            return name, parts
    raise InputError(
        f"{opt.mqtt} is not a broker's address.",
        "Write mqtt://HOST:PORT/TOPIC, or mqtts:// for TLS, with any USER:PASSWORD@ before the host. "
        "The topic cannot have + or #.",
    )


def _as_json(content: object) -> str:
    return json.dumps(plain(content))
