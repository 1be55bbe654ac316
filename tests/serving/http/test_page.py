"""The server's page, in a real Chromium at a phone's size."""

import base64
import shlex
from contextlib import closing
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import vitexport
from tests.support.browser import PHONE, chromium
from tests.support.cameras import RtspCamera, need_gstreamer
from tests.support.client import PATTERN, encoded
from tests.support.drawing import blobs
from vitexport.predict import live
from vitexport.tasks.regions import Line, Zone

TOKEN = "0123456789abcdef"
HOSTILE = "<img src=x onerror=alert(1)>"
PNG = encoded(blobs(3))


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as own:
        yield own


@pytest.fixture
def page(browser):
    """It fails on what the page may never do."""
    own, faults = browser.new_page(viewport=PHONE, is_mobile=True, has_touch=True), []
    own.on("request", lambda each: "http://127.0.0.1:" in each.url or faults.append(each.url))
    own.on("console", lambda each: "Content Security Policy" in each.text and faults.append(each.text))
    for kind in ("pageerror", "dialog"):
        own.on(kind, lambda event: faults.append(event))
    yield own
    own.close()
    assert faults == []


def upload(page, name, content):
    with page.expect_file_chooser() as chooser:
        page.tap("#drop")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def held(page, pattern):
    """The requests that match, which stay unanswered as on a slow link."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


def wait_for(page, condition):
    for _ in range(1500):
        if condition():
            return
        page.wait_for_timeout(20)
    raise AssertionError("It did not happen.")


def test_cameras_and_uploads(page, serve, bundle, monkeypatch):
    need_gstreamer()
    labels = tuple(f"{HOSTILE}{index}" for index in range(10))
    (bundle.path / "bundle.json").write_text(
        bundle.manifest.model_copy(update={"labels": labels}).model_dump_json()
    )
    monkeypatch.setenv("VITEXPORT_TOKEN", TOKEN)
    client = serve(bundle.path, PATTERN, "gst:nvabsent", token=TOKEN)
    page.goto(client.url)
    page.fill("#token", TOKEN)
    page.tap("#login button")
    live, absent = (page.locator("#cameras figure").nth(index) for index in range(2))
    for text in ("fps", "ms latency", HOSTILE):
        expect(live).to_contain_text(text)
    expect(absent).to_contain_text("has no element nvabsent")
    expect(live.locator("img")).to_have_js_property("naturalWidth", 480)
    expect(live.locator("img")).not_to_have_attribute("src", live.locator("img").get_attribute("src"))

    dropped = page.evaluate_handle(
        """([name, content]) => {
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(content), each => each.charCodeAt(0))], name));
            return data;
        }""",
        [f"{HOSTILE}.png", base64.b64encode(PNG).decode()],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.locator("#result li")).to_have_text(client("/predict?annotate=true", PNG).json["captions"])
    expect(page.locator("#result img")).to_have_js_property("naturalWidth", 96)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    slow = held(page, "**/predict*")
    upload(page, "a.png", PNG[:900])
    expect(page.locator("#result")).to_have_text("Sending a.png", use_inner_text=True)
    expect(page.locator("#result img")).to_be_hidden()
    expect(page.locator("progress")).to_be_in_viewport(ratio=1)
    wait_for(page, lambda: slow)
    slow[0].continue_()
    expect(page.locator("#result .error")).to_contain_text("a.png cannot be read")
    expect(page.locator("#result .error")).to_be_in_viewport(ratio=1)
    upload(page, "b.png", PNG)
    expect(page.locator("#result")).to_have_text("Sending b.png", use_inner_text=True)

    client.server.close()
    expect(page.locator("#trouble")).to_contain_text("does not answer")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert page.evaluate("scrollY") > 50
    expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)


def test_a_restart_clears_what_the_last_server_said(page, serve, vit_bundle):
    client = serve(vit_bundle)
    page.goto(client.url)
    upload(page, "a.png", PNG)
    expect(page.locator("#result img")).to_be_visible()
    client.server.close()
    with vitexport.serve(vit_bundle, port=int(client.address.split(":")[1]), threads=1):
        expect(page.locator("#result")).to_be_hidden()
        expect(page.locator("#trouble")).to_be_hidden()
    upload(page, "a.png", PNG)
    expect(page.locator("#result .error")).to_contain_text("did not answer")


def test_the_token_gets_true_feedback(page, serve, vit_bundle, monkeypatch):
    monkeypatch.setenv("VITEXPORT_TOKEN", TOKEN)
    page.goto(serve(vit_bundle).url)
    verdict, field = page.locator("#verdict"), page.locator("#token")
    for token, answer in (("no", "That token is wrong."), ("nor", "That token is wrong too (try 2).")):
        expect(field).to_be_focused()
        page.keyboard.type(token)
        expect(field).to_have_value(token)
        page.tap("#login button")
        expect(verdict).to_have_text(answer)

    slow = held(page, "**/status")
    wait_for(page, lambda: slow)
    page.keyboard.type(f"{TOKEN}\n")
    wait_for(page, lambda: len(slow) == 2)
    slow[0].continue_()
    wait_for(page, lambda: len(slow) == 3)  # So the page has had that refusal of the earlier token.
    assert verdict.inner_text() == "Checking the token"
    slow[1].continue_()
    expect(page.locator("#drop")).to_be_visible()
    expect(field).to_be_hidden()


def test_a_gpus_failure_reaches_the_page(page, built, fake_gpu, serve):
    client = serve(built)
    page.goto(client.url)
    fake_gpu.failing.add("kernel")
    upload(page, "a.png", PNG)
    expect(page.locator("#result .error")).not_to_be_empty()
    message = client("/status").json["error"]
    assert client.server._service.fault.cause in message and "Start the server again" in message
    for _ in range(2):
        expect(page.locator("#trouble")).to_have_text(message)
        assert "undefined" not in page.inner_text("body")
        page.reload()
    fake_gpu.failing.clear()


def test_a_slow_camera_is_steady_until_it_is_lost(page, serve, vit_bundle, monkeypatch):
    need_gstreamer()
    monkeypatch.setattr(live, "_RECENT_SECONDS", 0.01)
    with closing(RtspCamera()) as camera:
        page.goto(serve(vit_bundle, camera.url, every=15, timeout=1).url)
        figure = page.locator("#cameras figure")
        expect(figure).to_contain_text("fps")
        expect(figure.locator("img")).to_be_visible()
        expect(figure.locator("img")).to_have_css("opacity", "1")
        camera.close()
        expect(figure.locator(".error")).to_contain_text("It ")
        expect(figure.locator("img")).to_have_css("opacity", "0.3")
        assert "fps" not in figure.inner_text() and "w0rd" not in page.content()
        camera.start()
        expect(figure).to_contain_text("ms latency")
        expect(figure.locator(".error")).to_be_empty()


def test_clicks_and_a_dragged_box_reach_sam_in_the_pixels_of_the_original(page, serve, sam_bundle):
    page.goto(serve(sam_bundle.path).url)
    upload(page, "wide.png", encoded(blobs(3, (2000, 1000))))
    expect(page.locator("#hint")).to_contain_text("Click an object")
    image = page.locator("#result img")
    image.scroll_into_view_if_needed()

    def at(x, y):
        shown = image.bounding_box()
        return shown["x"] + x * shown["width"], shown["y"] + y * shown["height"]

    def asked(act):
        with page.expect_response("**/predict?*") as answer:
            act()
        assert answer.value.ok
        expect(page.locator("#result .soft")).to_contain_text("with the upload")
        query = parse_qsl(urlsplit(answer.value.url).query)[1:]
        return [name for name, _ in query], [float(each) for _, it in query for each in it.split(",")]

    def drag():
        page.mouse.move(*at(0.9, 0.8))
        page.mouse.down()
        page.mouse.move(*at(0.1, 0.2))
        page.mouse.up()

    assert asked(lambda: page.touchscreen.tap(*at(0.25, 0.5))) == (
        ["point"],
        pytest.approx([500, 500], abs=8),
    )
    expect(page.locator("#result li")).to_contain_text("pixels")
    page.check("[value=not_point]")
    assert asked(lambda: page.touchscreen.tap(*at(0.75, 0.1)))[0] == ["point", "not_point"]
    names, numbers = asked(drag)
    assert (names[-1], numbers[2:]) == ("box", pytest.approx([1500, 100, 200, 200, 1800, 800], abs=8))
    assert asked(lambda: page.tap("[type=reset]")) == ([], [])


def test_new_classes_are_typed_in(page, serve, owl_bundle):
    page.goto(serve(owl_bundle.path, threshold=0).url)
    expect(page.locator("#prompts")).to_have_value("a cat\na big, red bus\nsky")
    upload(page, "one.png", PNG)
    expect(page.locator("#result li").first).to_be_visible()
    page.fill("#prompts", "\n<b>&dog\n")
    page.tap("#classes button")
    expect(page.locator("#result li").first).to_contain_text("<b>&dog")


def test_a_line_and_a_zone_are_drawn_and_copied_as_options(page, serve, squares_bundle, squares_clip):
    page.context.grant_permissions(["clipboard-read"])
    page.goto(serve(squares_bundle, squares_clip, squares_clip).url)
    figure = page.locator("#cameras figure").nth(1)
    expect(figure.locator("img")).to_be_visible()

    def drawn(kind, name, *points):
        figure.get_by_role("button", name=f"Draw a {kind}").click()
        area = figure.locator("img").bounding_box()
        for x, y in points:
            figure.locator("svg").click(
                position={"x": x / 192 * area["width"], "y": y / 128 * area["height"]}
            )
        figure.get_by_label("Its name").fill(name)
        figure.get_by_role("button", name="Copy").click()
        flag, value = shlex.split(page.evaluate("navigator.clipboard.readText()"))
        (region,) = {"--line": Line, "--zone": Zone}[flag].parse(value)
        return region

    line, corners = drawn("line", "", (5, 5), (9, 9), (96, 10), (96, 120)), [(10, 10), (180, 20), (90, 120)]
    assert (line.camera, line.name) == (1, "line") and np.allclose(line.points, [(96, 10), (96, 120)], atol=1)
    label = figure.locator("text")
    assert line.depth(tuple(float(label.get_attribute(it)) for it in "xy")) > 0, (
        "it marks the side that is in"
    )
    zone = drawn("zone", name := "Ann's $(yard) <b>", *corners)
    assert zone.name == name and np.allclose(zone.points, corners, atol=1)
    figure.get_by_role("button", name="Undo").click()
    expect(figure.get_by_label("The option")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
