"""Slow, idle and large clients take nothing from the others. scripts/benchmark has them at full size."""

import asyncio
import gc
import gzip
import io
import json
import select
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Event
from types import SimpleNamespace

import numpy as np
from PIL import Image, PngImagePlugin

from tests.support.client import Client, encoded, form, status_on, wait_until
from tests.support.drawing import blobs
from tests.support.loading import pipeline_of
from vitexport.serving.http import budget, connections, service, uploads

PNG = encoded(blobs(0))
LARGE = encoded(Image.new("L", (2500, 2500)))
"""Some 60 MB to decode."""
CLAIMED, QUEUED = "vitexport_claimed_bytes", "vitexport_queue_requests"


@contextmanager
def holding(monkeypatch, owner, name, applies=lambda *_: True):
    """Calls of that function wait until the block ends. It gives those that have come."""
    go, calls, original = Event(), [], getattr(owner, name)

    def held(*arguments):
        if applies(*arguments):
            calls.append(name)
            go.wait(30)
        return original(*arguments)

    monkeypatch.setattr(owner, name, held)
    try:
        yield calls
    finally:
        go.set()


def is_closed(own):
    with own, suppress(ConnectionError):
        while own.recv(1 << 20):
            pass
    return True


def trickle(own, piece):
    """Until the server answers or hangs up."""
    for _ in range(300):
        if select.select([own], [], [], 0.03)[0]:
            return own
        own.sendall(piece)
    raise AssertionError("The server is still waiting.")


def test_slow_uploads_hold_no_place_and_only_what_they_have_sent(serve, vit_bundle):
    client = serve(vit_bundle, max_queue=2)
    *leaving, finishing = *(client.begin(32_000_000, bytes(5000)) for _ in range(32)), client.begin(len(PNG))
    wait_until(lambda: client.metric(CLAIMED) == 32 * 5000)
    assert (client("/predict", PNG).status, client("/health").json["status"]) == (200, "ok")
    finishing.sendall(PNG)
    assert status_on(finishing) == 200
    for each in leaving:
        each.close()
    wait_until(lambda: client.metric('vitexport_requests_total{route="/predict",status="499"}') == 32)
    assert client.metric(CLAIMED) == 0


def test_headers_and_bodies_have_deadlines_that_a_trickle_does_not_extend(client, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.8)
    silent, answered = (
        client.connect(b"G"),
        client.connect(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"),
    )
    reply = b""
    while not reply.endswith(b"}"):
        reply += answered.recv(999)
    with ThreadPoolExecutor(4) as pool:
        headers = [pool.submit(trickle, each, b"G") for each in (client.connect(b"G"), answered)]
        body = pool.submit(trickle, client.begin(1000), b"1")
        steady = client.begin(900_000)
        for _ in range(60):
            time.sleep(0.02)
            steady.sendall(bytes(15_000))
    assert (status_on(body.result()), status_on(steady)) == (408, 400)
    assert all(map(is_closed, [silent, *(each.result() for each in headers)]))


def test_more_idle_connections_than_descriptors(vit_bundle):
    command = [sys.executable, "-m", "vitexport", "serve", vit_bundle.path, "--port", "0", "--json"]
    limited = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *command]
    with (
        subprocess.Popen(limited, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server,
        ExitStack() as stack,
    ):
        try:
            client = Client(json.loads(server.stdout.readline())["url"])
            idle = [stack.enter_context(client.connect(b"G")) for _ in range(220)]
            assert client("/predict", PNG).status == 200
            assert not select.select(idle[-1:], [], [], 0)[0], "it did not wait for them to time out"
            assert is_closed(idle[0]) and client.metric("process_open_fds") <= 200 - 90
        finally:
            server.terminate()
        assert b"Traceback" not in server.communicate(timeout=30)[1]


def test_a_full_queue_gets_503_and_health_says_so(serve, vit_bundle, monkeypatch):
    client = serve(vit_bundle, max_queue=2)
    with holding(monkeypatch, pipeline_of(client.server.model), "start"):
        waiting = [client.begin(len(PNG), PNG) for _ in range(2)]
        wait_until(lambda: client.server._service._inferring == client.metric(QUEUED) == 2)
        full, health = client("/predict", PNG), client("/health")
        assert (full.status, full.headers["Retry-After"], health.json["status"]) == (503, "1", "busy")
        monkeypatch.setattr(service, "STUCK_SECONDS", -100)
        assert "stopped answering" in client("/health").json["error"]
    assert list(map(status_on, waiting)) == [200, 200]
    monkeypatch.setattr(service, "_BUSY_SECONDS", 0)
    assert (client("/health").json["status"], client.metric(QUEUED)) == ("ok", 0)


def test_large_images_wait_for_memory_and_leave_some_for_a_small_one(serve, vit_bundle, monkeypatch):
    monkeypatch.setattr(budget, "WORK", 100_000_000)
    client = serve(vit_bundle, max_queue=8)
    with holding(monkeypatch, uploads, "_sample", lambda _, file: file.content == LARGE) as decoding:
        waiting = [client.begin(len(LARGE), LARGE) for _ in range(7)]
        wait_until(lambda: decoding and client.metric(QUEUED) == 7)
        assert 50e6 < client.metric(CLAIMED) < 100e6
        assert "no place for so large a request" in client("/predict", LARGE).json["error"]
        assert client("/predict", PNG).status == 200
        never = client("/predict", encoded(Image.new("1", (4000, 4000))))
        assert never.status == 400 and "a request may have 87 MB" in never.json["error"]
    assert list(map(status_on, waiting)) == [200] * 7
    wait_until(lambda: client.metric(CLAIMED) == 0)


def test_bodies_of_every_kind_take_turns_within_their_share(serve, vit_bundle, monkeypatch):
    monkeypatch.setattr(budget, "BODIES", 0)
    client, padded, used = serve(vit_bundle, max_body=1), PNG.ljust(990_000), []
    add = budget.Share._add
    monkeypatch.setattr(
        budget.Share, "_add", lambda *given: (add(*given), used.append(client.server._service.bodies.used))
    )
    requests = [(padded,), form(("a.png", padded)), (gzip.compress(padded), {"Content-Encoding": "gzip"})] * 4
    requests += [(iter([padded[:9], padded[9:]]),)]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert {each.status for each in pool.map(lambda each: client("/predict", *each), requests)} == {200}
    assert 980_000 <= max(used) <= 2_000_000


def test_a_stalled_upload_gives_way_when_memory_is_short(serve, vit_bundle, monkeypatch):
    for module, name, value in ((budget, "BODIES", 0), (budget, "_STALLED_SECONDS", 0.1)):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 100)
    client = serve(vit_bundle, max_body=1)
    stalled = client.begin(1_000_000, bytes(999_999))
    wait_until(lambda: client.metric(CLAIMED) > 990_000)
    assert client("/predict", PNG).status == 200 and client.metric(CLAIMED) > 990_000
    assert (client("/predict", PNG.ljust(990_000)).status, status_on(stalled)) == (200, 408)


