"""Against a real mosquitto, which is stopped, stalled and started again."""

from contextlib import closing

import pytest

import vitexport
from tests.support.broker import PASSWORD
from tests.support.client import wait_until
from tests.support.traffic import GATE, LEFT, passing_squares, squares
from vitexport import Event, InputError, Prediction, VitexportWarning
from vitexport.predict import mqtt
from vitexport.predict.mqtt import Publisher

EVENTS, COUNTS, STATUS = "vitexport/0/events", "vitexport/0/counts", "vitexport/status"


@pytest.fixture(autouse=True)
def _without_long_pauses(monkeypatch):
    monkeypatch.setattr(mqtt, "_PAUSES", (0.05, 0.05))


def cross(publisher, tracks):
    for track in tracks:
        event = Event("cross", "gate", track, "car", "in")
        publisher.publish(Prediction("door", [], events=[event], counts={"gate": {"in": track, "out": 0}}))


def tracks_at(broker):
    """A message that was under way at a break may come twice."""
    return list(dict.fromkeys(each["track"] for each in broker.on(EVENTS)))


def test_the_command_delivers_every_event_before_it_ends(
    cli, broker, squares_bundle, squares_clip, monkeypatch
):
    monkeypatch.setenv("VITEXPORT_MQTT", f"{broker.url}/site/yard/")
    assert cli("predict", squares_bundle.path, squares_clip, "--line", GATE).code == 0
    wait_until(lambda: broker.on("site/yard/status")[-1:] == ["offline"])
    about = {"kind": "cross", "name": "gate", "source": str(squares_clip), "time": 1.0}
    assert broker.on("site/yard/0/events") == [
        about | {"track": 1, "label": "red", "direction": "in"},
        about | {"track": 2, "label": "green", "direction": "out"},
    ]
    assert broker.on("site/yard/0/counts")[-1]["counts"] == {"gate": {"in": 1, "out": 1}}
    assert cli("predict", squares_bundle.path, squares_clip).code == 0, "the variable needs no line"


def test_a_restart_in_the_middle_of_a_session_loses_nothing(broker, squares_bundle):
    frames = passing_squares()
    with (
        vitexport.load(squares_bundle) as model,
        pytest.warns(VitexportWarning, match=r"door:\*\*\*@.*was lost"),
    ):
        session = model.session(line=GATE, mqtt=broker.url, classes="red")
        for lap, act in enumerate((bool, broker.stop, broker.start)):
            act()
            for at, frame in enumerate(frames[:: (-1) ** lap]):
                session.push(frame, 2 * lap + at / 10)
            wait_until(lambda: broker.on(EVENTS))
    wait_until(lambda: broker.on(STATUS)[-1:] == ["offline"] and len(broker.on(EVENTS)) >= 3)
    assert list({it["time"]: it["direction"] for it in broker.on(EVENTS)}.values()) == ["in", "out", "in"]
    wait_until(lambda: broker.on(COUNTS)[-1]["counts"] == {"gate": {"in": 2, "out": 1}})


def test_a_stalled_broker_stalls_nobody_and_the_oldest_are_dropped_and_counted(broker, monkeypatch):
    monkeypatch.setattr(mqtt, "_MOST_WAITING", 100)
    with closing(publisher := Publisher(broker.url)):
        wait_until(lambda: broker.on(STATUS))
        broker.stall()
        with pytest.warns(VitexportWarning, match="oldest are being dropped"):
            cross(publisher, range(1, 20_001))
        broker.stall(False)
        assert 19_870 <= publisher.dropped <= 19_900
        assert f"{publisher.dropped:,} events did not reach" in publisher.finish()
    wait_until(lambda: tracks_at(broker)[-1:] == [20_000])
    assert len(tracks_at(broker)) == 20_000 - publisher.dropped and tracks_at(broker) == sorted(
        tracks_at(broker)
    )


