"""Who may connect. Nothing here listens beyond loopback."""

import json
import signal
import sys
from contextlib import suppress

import pytest

import vitexport
from tests.support.client import Client, encoded, form
from tests.support.drawing import blobs
from vitexport import InputError, VitexportWarning
from vitexport.serving.http.access import Access

TOKEN = "0123456789abcdef"
PNG = encoded(blobs(0))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "0", "192.0.2.1"])
def test_another_address_needs_a_token_unless_that_is_turned_off(host, monkeypatch):
    for blank in ("", " "):
        monkeypatch.setenv("VITEXPORT_TOKEN", blank)
        with pytest.raises(InputError, match="VITEXPORT_TOKEN is not set"):
            Access.settle(host, 0, require_token=True)
    with pytest.warns(VitexportWarning, match="Anyone who can reach"):
        assert Access.settle(host, 0, require_token=False).accepts("")
    monkeypatch.setenv("VITEXPORT_TOKEN", TOKEN)
    access = Access.settle(host, 0, require_token=True)
    assert access.accepts(f"Bearer {TOKEN}") and not access.accepts("") and TOKEN not in repr(access)


def test_the_token_guards_every_route_but_the_page_and_the_probes(serve, vit_bundle, monkeypatch):
    monkeypatch.setenv("VITEXPORT_TOKEN", TOKEN)
    client = serve(vit_bundle, token=TOKEN)
    stranger, let_in = Client(client.url), set()
    for route in client.server._http.app.routes:
        if stranger(route.path, b"" if "POST" in route.methods else None).status != 401:
            let_in.add(route.path)
    assert let_in == {"/", "/health", "/v2/health/live", "/v2/health/ready"}
    for wrong in (TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", "Bearer", "Bearer \xe9"):
        assert stranger("/status", None, {"Authorization": wrong}).status == 401
    assert client("/predict", PNG, {"Host": "jetson.example"}).status == 200


def test_without_a_token_it_answers_to_no_other_name(client):
    for host, status in (("localhost:1", 200), ("[::1]:1", 200), ("127.0.0.1.example", 403), ("[", 403)):
        assert client("/status", None, {"Host": host}).status == status


def test_nothing_that_a_client_names_is_opened(client, mirror, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    mirror.files["a.png"] = PNG
    for name in (str(path), path.as_uri(), f"{mirror.url}/a.png"):
        for request in ((name.encode(),), form((name, b""))):
            assert client("/predict", *request).status == 400
    assert mirror.requests == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "or let anyone in with --no-require-token"),
        (["--host", "a..b"], "is no address"),
        (["--port", "70000"], "no port 70000"),
        (["--max-body", "nan"], "--max-body"),
        (["--name", "a/b"], "cannot be a model's name"),
        (["clip.mp4"], "is not a camera"),
        (["--port", "0", "--threshold", "7"], "is not a score"),
    ],
)
def test_the_command_refuses(arguments, message, cli, vit_bundle):
    outcome = cli("serve", vit_bundle.path, *arguments)
    assert outcome.code == 2 and message in outcome.err


def test_what_the_machine_lacks(client, cli, vit_bundle, monkeypatch):
    taken = cli("serve", vit_bundle.path, "--port", client.address.split(":")[1])
    assert taken.code == 3 and "Choose another --port" in taken.err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    bare = cli("serve", vit_bundle.path)
    assert bare.code == 3 and "vitexport[serve]" in bare.err


def test_a_signal_that_a_library_swallows_at_the_start_still_ends_it(cli, vit_bundle, monkeypatch):
    def swallowing(*arguments, serve=vitexport.serve, **options):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        return serve(*arguments, **options)

    monkeypatch.setattr(vitexport, "serve", swallowing)
    monkeypatch.setenv("VITEXPORT_CAMERAS", " gst:videotestsrc ! queue\n/dev/v4l/absent ")
    outcome = cli("serve", vit_bundle.path, "--port", 0, "--json")
    assert outcome.code == 143
    assert json.loads(outcome.out)["cameras"] == ["gst:videotestsrc ! queue", "/dev/v4l/absent"]