def test_a_reply_is_counted_until_it_is_read_or_its_reader_is_dropped(serve, segmenter, monkeypatch):
    client, size = serve(segmenter), 20_000_000
    monkeypatch.setattr(client.server._service.task, "save", lambda _, file: file.write(bytes(size)))
    assert client("/predict?arrays=true", PNG).json["mask"] == "A" * (size * 4 // 3 + 1) + "="
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 1)
    deaf = client.begin(len(PNG), PNG, "/predict?arrays=true")
    wait_until(lambda: size < client.metric(CLAIMED) < size + 9999)
    wait_until(lambda: client.metric(CLAIMED) == 0)
    assert is_closed(deaf)


def test_a_failed_requests_pixels_do_not_wait_for_the_garbage_collector(client, monkeypatch):
    prepare, kept = uploads._sample, []

    def failing(*arguments):
        kept.append(weakref.ref(pixels := np.zeros(1)))
        kept.append(weakref.ref(arguments[1]))
        return prepare(*arguments), pixels

    monkeypatch.setattr(uploads, "_sample", failing)
    gc.disable()
    try:
        assert client("/predict", PNG[:900]).status == 400
        wait_until(lambda: [each() for each in kept] == [None, None])
    finally:
        gc.enable()


def test_large_bodies_begin_only_as_many_at_a_time_as_can_finish():
    async def begun():
        share, connection = budget.Share(1000), SimpleNamespace(lag=None)
        claims = [budget.Claim(share, connection) for _ in range(9)]
        tasks = [asyncio.create_task(claim.take(10, of=300)) for claim in claims]
        await asyncio.sleep(0)
        at_first, connection.lag = share.used, 0.5  # Those that fall behind hold only what they have sent.
        await asyncio.gather(*tasks)
        return at_first, share.used

    assert asyncio.run(begun()) == (30, 90)


def test_a_small_claim_does_not_queue_behind_a_chain_of_larger_ones():
    async def granted():
        share, connection = budget.Share(800), SimpleNamespace(lag=None)
        claims = {size: budget.Claim(share, connection) for size in (401, 400, 200, 100, 50, 25)}
        tasks = [asyncio.create_task(claim.take(size, of=size)) for size, claim in claims.items()]
        await asyncio.sleep(0)
        at_first = [claim.held for claim in claims.values()]
        for size in (401, 100):
            claims[size].hold(0)
        await asyncio.gather(*tasks)
        return at_first, share.used

    assert asyncio.run(granted()) == ([401, 0, 0, 100, 50, 25], 675)


def test_a_small_png_cannot_inflate_its_text_outside_the_budget(client):
    def with_text(megabytes):
        text, content = PngImagePlugin.PngInfo(), io.BytesIO()
        for index in range(megabytes):
            text.add_text(f"note {index}", "a" * 10**6, zip=True)
        Image.new("RGB", (8, 8)).save(content, "PNG", pnginfo=text)
        return client("/predict", content.getvalue())

    assert (with_text(3).status, with_text(6).status) == (200, 400)
