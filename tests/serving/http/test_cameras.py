"""The server's cameras, as events and figures."""

import asyncio
import io
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.support.cameras import PASSWORD, RtspCamera, need_gstreamer
from tests.support.client import PATTERN, events, wait_until
from tests.support.loading import pipeline_of
from vitexport import Prediction
from vitexport.predict import live
from vitexport.predict.live import CameraStats
from vitexport.serving.http.cameras import Broadcast


@pytest.fixture(autouse=True)
def _gstreamer():
    need_gstreamer()


def test_events_and_a_camera_that_is_off_at_first(serve, vit_bundle):
    with closing(RtspCamera()) as camera:
        camera.close()
        client = serve(vit_bundle, camera.url, PATTERN, top=2)
        wait_until(lambda: client("/health").json["cameras_up"] == 1)
        wait_until(lambda: "error" in client("/status").json["cameras"][0])
        assert (client("/health").json["status"], client("/cameras/0/frame").status) == ("degraded", 503)
        with client.open("/events?camera=0") as own:
            lines = events(own)
            down = next(lines)
            camera.start()
            up = next(lines)
        assert "refused" in down["error"] and down["source"] == up["source"] == camera.url.replace(
            PASSWORD, "***"
        )
        assert len(up["top"]) == 2 and up["timestamp"] > 0 < up["latency_ms"]
        shown = [client(path).content for path in ("/", "/status", "/metrics", "/health")]
        assert b"w0rd" not in b"".join(shown) + str(down).encode() and b"admin:***" in shown[2]
        assert Image.open(io.BytesIO(client("/cameras/1/frame").content)).size == (480, 360)
        assert [client(path).status for path in ("/events?camera=2", "/cameras/-1/frame")] == [404, 404]
        with client.open("/events") as own:
            assert own.headers["Content-Type"].startswith("text/event-stream")
            for index in range(2):
                assert any(each["camera"] == index for each in islice(events(own), 1000))
            client.server.close()
            own.read()  # A stream that was cut, and not ended, would raise.


def test_a_frame_that_gives_nan_is_an_error_and_the_next_is_not(serve, vit_bundle):
    client = serve(vit_bundle, PATTERN)
    (runner,) = pipeline_of(client.server.model).runners
    with client.open("/events") as own:
        runner.infer = lambda feeds: {"logits": np.full((1, 10), np.nan)}
        assert "NaN" in next(each["error"] for each in events(own) if "error" in each)
        del runner.infer
        assert any("top" in each for each in events(own))


def test_a_slow_listener_keeps_only_the_newest():
    async def listen():
        broadcast = Broadcast()
        lines = broadcast.listen(1, ["first"])
        assert await anext(lines) == "data: first\n\n"
        for number in range(2000):
            broadcast.send(number % 2, str(number))
        numbers = []
        while "1999" not in numbers:
            numbers += (await anext(lines)).split()[1::2]
        await lines.aclose()
        return numbers, bool(broadcast.listeners)

    assert asyncio.run(listen()) == ([str(each) for each in range(2001 - 512, 2000, 2)], False)


def test_the_rate_is_true_however_far_apart_the_results_are(monkeypatch):
    clock, stats = SimpleNamespace(now=100.0), CameraStats("door")
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def after(seconds, **result):
        clock.now += seconds
        if result:
            stats.add(Prediction("door", [], **result))
        return stats.recent()

    assert (after(0), after(1, latency_ms=30), after(7.9)) == ((0, None), (0, 30), (0, 30))
    for _ in range(3):
        after(0.1, latency_ms=30)
        assert [after(seconds) for seconds in (0.5, 5, 2.4)] == [pytest.approx((1 / 8, 30))] * 3
    assert after(16.1)[0] == pytest.approx(1 / 24), "while the next is overdue"
    assert after(1, error="It is off.") == (0, None)
    assert [after(0.1, latency_ms=20) for _ in range(3)][-1] == pytest.approx((10, 20))
