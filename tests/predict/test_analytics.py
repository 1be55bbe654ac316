"""The options that follow a detector, from files, cameras and sessions to what is printed and drawn."""

import csv
import json
import pickle
import sys

import av
import numpy as np
import pytest
from PIL import Image

import vitexport
from tests.support.cameras import need_gstreamer
from tests.support.drawing import blobs, write_video
from tests.support.traffic import GATE, LEFT, passing_squares, squares
from vitexport import InputError, MachineError

TOTALS = {"gate": {"in": 1, "out": 1}, "left": {"inside": 2}}
YELLOW = (255, 221, 0)


@pytest.fixture(scope="module")
def model(squares_bundle):
    return vitexport.load(squares_bundle, threads=1)


def test_the_command_counts_prints_draws_and_tabulates(cli, squares_bundle, squares_clip, tmp_path):
    command = "predict", squares_bundle.path, squares_clip, "--line", GATE, "--zone", f"={LEFT}"
    outcome = cli(*command, "--annotate", "drawn.mp4", "--csv", "seen.csv")
    assert outcome.code == 0 and outcome.out.endswith("in all  gate: 1 in, 1 out | =left: 2 inside\n")
    assert "  gate: #1 red went in\n" in outcome.out
    with (tmp_path / "seen.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(it["label"], it["events"]) for it in rows if "gate" in it["events"]] == [
        ("red", "gate in"),
        ("green", "gate out"),
    ]
    assert [rows[-1][name] for name in ("track", "gate in", "'=left inside")] == ["3", "1", "2"]
    with av.open(tmp_path / "drawn.mp4") as drawn:
        *_, last = drawn.decode(video=0)
    assert last.to_image().getpixel((96, 100)) == pytest.approx(YELLOW, abs=60)

    lines = list(map(json.loads, cli(*command, "--classes", "GREEN", "--json").out.splitlines()))
    assert [each for line in lines for each in line["events"]] == [
        {"kind": "cross", "name": "gate", "track": 2, "label": "green", "direction": "out"},
        {"kind": "enter", "name": "=left", "track": 2, "label": "green", "direction": "in"},
    ]
    assert [[box.get("track") for box in line["boxes"]] for line in lines] == [[None]] + [[2]] * 19
    assert lines[-1]["counts"] == {"gate": {"in": 0, "out": 1}, "=left": {"inside": 1}}


def test_each_video_session_and_iterator_has_its_own_tracks(model, squares_clip):
    options, frames = {"line": GATE, "zone": LEFT}, passing_squares()
    found = list(model.stream(squares_clip, squares_clip, every=2, **options))
    assert [found[at].counts for at in (9, 19)] == [TOTALS] * 2
    assert list(model.stream(iter(frames), **options))[-1].counts == TOTALS
    forwards, backwards = model.session(**options), model.session(**options)
    for at in range(20):
        one, other = forwards.push(frames[at], at / 10), backwards.push(frames[19 - at], at / 10)
    assert one.counts == other.counts == TOTALS
    assert {box.track for box in one.boxes} == {box.track for box in other.boxes} == {1, 2, 3}
    assert pickle.loads(pickle.dumps(one)) == one


def test_each_camera_has_its_own_tracks_and_zones(model, tmp_path):
    need_gstreamer()
    clips = (write_video(tmp_path / f"{x}.mp4", [squares(red=(x, 50))] * 12) for x in (30, 150))
    cameras = [f"gst:filesrc location={each} ! decodebin" for each in clips]
    last = {it.camera: it for it in model.stream(*cameras, zone=[LEFT, "1:right=99,0,192,0,192,128,99,128"])}
    assert last[0].counts == {"left": {"inside": 1}}
    assert last[1].counts == {"left": {"inside": 0}, "right": {"inside": 1}}
    assert last[0].boxes[0].track == last[1].boxes[0].track == 1


def test_a_zone_counts_in_a_photo_but_nothing_is_tracked_in_one(model, tmp_path):
    passing_squares()[0].save(photo := tmp_path / "photo.png")
    assert model.predict(photo, zone=LEFT).to_dict()["counts"] == {"left": {"inside": 2}}
    assert model.predict(photo, zone=LEFT, classes=["blue"]).counts == {"left": {"inside": 1}}
    for options in ({"track": True}, {"line": GATE}):
        (found,) = model.stream(photo, **options)
        assert "still image" in found.error


