"""The programs in examples/, and the files in docs/deploy/."""

import configparser
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import vitexport
from tests.support.cameras import need_gstreamer
from vitexport.cli import app

CHECKOUT = Path(__file__).parents[1]
PATTERN = "gst:videotestsrc is-live=true {} ! video/x-raw,width=160,height=120,framerate=30/1"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_capture_loop(run, vit_bundle, videos):
    lines = map(json.loads, run("capture_loop.py", vit_bundle.path, videos / "0/0.mp4"))
    wanted = vitexport.load(vit_bundle).stream(videos / "0/0.mp4")
    for line, each in zip(lines, wanted, strict=True):
        assert (line["time"], line["top"][0]["score"]) == pytest.approx(
            (each.time, each.top[0].score), abs=1e-5
        )


def test_watch_cameras(run, detector):
    need_gstreamer()
    cameras = (PATTERN.format(f"num-buffers=4 pattern={colour}") for colour in ("red", "green"))
    lines = run("watch_cameras.py", detector.path, *cameras)
    assert sorted(re.fullmatch(r"[\d:]{8} camera (\d): .+", line)[1] for line in lines) == ["0", "1"]


def test_http_client(run, vit_bundle, monkeypatch):
    need_gstreamer()
    monkeypatch.setenv("VITEXPORT_TOKEN", "0123456789abcdef")
    with vitexport.serve(vit_bundle, PATTERN.format(""), port=0) as server:
        first, *others = run("http_client.py", server.url, CHECKOUT / "calibration/cat.jpg")
        with pytest.raises(SystemExit, match=r"400: .* not an image"):
            run("http_client.py", server.url, CHECKOUT / "LICENSE")
    assert first.count("'score'") == 3 and ["'latency_ms'" in each for each in others] == [True] * 5


def test_the_unit_and_the_image_give_a_command_that_parses():
    unit, image = configparser.ConfigParser(), (CHECKOUT / "docs/deploy/Dockerfile").read_text()
    unit.read(CHECKOUT / "docs/deploy/vitexport.service")
    in_image = json.loads(re.search(r"^CMD (.*)", image, re.MULTILINE)[1])
    for name, *arguments in (shlex.split(unit["Service"]["ExecStart"])[1:], in_image):
        assert app.commands()[name].make_context(name, arguments).params["host"] == "0.0.0.0"
    copied = [each for line in re.findall(r"^COPY (.*) \S+$", image, re.MULTILINE) for each in line.split()]
    assert copied and all((CHECKOUT / each).exists() for each in copied)
