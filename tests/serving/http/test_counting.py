"""A recording as a looping camera, with its events and counts on every route."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Lock
from unittest.mock import Mock

import pytest

from tests.support.cameras import need_gstreamer
from tests.support.client import PATTERN, encoded, events, wait_until
from tests.support.loading import pipeline_of
from tests.support.traffic import GATE, LEFT, squares
from vitexport import InputError, MachineError
from vitexport.predict import mqtt


def test_a_file_loops_and_its_counts_go_on_through_a_brokers_restart(
    serve, squares_bundle, squares_clip, vit_bundle, broker, monkeypatch
):
    monkeypatch.setattr(mqtt, "_PAUSES", (0.05, 0.05))
    options = {"line": GATE, "zone": LEFT, "classes": "red,blue", "then": vit_bundle, "mqtt": broker.url}
    client = serve(squares_bundle, squares_clip, **options)

    def metric(name, /, **labels):
        labels |= {"camera": 0, "source": squares_clip}
        return client.metric(
            "vitexport_{}{{{}}}".format(name, ",".join(f'{k}="{v}"' for k, v in sorted(labels.items())))
        )

    def crossed():
        return metric("events_total", name="gate", kind="cross", direction="in")

    with client.open("/events") as own:
        first = next(each for each in events(own) if any(it["kind"] == "cross" for it in each["events"]))
        assert first["counts"]["gate"] == {"in": 1, "out": 0} and first["boxes"][0]["then"]["top"]
        assert first["time"] > 0.5, "it plays at its own speed"
        wait_until(lambda: broker.on("vitexport/0/events") and client.metric("vitexport_mqtt_up"))
        broker.stop()
        wait_until(lambda: crossed() >= 2 and not client.metric("vitexport_mqtt_up"))
        assert client.metric("vitexport_mqtt_waiting") and not any(
            "error" in it for it in islice(events(own), 5)
        )
    broker.start()

    def delivered():
        return {it["track"] for it in broker.on("vitexport/0/events") if it["kind"] == "cross"}

    wait_until(lambda: len(delivered()) >= 2)
    wait_until(lambda: metric("zone_inside", name="left") == 1)
    status, metrics = client("/status"), client("/metrics").content.decode()
    assert status.json["cameras"][0]["counts"]["gate"]["out"] == 0 and ", then " in status.json["how"]
    assert 'direction="out",kind="cross"' in metrics and "vitexport_mqtt_dropped_total 0" in metrics
    assert "w0rd" not in metrics + status.content.decode()

    upload = client(
        "/predict?annotate=1", encoded(squares(red=(20, 20), green=(60, 60)).crop((0, 0, 90, 90)))
    ).json
    assert [(it["label"], len(it["then"]["top"])) for it in upload["boxes"]] == [("red", 5)]
    assert "counts" not in upload


def test_a_line_that_does_not_fit_stops_only_its_camera(serve, squares_bundle, squares_clip):
    need_gstreamer()
    client = serve(squares_bundle, squares_clip, PATTERN, line="1:far=0,0,500,500")
    wait_until(
        lambda: (
            [it.get("error", "")[:14] for it in client("/status").json["cameras"]] == ["", "The line 'far'"]
        )
    )
    wait_until(lambda: client("/health").json["cameras_up"] == 1)


def test_what_cannot_be_played_is_refused_at_the_start(serve, squares_bundle, squares_clip, photos, tmp_path):
    (cut := tmp_path / "cut.mp4").write_bytes(squares_clip.read_bytes()[:200])
    for each in (photos / "000.png", photos, "absent.mp4", cut):
        with pytest.raises(InputError, match=r"not a camera or a video file|cannot be read"):
            serve(squares_bundle, each)
    with pytest.raises(InputError, match="it has none"):
        serve(squares_bundle, line=GATE)
    with pytest.raises(InputError, match="500,500 outside"):
        serve(squares_bundle, squares_clip, line="far=0,0,500,500")


def test_uploads_take_turns_at_the_second_model_whose_fault_is_the_servers(serve, squares_bundle, vit_bundle):
    client, body = serve(squares_bundle, then=vit_bundle), encoded(squares(red=(20, 20)))
    (runner,), running = pipeline_of(client.server.model.second(vit_bundle)).runners, Lock()
    infer = runner.infer

    def alone(feeds):
        assert running.acquire(blocking=False)
        time.sleep(0.02)
        running.release()
        return infer(feeds)

    runner.infer = alone
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: client("/predict?top=2", body).json, range(6)))
    assert [len(each["boxes"][0]["then"]["top"]) for each in replies] == [2] * 6
    runner.infer = Mock(side_effect=MachineError("The GPU has failed.", "Start again."))
    assert (client("/predict", body).status, client("/health").status) == (500, 503)
