"""POST /predict and its limits, over real sockets."""

import base64
import gzip
import io
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import vitexport
from tests.support.client import Client, encoded, form, status_on, wait_until
from tests.support.drawing import blobs
from tests.support.loading import pipeline_of
from vitexport import MachineError

PNG = encoded(blobs(0))


@pytest.mark.parametrize("name", ["vit_bundle", "detector", "segmenter"])
def test_a_reply_is_predicts_line(name, request, serve, cli, tmp_path):
    bundle = request.getfixturevalue(name)
    (tmp_path / "猫 1.jpg").write_bytes(photo := encoded(blobs(1, (500, 400)), "jpeg"))
    line = json.loads(cli("predict", bundle.path, "猫 1.jpg", "--threads", 1, "--json").out)
    client = serve(bundle)
    assert client("/predict", *form(("猫 1.jpg", photo))).json == line
    del line["source"]
    assert client("/predict", photo).json == line
    assert client("/predict", gzip.compress(photo), {"Content-Encoding": "gzip"}).json == line
    assert client("/predict", iter([photo[:99], photo[99:]])).json == line


def test_the_query(client):
    first, second, *_ = client("/predict", PNG).json["top"]
    assert client("/predict?top=2", PNG).json["top"] == [first, second]
    assert client(f"/predict?threshold={first['score']}", PNG).json["top"] == [first]
    assert client("/predict?threshold=1", PNG).json == {"top": []}
    for wrong in ("top=0", "top=x", "threshold=2", "threshold=nan", "url=a.png", "annotate=maybe"):
        reply = client(f"/predict?{wrong}", PNG)
        assert reply.status == 400 and wrong.partition("=")[0] in reply.json["error"]


def test_a_mask_and_its_drawing(serve, segmenter):
    reply = serve(segmenter)("/predict?arrays=true&annotate=true", PNG).json
    mask, drawn = (Image.open(io.BytesIO(base64.b64decode(reply[key]))) for key in ("mask", "annotated"))
    assert np.array_equal(mask, vitexport.load(segmenter).predict(PNG).mask)
    assert drawn.size == (96, 80) and reply["captions"][0].startswith(reply["classes"][0]["label"])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ((b"",), "is empty"),
        ((PNG[:900],), "cannot be read"),
        ((b'{"url": "a.png"}',), "is not an image"),
        ((b"P5 9000 9000 255\n",), "more than 65,000,000 pixels"),
        (form(("a.png", b"text")), "a.png is not an image"),
        (form(("a.png", PNG), ("b.png", PNG)), "Too many files"),
        (form(), "form"),
        ((form(("a.png", PNG))[0].replace(b'"image"', b'"top"'), form()[1]), "Put it in the query"),
        ((PNG, {"Content-Type": "multipart/form-data"}), "boundary"),
        ((PNG, form()[1]), "form cannot be read"),
        ((PNG, {"Content-Encoding": "gzip"}), "not compressed"),
        ((gzip.compress(PNG)[:-20], {"Content-Encoding": "gzip"}), "cut off"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_image_gets_400_and_the_cause(request_, cause, client):
    reply = client("/predict", *request_)
    assert reply.status == 400 and cause in reply.json["error"]


def test_a_large_body_gets_413(client):
    assert status_on(client.begin(1_000_001)) == 413, "though none of it was sent"
    assert client("/predict", bytes(20_000_000)).status == 413, (
        "for a client that reads only once it has sent"
    )
    assert client("/predict", b"P5" + bytes(999_998)).status == 400
    assert client("/predict", gzip.compress(bytes(1_000_001)), {"Content-Encoding": "gzip"}).status == 413
    reply = client("/predict", iter([bytes(1_000_000), b"1"]))
    assert reply.status == 413 and "over 1 MB" in reply.json["error"]


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_requests_that_wait_are_batched_and_each_gets_its_own_result(backend, built, serve):
    client, sizes, go = serve(built, backend=backend), [], Event()
    service, images = client.server._service, [encoded(blobs(seed)) for seed in range(11)]
    runner, start = pipeline_of(service.model), pipeline_of(service.model).start
    wanted = [service.model.predict(each).top[0].score for each in images]
    runner.start = lambda batch: (sizes.append(len(batch)), go.wait(30), start(batch))[-1]
    with ThreadPoolExecutor(len(images)) as pool:
        replies = [pool.submit(client, "/predict", images[0])]
        wait_until(lambda: sizes)
        replies += [pool.submit(client, "/predict", each) for each in images[1:]]
        wait_until(lambda: len(service._queue) == 10)
        go.set()
    assert sizes == [1, 4, 4, 2] and client.metric("vitexport_batch_size_count") == 4
    assert [each.result().json["top"][0]["score"] for each in replies] == pytest.approx(wanted, abs=1e-5)
    assert np.diff(sorted(wanted)).min() > 2e-5


def test_nan_fails_its_request_and_a_gpus_fault_ends_the_server(built, fake_gpu, serve):
    client, stop = serve(built), Event()
    stop.set()
    fake_gpu.spoil = lambda logits: logits * np.nan
    reply = client("/predict", PNG)
    assert reply.status == 500 and "NaN" in reply.json["error"]
    client.server.wait(stop)
    fake_gpu.failing.add("kernel")
    assert client("/predict", PNG).status == 500 and client("/health").status == 503
    with pytest.raises(MachineError):
        client.server.wait(stop)
    fake_gpu.failing.clear()


def test_metrics_health_and_unknown_routes(client):
    before = client.metric('vitexport_request_seconds_count{route="/predict"}')
    client("/predict", PNG)
    assert client.metric('vitexport_request_seconds_count{route="/predict"}') == before + 1
    for path, status in (
        ("/bundle.json", 404),
        ("/predict", 405),
        ("/events", 404),
        ("/cameras/own/frame", 404),
    ):
        assert client(path).status == status and client(path).json["error"]
    text = client("/metrics").content.decode()
    families = {each.name: each for each in text_string_to_metric_families(text)}
    assert families["vitexport_model_info"].samples[0].labels["precision"] == "fp32"
    assert "/own/" not in text and "bundle.json" not in text
    assert client("/health").json == {"status": "ok", "cameras": 0, "cameras_up": 0}


def test_sigterm_finishes_the_request_in_flight(vit_bundle):
    def is_closed():
        with suppress(ConnectionError):
            return not client("/health")
        return True

    command = [sys.executable, "-m", "vitexport", "serve", vit_bundle.path, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            client = Client(json.loads(server.stdout.readline())["url"])
            assert client.url.startswith("http://127.0.0.1:")
            under_way = client.begin(len(PNG), PNG[:5000])
            wait_until(lambda: client.metric("vitexport_claimed_bytes") == 5000)
        finally:
            server.send_signal(signal.SIGTERM)
        wait_until(is_closed)
        under_way.sendall(PNG[5000:])
        assert status_on(under_way) == 200
        assert (b"Traceback" in server.communicate(timeout=30)[1], server.returncode) == (False, 0)
