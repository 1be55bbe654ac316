"""Events and counts, published to an MQTT broker. Whoever has a result only adds to a queue."""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from threading import Event, Lock, Thread
from typing import Any
from urllib.parse import unquote, urlsplit

from vitexport.backends.runner import Closable
from vitexport.errors import InputError, MachineError, first_line, opt, warn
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
        self.name, _, address = without_secrets(url)
        try:
            parts = urlsplit(address)
            host, port, prefix = parts.hostname, parts.port or _PORTS[parts.scheme], unquote(parts.path)
            is_wrong = parts.scheme not in _PORTS or parts.query or "#" in address or {*"+#\0"} & {*prefix}
            (host or "").encode("idna"), f"{prefix}{parts.netloc}".encode()
        except (KeyError, ValueError):
            is_wrong = True
        if is_wrong or not host:
            raise InputError(
                f"{opt.mqtt} is not a broker's address.",
                "Write mqtt://USER:PASSWORD@HOST:PORT/TOPIC, or mqtts:// for TLS. Only the host is needed, "
                "and the topic has no + or #.",
            )
        self.dropped, self._prefix = 0, prefix.strip("/") or "vitexport"
        self.on_drop: Callable[[], object] = lambda: None
        self._events, self._queuing = deque[tuple[str, str]](maxlen=_MOST_WAITING), Lock()
        self._counts: dict[int, Counts] = {}
        self._retained, self._sent = {f"{self._prefix}/status": "online"}, dict[str, str]()
        self._in_flight, self._acknowledged = dict[int, bool](), deque[int]()
        """By each message's id, whether it is an event."""
        self._woken, self._is_closed, self._fault = Event(), False, ""

        paho = require("paho.mqtt.client", extra="mqtt")
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        if parts.username:
            client.username_pw_set(unquote(parts.username), parts.password and unquote(parts.password))
        if parts.scheme == "mqtts":
            client.tls_set()
        client.will_set(f"{self._prefix}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(*_PAUSES)
        client.on_connect, client.on_publish = self._connected, self._published
        # paho passes no reason, but calls this while it handles the error.
        client.on_connect_fail = lambda *_: self._failed(first_line(sys.exc_info()[1] or OSError()))
        client.on_disconnect = lambda *_: self._failed(self._fault or "the connection was lost")
        client.connect_async(host, port, _KEEP_ALIVE)
        client.loop_start()
        self._sender = Thread(target=self._send, daemon=True)
        self._sender.start()

    @classmethod
    def open(cls, url: str | None, analytics: Analytics) -> "Publisher | None":
        if url is not None and not analytics.regions:
            raise InputError(f"{opt.mqtt} has no events to publish.", f"Add {opt.line} or {opt.zone}.")
        return None if url is None else cls(url)

    def is_up(self) -> bool:
        return bool(self._client.is_connected())

    def waiting(self) -> int:
        """The events that the broker has not yet acknowledged."""
        return len(self._events) + sum(self._in_flight.copy().values())

    def publish(self, prediction: Prediction) -> None:
        camera = prediction.camera or 0
        if prediction.counts is None or (
            not prediction.events and prediction.counts == self._counts.get(camera)
        ):
            return
        about = {name: prediction.rounded(name) for name in ("source", "camera", "time", "timestamp")}
        for event in prediction.events or ():
            self._enqueue(f"{self._prefix}/{camera}/events", _as_json(event.to_dict() | about))
        self._counts[camera] = prediction.counts
        self._retained[f"{self._prefix}/{camera}/counts"] = _as_json({"counts": prediction.counts} | about)
        self._woken.set()

    def close(self) -> None:
        if loss := self.finish():
            warn(loss)

    def finish(self) -> str | None:
        """It waits a little for the broker, disconnects, and says what was lost."""
        if self._is_closed:
            return None
        self._retained[f"{self._prefix}/status"], deadline = "offline", time.monotonic() + _SECONDS_TO_FINISH
        self._woken.set()
        while self._is_behind() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._is_closed = True
        self._woken.set()
        self._sender.join()
        self._client.disconnect()
        self._client.loop_stop()
        self.dropped += self.waiting()
        why = self._fault or "it was too slow"
        return f"{counted(self.dropped, 'event')} did not reach {self.name}: {why}." if self.dropped else None

    def _enqueue(self, topic: str, payload: str) -> None:
        with self._queuing:
            is_full = len(self._events) == self._events.maxlen
            self._events.append((topic, payload))
        if is_full:
            self.dropped += 1
            self.on_drop()
            if self.dropped == 1:
                warn(f"{_MOST_WAITING:,} events wait for {self.name}, so the oldest are being dropped.")

    def _is_behind(self) -> bool:
        has_more = bool(self._in_flight) or self._retained != self._sent
        return bool(self.waiting()) or (has_more and (self.is_up() or not self._fault))

    def _send(self) -> None:
        """paho gets only a few at a time, since it holds a lock while it sends them again after a break."""
        while self._woken.wait() and not self._is_closed:
            self._woken.clear()
            while self._acknowledged:
                self._in_flight.pop(self._acknowledged.popleft(), None)
            while self.is_up() and len(self._in_flight) < _MOST_IN_FLIGHT:
                sent = self._sent
                changed = (each for each in self._retained.copy().items() if each not in sent.items())
                if self._events:
                    with self._queuing:
                        event = self._events.popleft()
                    self._in_flight[self._client.publish(*event, qos=1).mid] = True
                elif message := next(changed, None):
                    self._in_flight[self._client.publish(*message, qos=1, retain=True).mid] = False
                    sent.update([message])
                else:
                    break

    def _connected(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            return self._failed(f"it says {str(reason)!r}")
        self._fault, self._sent = "", {}  # A broker that has restarted may have forgotten what it retained.
        return self._woken.set()

    def _published(self, client: Any, data: Any, mid: int, *_: Any) -> None:
        self._acknowledged.append(mid)
        self._woken.set()

    def _failed(self, why: str) -> None:
        if not (self._fault or self._is_closed):
            warn(f"Cannot publish to {self.name}: {why}. Events wait while it is tried again.")
        self._fault = self._fault if self._is_closed else why


def publishing(
    predictions: Generator[Prediction, None, None], url: str | None, analytics: Analytics, *, is_live: bool
) -> Generator[Prediction, None, None]:
    """Files can be run again, so for them a lost event is an error."""
    if not (publisher := Publisher.open(url, analytics)):
        return (yield from predictions)
    with publisher, closing(predictions):
        for each in predictions:
            publisher.publish(each)
            yield each
        if not is_live and (loss := publisher.finish()):
            raise MachineError(loss, "Check the broker and its address, and run it again.")


def _as_json(content: object) -> str:
    return json.dumps(plain(content))
