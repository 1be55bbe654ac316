"""The server's cameras, as events and on the page in a real Chromium."""

import asyncio
import base64
import io
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import PHONE, chromium
from tests.support.cameras import PASSWORD, RtspCamera, need_gstreamer
from tests.support.client import encoded, events, wait_until
from tests.support.drawing import blobs
from vitexport.serving.http.events import Broadcast

PATTERN = "gst:videotestsrc is-live=true pattern=ball ! video/x-raw,width=160,height=120,framerate=10/1"
TOKEN = "0123456789abcdef"
HOSTILE = "<img src=x onerror=alert(1)>"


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
    runner = client.server._service.model._runner
    with client.open("/events") as own:
        runner._infer = lambda batch: np.full((1, 10), np.nan)
        assert "NaN" in next(each["error"] for each in events(own) if "error" in each)
        del runner._infer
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
        return numbers, broadcast.is_heard

    assert asyncio.run(listen()) == ([str(each) for each in range(2001 - 512, 2000, 2)], False)


def test_the_page_on_a_phone(serve, bundle, monkeypatch):
    labels = tuple(f"{HOSTILE}{index}" for index in range(10))
    (bundle.path / "bundle.json").write_text(
        bundle.manifest.model_copy(update={"labels": labels}).model_dump_json()
    )
    monkeypatch.setenv("VITEXPORT_TOKEN", TOKEN)
    client, faults = serve(bundle.path, PATTERN, "gst:nvabsent", token=TOKEN), []
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        page = browser.new_page(viewport=PHONE, is_mobile=True, has_touch=True)
        page.on("request", lambda each: client.url in each.url or faults.append(each.url))
        page.on("console", lambda each: "Content Security Policy" in each.text and faults.append(each.text))
        for kind in ("pageerror", "dialog"):
            page.on(kind, lambda event: faults.append(event))
        page.goto(client.url)
        for token, trouble in (("wrong", "That token is wrong."), (TOKEN, "")):
            page.fill("#token", token)
            page.tap("button")
            expect(page.locator("#trouble")).to_have_text(trouble)

        live, absent = (page.locator("#cameras figure").nth(index) for index in range(2))
        for text in ("fps", "ms latency", HOSTILE):
            expect(live).to_contain_text(text)
        expect(absent).to_contain_text("has no element nvabsent")
        expect(live.locator("img")).to_have_js_property("naturalWidth", 480)
        expect(live.locator("img")).not_to_have_attribute("src", live.locator("img").get_attribute("src"))

        image = encoded(blobs(3))
        dropped = page.evaluate_handle(
            """([name, content]) => {
                const data = new DataTransfer();
                data.items.add(new File([Uint8Array.from(atob(content), each => each.charCodeAt(0))], name));
                return data;
            }""",
            [f"{HOSTILE}.png", base64.b64encode(image).decode()],
        )
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.locator("#result li")).to_have_text(
            client("/predict?annotate=true", image).json["captions"]
        )
        expect(page.locator("#result img")).to_have_js_property("naturalWidth", 96)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

        with page.expect_file_chooser() as chooser:
            page.tap("#drop")
        chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": image[:900]})
        expect(page.locator("#result .error")).to_contain_text("a.png cannot be read")
        expect(page.locator("#result img")).to_be_hidden()
        client.server.close()
        expect(page.locator("#trouble")).to_contain_text("does not answer")
    assert faults == []
