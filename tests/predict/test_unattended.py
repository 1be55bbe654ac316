"""Cameras that are busy, fail, stall, keep false time or reject their password."""

import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path
from threading import Event, Timer

import pytest

import vitexport
from tests.support.cameras import PASSWORD, FakeMjpegCamera, RtspCamera, fake_argus, need_gstreamer
from vitexport import VitexportWarning
from vitexport.media import jetson
from vitexport.media.live import feed
from vitexport.media.live.cameras import Unauthorized, parse_camera
from vitexport.media.live.connections import read_pipeline
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.predict.live import feeds_of, follow, from_cameras

BUSY, TIMED_OUT = "Failed to create CaptureSession", "NvBufSurfaceFromFd Failed"
RECIPE = make_preprocessing((32, 32), None, "bilinear", HALF, HALF)
FOR_EVER = float("inf")


@pytest.fixture(scope="module")
def model(vit_bundle):
    return vitexport.load(vit_bundle, threads=1)


@pytest.fixture
def argus(tmp_path, monkeypatch):
    need_gstreamer()
    monkeypatch.setattr(feed, "_FIRST_PAUSE", 0.01)
    return lambda *runs: fake_argus(tmp_path, monkeypatch, *runs)


@pytest.mark.parametrize("camera", ["csi://0", "gst:nvarguscamerasrc ! nvvidconv"])
def test_a_csi_camera_that_is_busy_and_later_fails_is_tried_again(camera, argus, model):
    argus((0, BUSY), (0, BUSY), (1, TIMED_OUT), (1, ""), (99, ""))
    with pytest.warns(VitexportWarning) as notes, closing(model.stream(camera)) as stream:
        assert all(each.top for each in islice(stream, 4))
    reasons = [str(each.message).split(": ")[-1] for each in notes]
    assert reasons == [
        f'Argus says "{BUSY}". Trying again.',
        f'Argus says "{TIMED_OUT}". Connecting again.',
        "it ended. Connecting again.",
    ]


def test_one_that_stays_busy_fails_with_argus_reason(argus, cli, vit_bundle):
    argus((0, BUSY))
    outcome = cli("predict", vit_bundle.path, "csi://0", "--timeout", 0.4, "--quiet")
    assert (outcome.code, BUSY in outcome.err) == (2, True)


@pytest.mark.parametrize("words", [BUSY, ""])
def test_a_server_shows_the_reason_and_waits_for_it(words, argus, model):
    argus(*[(0, words)] * 4, (99, ""))
    running = [parse_camera("csi://0")], model.configure(), Event(), FOR_EVER
    with closing(from_cameras(*running, for_ever=True)) as predictions:
        outage, taken = islice(predictions, 2)
    assert (words or "it ended") in outage.error and taken.top


def test_live_times_come_from_the_clock(model):
    with closing(FakeMjpegCamera(fps=50)) as camera:
        first, *_, last = model.stream(camera.url, duration=0.6)
    assert last.time - first.time == pytest.approx(last.timestamp - first.timestamp, abs=0.1)
    assert last.time < 0.6


@pytest.mark.parametrize("frames", [20, 0])
def test_a_stall_does_not_outlast_the_duration(frames, model, monkeypatch):
    monkeypatch.setattr(feed, "_LONGEST_SILENCE", 0.5)
    monkeypatch.setattr(feed, "_NOTABLE_SILENCE", 0.1)
    monkeypatch.setattr(feed, "_FIRST_PAUSE", 99)
    with closing(FakeMjpegCamera(500, frames, stalls=True)) as camera:
        (rescue := Timer(20, (stop := Event()).set)).start()
        stream = model.stream(camera.url, duration=0.4, timeout=FOR_EVER, stop=stop)
        if frames:
            with pytest.warns(VitexportWarning, match="gave no frame in its last"):
                assert list(stream)[-1].top
        else:
            assert "wait longer with `duration`" in next(stream).error
        rescue.cancel()
    assert not stop.is_set()


def test_a_pipeline_that_has_stalled_is_not_left_running(model, monkeypatch):
    need_gstreamer()
    children, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    seldom = "gst:videotestsrc ! video/x-raw,width=32,height=32,framerate=1/60"
    assert len(list(model.stream(seldom, duration=0.1, timeout=FOR_EVER))) == 1
    assert children[0].poll() is not None


def test_a_rejected_password_is_tried_ever_more_seldom(model):
    """Its waits are recorded, and not waited."""
    waits, stop = [], Event()
    with closing(FakeMjpegCamera(500, 3, answers=(200, 401, 401, 403, 503, 200, 401))) as camera:
        (source,) = feeds_of(
            [parse_camera(camera.url)],
            run := model.configure(),
            FOR_EVER,
            lambda _, frames: filter(lambda _: False, frames),
        )
        source._stopped.wait = lambda seconds: waits.append(seconds) or len(waits) < 12 or stop.set()
        list(follow([source], run, stop, for_ever=True))
    assert waits[:12] == [0.25, 10, 60, 300, 1, 0.25, 10, 60, 300, 900, 3600, 3600]


def command_line(child):
    return Path(f"/proc/{child.pid}/cmdline").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_password_is_in_no_childs_command_line(monkeypatch):
    need_gstreamer()
    monkeypatch.setattr(jetson, "DECODER", "openh264dec")
    monkeypatch.setattr(jetson, "CONVERTER", "videoconvert")
    with closing(RtspCamera()) as camera:
        children, start = [], subprocess.Popen
        monkeypatch.setattr(
            subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
        )
        source = f"gst:rtspsrc latency=0 location=rtsp://127.0.0.1:{camera.port}/camera user-id=admin"
        pipeline = f"{source} user-pw = {PASSWORD} ! parsebin ! openh264dec"
        in_hardware = jetson.RtspReader(parse_camera(camera.url), None, lambda: None).connect(10)
        for frames in (read_pipeline(parse_camera(pipeline), 10), in_hardware):
            with closing(frames):
                assert next(frames).image.size == (160, 120)
                shown = command_line(children[-1])
            assert shown and b"w0rd" not in shown and children[-1].returncode is not None
        with pytest.raises(Unauthorized):
            next(read_pipeline(parse_camera(pipeline.replace("s3cr", "wrong")), 10))
    assert len(children) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nor_in_our_own():
    program = (
        "import sys, vitexport.__main__ as command, vitexport.cli.app as app\n"
        "app.main = lambda: print(open('/proc/self/cmdline').read().split(chr(0))[3:5], sys.argv[1:])\n"
        "command.main()"
    )
    typed = ["rtsp://admin:hunter2@camera.invalid/a", "gst:rtspsrc user-pw=hunter2 ! decodebin"]
    printed = subprocess.check_output([sys.executable, "-c", program, *typed], text=True)
    assert printed == f"{[each.replace('hunter2', '***') for each in typed]} {typed}\n"


def test_predict_takes_its_cameras_from_the_environment(cli, vit_bundle, monkeypatch):
    assert "no INPUT" in cli("predict", vit_bundle.path).err
    monkeypatch.setenv("VITEXPORT_CAMERAS", "/dev/v4l/absent")
    assert "/dev/v4l/absent cannot be opened" in cli("predict", vit_bundle.path).err