def test_a_broker_that_has_forgotten_is_told_the_counts_again(broker):
    with closing(publisher := Publisher(broker.url)):
        cross(publisher, [7])
        wait_until(lambda: broker.on(COUNTS))
        broker.stop()
        broker.settings = [each for each in broker.settings if "persistence" not in each]
        broker.messages.clear()
        broker.start()
        wait_until(lambda: broker.on(COUNTS) and broker.on(STATUS)[-1:] == ["online"])
    assert broker.on(COUNTS)[-1]["counts"]["gate"]["in"] == 7


@pytest.mark.parametrize("fault", ["Not authorized", "Connection refused"])
def test_events_that_a_file_could_not_deliver_are_an_error(
    fault, cli, broker, squares_bundle, squares_clip, monkeypatch, tmp_path
):
    monkeypatch.setattr(mqtt, "_SECONDS_TO_FINISH", 0.5)
    url = broker.url.replace(PASSWORD, f"{PASSWORD}x")
    if "refused" in fault:
        broker.stop()
    outcome = cli(
        "predict", squares_bundle.path, squares_clip, "--line", GATE, "--mqtt", url, "--csv", "a.csv", "-vv"
    )
    assert outcome.code == 2 and "in all  gate: 1 in, 1 out" in outcome.out
    assert "2 events did not reach mqtt://door:***@127.0.0.1" in outcome.err
    assert fault in outcome.err and "w0rd" not in outcome.err + outcome.out
    assert "gate in" in (tmp_path / "a.csv").read_text()


def test_each_photos_counts_are_published_or_their_loss_is_an_error(
    broker, squares_bundle, monkeypatch, tmp_path
):
    monkeypatch.setattr(mqtt, "_SECONDS_TO_FINISH", 0.5)
    for name in "ab":
        squares(red=(20, 20)).save(tmp_path / f"{name}.png")
    photos, model = [tmp_path / "a.png", tmp_path / "b.png"], vitexport.load(squares_bundle)
    *_, last = model.stream(photos, zone=LEFT, mqtt=broker.url.replace(PASSWORD, "wrong"))
    assert last.error.startswith("The last counts did not reach")
    monkeypatch.setattr(mqtt, "_SECONDS_TO_FINISH", 30)
    assert not any(each.error for each in model.stream(photos, zone=LEFT, mqtt=broker.url))
    wait_until(lambda: broker.on(STATUS)[-1:] == ["offline"])
    assert broker.on(COUNTS)[-1] == {"counts": {"left": {"inside": 1}}, "source": str(photos[1])}
    with model.session(zone=LEFT, mqtt=broker.url) as session:
        pass
    with pytest.raises(InputError, match="closed"):
        session.push(squares())


def test_tls_checks_the_certificate(broker, monkeypatch):
    certificate, url = broker.add_tls(), f"mqtts://door:{PASSWORD}@127.0.0.1:{broker.tls_port}"
    with pytest.warns(VitexportWarning, match="certificate verify failed") as notes, closing(Publisher(url)):
        wait_until(lambda: notes.list)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with closing(publisher := Publisher(url)):
        cross(publisher, [1])
    wait_until(lambda: tracks_at(broker) == [1])


@pytest.mark.parametrize(
    "url",
    ["", "127.0.0.1", "a:w0rd@127.0.0.1", "http://a:w0rd@127.0.0.1:1", "mqtt://", "mqtt://a:w0rd@127.0.0.1:x",
     "mqtt://127.0.0.1:1/a/#", "mqtt://127.0.0.1:1/+", "mqtt://127.0.0.1:1/%00", "mqtt://a..b", "mqtt://127.0.0.1:1/?qos=2",
     "mqtt://a:w0rd@127.0.0.1:1/a@127.0.0.1:1"],
)  # fmt: skip
def test_a_wrong_address_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match=r"not a broker's address|several @") as error:
        Publisher(url)
    assert "w0rd" not in str(error.value)