def test_a_line_outside_the_frame_is_one_error(cli, model, squares_bundle, squares_clip, tmp_path):
    larger = write_video(tmp_path / "larger.mp4", [squares().resize((384, 256))])
    outcome = cli("predict", squares_bundle.path, squares_clip, larger, "--line", "far=0,200,380,200")
    assert (outcome.code, outcome.err.count("Error")) == (2, 1)
    assert "0,200 outside" in outcome.err and "192 across by 128 down" in outcome.err
    assert "larger.mp4  in all" in outcome.out
    with pytest.raises(InputError, match="zone 'far' has the point -1,0 outside the image"):
        model.session(zone="far=-1,0,50,0,50,50").push(squares())


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"line": [GATE, GATE]}, "2 lines or zones are called 'gate'"),
        ({"line": f"0:{GATE}"}, "for camera 0, and this run has none"),
        ({"line": GATE, "anchor": "feet"}, "middle, bottom"),
        ({"line": {str(at): (0, 0, 9, 9) for at in range(257)}}, "up to 256"),
        ({"track": True, "mqtt": "mqtt://127.0.0.1:1"}, "no events to publish"),
        ({"classes": "gren"}, "nearest: 'green'"),
    ],
)
def test_wrong_options_are_refused_before_any_frame(model, options, fault):
    with pytest.raises(InputError, match=fault):
        model.session(**options)


def test_a_model_without_boxes_and_a_missing_extra(model, vit_bundle, raw_bundle, monkeypatch):
    classifier = vitexport.load(vit_bundle)
    for name, value in {"track": True, "line": GATE, "zone": LEFT, "then": vit_bundle}.items():
        with pytest.raises(InputError, match=f"{name}.? needs boxes round objects.*10 classes"):
            classifier.session(**{name: value})
    with pytest.raises(InputError, match="no classes to keep"):
        vitexport.load(raw_bundle).predict(squares(), classes="red")
    with pytest.raises(InputError, match="no boxes"):
        classifier.predict(squares()).to_supervision()
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(MachineError, match=r"vitexport\[track\]"):
        model.session(track=True)
    assert model.session(classes="red").push(squares(red=(50, 50), blue=(90, 90))).detections.labels == [
        "red"
    ]


def test_a_classifier_and_a_segmenter_keep_classes_too(vit_bundle, segmenter):
    model, image = vitexport.load(vit_bundle), blobs(1)
    ranked = model.predict(image, top=10).top
    assert model.predict(image, classes=f"{ranked[9].label},{ranked[6].label}").top == ranked[6::3]

    model = vitexport.load(segmenter)
    whole = model.predict(image)
    one = model.predict(image, classes=whole.classes[1].label)
    assert (one.classes, model.task.captions(one)) == (whole.classes[1:2], model.task.captions(whole)[1:2])
    is_tinted = (np.asarray(model.draw(image, one)) != np.asarray(image)).any(axis=2)
    assert np.array_equal(is_tinted[20:], (whole.mask == one.classes[0].index)[20:])


def test_drawing_leaves_the_image_and_supervision_takes_the_result(model):
    import supervision

    session, image = model.session(line=GATE), squares(red=(40, 80), blue=(150, 80))
    first, second = session.push(image), session.push(image)
    drawn = model.draw(image, second)
    assert drawn.getpixel((96, 120)) == YELLOW and image.getpixel((96, 120)) == (0, 0, 0)
    assert np.array_equal(model.draw(np.asarray(image)[..., ::-1], second, bgr=True), drawn)
    with pytest.raises(InputError, match="no result to draw"):
        model.draw(image, None)
    theirs = second.to_supervision()
    assert (theirs.tracker_id.tolist(), theirs["class_name"].tolist()) == ([1, 2], ["red", "blue"])
    np.testing.assert_allclose(theirs.xyxy, [(24, 64, 56, 96), (134, 64, 166, 96)], atol=2)
    assert first.to_supervision().tracker_id.tolist() == [-1, -1]
    assert supervision.LabelAnnotator().annotate(Image.new("RGB", image.size), theirs).getbbox()
    assert len(model.predict(squares()).to_supervision()) == 0
