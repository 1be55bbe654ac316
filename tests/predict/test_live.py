"""Cameras: a real RTSP server on loopback, and real GStreamer pipelines."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime
from itertools import islice, takewhile
from threading import Event

import av
import numpy as np
import pytest

import vitexport
from tests.support.cameras import PASSWORD, RtspCamera, need_gstreamer
from tests.support.drawing import difference
from tests.support.loading import pipeline_of
from vitexport import MachineError, VitexportWarning
from vitexport.media.live.cameras import parse_camera
from vitexport.media.live.connections import read_pipeline
from vitexport.media.video.reading import read_frames

PATTERN = "gst:videotestsrc is-live=true {} ! video/x-raw,width=161,height=121,framerate=30/1"


@pytest.fixture(autouse=True)
def _gstreamer():
    need_gstreamer()


@pytest.fixture
def camera():
    with closing(RtspCamera()) as served:
        yield served


@pytest.fixture(scope="module")
def model(vit_bundle):
    return vitexport.load(vit_bundle, threads=1)


def test_rtsp_to_labels_and_an_annotated_file(camera, cli, vit_bundle, tmp_path):
    options = ("--json", "--duration", 0.9, "--every", 3, "--annotate", "out.mp4")
    outcome = cli("predict", vit_bundle.path, camera.url, *options)
    assert outcome.code == 0, outcome.err
    lines = list(map(json.loads, outcome.out.splitlines()))
    assert {line["source"] for line in lines} == {camera.url.replace(PASSWORD, "***")}
    assert sum(1 + line["dropped"] for line in lines) >= 5, "every third frame is answered or counted"
    assert lines[-1]["time"] < 0.9
    assert "w0rd" not in outcome.out + outcome.err and "Dropped to keep up" in outcome.err
    assert {frame.image.size for frame in read_frames(tmp_path / "out.mp4")} == {(160, 120)}


def test_a_slow_model_gets_the_newest_frame(camera, model):
    answers = []
    with closing(model.stream(camera.url)) as stream:
        for answer in islice(stream, 7):
            answers.append(answer)
            time.sleep(0.2)
    # From a queue, these would have been seven frames in a row.
    frames = sum(1 + each.dropped for each in answers[1:])
    assert frames > 24
    assert answers[-1].time - answers[0].time == pytest.approx(
        answers[-1].timestamp - answers[0].timestamp, abs=0.1
    )


def test_a_dropped_connection_is_made_again(camera, model):
    with closing(model.stream(camera.url)) as stream, pytest.warns(VitexportWarning) as notes:
        first = next(stream)
        camera.close()
        time.sleep(0.3)
        next(stream, None)
        camera.start()
        later = next(each for each in stream if each.error or each.time > first.time + 0.3)
    assert later.top and later.error is None
    assert [str(note.message).endswith("Connecting again.") for note in notes] == [True]
    assert "w0rd" not in str(notes[0].message)


def test_a_stall_times_out(camera, model):
    stream = model.stream(camera.url, timeout=2)
    assert next(stream).top
    camera.stall()
    *_, last = stream
    assert "gave no frame for 2 s" in last.error and "w0rd" not in last.error


def test_cameras_that_cannot_be_opened(camera, cli, vit_bundle):
    def refused(source, reason):
        outcome = cli("predict", vit_bundle.path, source, "--json")
        assert outcome.code == 2 and reason in json.loads(outcome.out)["error"]
        assert "w0rd" not in outcome.out + outcome.err

    refused(camera.url.replace("s3cr", "wrong"), "401")
    refused(camera.url + "-2", "404")
    refused("/dev/v4l/by-id/absent", "No such file")
    refused(f"gst:videotestsrc password={PASSWORD}", 'no property "password"')
    camera.close()
    refused(camera.url, "refused")


def test_a_pipelines_frames_are_the_right_ones():
    camera = parse_camera(PATTERN.format("pattern=solid-color foreground-color=0xffc86432 num-buffers=3"))
    frames = list(read_pipeline(camera, 10))
    assert [frame.image.size for frame in frames] == [(161, 121)] * 3
    assert difference(frames[-1].image, (200, 100, 50)).max() <= 2


def test_frames_arrive_though_no_pad_announces_its_caps(tmp_path, monkeypatch):
    """GLib drops some of those lines when a queue's two threads negotiate at once."""
    fake = tmp_path / "gst-launch-1.0"
    fake.write_text(f'#!/bin/sh\n{shutil.which(fake.name)} "$@" | grep --line-buffered -v ": caps = "\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    frames = read_pipeline(parse_camera(PATTERN.format("num-buffers=3") + " ! queue"), 10)
    assert [frame.image.size for frame in frames] == [(161, 121)] * 3


def test_a_pipeline_that_ends_is_done(model):
    answers = list(model.stream(PATTERN.format("pattern=red num-buffers=6")))
    assert sum(1 + each.dropped for each in answers) == 6
    red = model.predict(np.full((121, 161, 3), (255, 0, 0), np.uint8))
    assert answers[-1].top[0].score == pytest.approx(red.top[0].score, abs=0.01)


def test_stop_ends_the_stream_and_the_pipeline(model, monkeypatch):
    children, start, stop = [], subprocess.Popen, Event()
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    for _ in model.stream(PATTERN.format(""), stop=stop):
        stop.set()
    assert len(children) == 1 and children[0].poll() is not None


def test_ctrl_c_finishes_the_annotated_file(vit_bundle, tmp_path):
    arguments = "predict", vit_bundle.path, PATTERN.format(""), "--annotate", tmp_path / "out.mp4"
    with subprocess.Popen([sys.executable, "-m", "vitexport", *arguments], stdout=subprocess.PIPE) as command:
        assert all(command.stdout.readline() for _ in range(3))
        command.send_signal(signal.SIGINT)
        command.communicate(timeout=30)
    assert command.returncode == 0
    (written,) = tmp_path.iterdir()
    assert written.name == "out.mp4" and len(list(read_frames(written))) > 1


def test_what_this_machine_lacks(model, monkeypatch):
    with pytest.raises(MachineError, match="no element nvabsent"):
        next(model.stream("gst:nvabsent ! videoconvert"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MachineError, match="apt install gstreamer"):
        next(model.stream("csi://0"))


def test_one_of_several_cameras_comes_back_after_its_time_out(camera, detector):
    model, sizes = vitexport.load(detector, threads=1), []
    start = pipeline_of(model).start
    pipeline_of(model).start = lambda batch: sizes.append(len(batch)) or start(batch)
    with closing(model.stream(camera.url, PATTERN.format(""), timeout=2)) as stream:
        first = next(each for each in stream if each.camera == 0 and not each.error)
        while max(sizes) < 2:
            time.sleep(0.05)
            next(stream)
        camera.close()
        meanwhile = list(takewhile(lambda each: not each.error, stream))
        camera.start()
        later = next(each for each in stream if each.camera == 0)
    assert sum(each.camera == 1 for each in meanwhile) > 5
    assert later.error is None and later.timestamp - first.timestamp > 2 < later.time - first.time + 1


def test_several_cameras_by_the_command(cli, vit_bundle, tmp_path):
    red, green = (PATTERN.format(f"pattern={colour} num-buffers=6") for colour in ("red", "green"))
    arguments = (
        red,
        "/dev/v4l/by-id/absent",
        green,
        "--json",
        "--annotate",
        "out",
        "--csv",
        "a.csv",
        "--top",
        1,
    )
    before, outcome = time.time(), cli("predict", vit_bundle.path, *arguments)
    lines = list(map(json.loads, outcome.out.splitlines()))
    assert outcome.code == 2 and [each["camera"] for each in lines if "error" in each] == [1]
    for index, source in ((0, red), (2, green)):
        own = [each for each in lines if each["camera"] == index]
        assert sum(1 + each["dropped"] for each in own) == 6 and len({str(each["top"]) for each in own}) == 1
        assert all(before < each["timestamp"] < time.time() and each["latency_ms"] > 0 for each in own)
        assert f"Camera {index}, {source}. Frames predicted: {len(own)}, at " in outcome.err
    frames = [list(read_frames(tmp_path / f"out/camera{index}.mp4"))[-1].image for index in (0, 2)]
    assert [np.argmax(each.getpixel((150, 110))) for each in frames] == [0, 1]
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [int(row["camera"]) for row in rows] == [each["camera"] for each in lines]
    stamps = [datetime.fromisoformat(row["timestamp"]).timestamp() for row in rows]
    assert stamps == pytest.approx([each["timestamp"] for each in lines], abs=0.002)
    for wrong, message in (((red, "a.png"), "is not a camera"), ((red, green, "--annotate", "a.mp4"), "DIR")):
        refused = cli("predict", vit_bundle.path, *wrong)
        assert refused.code == 2 and message in refused.err


def test_a_wrong_password_is_not_tried_again(camera, model, monkeypatch):
    tries, open_ = [], av.open
    monkeypatch.setattr(av, "open", lambda *a, **k: tries.append(1) or open_(*a, **k))
    results = list(model.stream(camera.url.replace("s3cr", "wrong"), PATTERN.format("num-buffers=30")))
    assert ["401" in each.error for each in results if each.error] == [True] and len(tries) == 1


def test_a_second_run_keeps_the_firsts_masks(segmenter, tmp_path):
    model, cameras = vitexport.load(segmenter), [PATTERN.format("num-buffers=1")]
    files = [each.file for _ in range(2) for each in model.stream(cameras, output=tmp_path)]
    assert sorted(map(str, tmp_path.iterdir())) == files and len(files) == 2
