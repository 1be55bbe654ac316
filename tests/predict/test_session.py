"""Frames that the caller captures, for an image model. test_clips.py has a video model's."""

import json
import time
from threading import Event

import av
import numpy as np
import pytest

import vitexport
from tests.support.client import encoded
from tests.support.drawing import blobs
from vitexport import InputError

FRAMES = np.stack([blobs(seed) for seed in range(5)])


@pytest.fixture(scope="module")
def model(vit_bundle):
    return vitexport.load(vit_bundle, threads=1)


def test_each_form_of_a_frame(model):
    session, wanted, before = model.session(), model.predict(FRAMES[0]).top, time.time()
    forms = FRAMES[0], blobs(0), encoded(blobs(0)), av.VideoFrame.from_ndarray(FRAMES[0])
    results = [*map(session.push, forms), session.push(FRAMES[0, ..., ::-1], 750.5, True)]
    assert [each.top for each in results] == [wanted] * 5
    assert 0 == results[0].time < results[1].time < results[-1].time == 750.5
    assert before - 0.01 < results[0].timestamp < time.time() and results[0].latency_ms > 0
    assert set(json.loads(json.dumps(results[0].to_dict()))) == {"top", "time", "timestamp", "latency_ms"}


def test_a_bad_frame_is_refused_and_does_not_count(model):
    session = model.session(every=2)
    for wrong in ((None,), (FRAMES,), (FRAMES[0], float("nan")), (FRAMES[0], "now")):
        with pytest.raises(InputError):
            session.push(*wrong)
    assert [bool(session.push(each)) for each in FRAMES] == [True, False, True, False, True]


def test_stream_takes_any_iterator_and_reads_nothing_ahead(model, videos):
    wanted, left = [each.top for each in model.predict(list(FRAMES))], iter(FRAMES)
    assert next(model.stream(left)).top == wanted[0] and len(list(left)) == 4
    for frames in (FRAMES, list(FRAMES), map(blobs, range(5))):
        assert [each.top for each in model.stream(frames)] == wanted
    assert [each.top for each in model.stream(FRAMES[..., ::-1], bgr=True)] == wanted
    assert [bool(each.error) for each in model.stream([FRAMES[0], None, FRAMES[1]])] == [False, True, False]
    with av.open(videos / "0/0.mp4") as video:
        got = [(round(each.time, 6), each.top) for each in model.stream(video.decode(video=0), duration=0.35)]
    assert got == [
        (round(each.time, 6), each.top) for each in model.stream(videos / "0/0.mp4", duration=0.35)
    ]
    stop = Event()
    assert [stop.set() for _ in model.stream(FRAMES, stop=stop)] == [None]


@pytest.mark.parametrize(
    "wrong", [(FRAMES[0],), (blobs(0),), (b"ab",), (7,), (FRAMES, FRAMES), (FRAMES, "a.png")]
)
def test_what_is_no_iterator_of_frames(wrong, model):
    with pytest.raises(InputError, match="iterator of frames"):
        next(model.stream(*wrong))


def test_to_dict_is_the_commands_json(vit_bundle, cli, photos):
    def printed(*arguments):
        return json.loads(cli(*arguments, "--json").out)

    path, image = vit_bundle.path, photos / "000.png"
    assert vitexport.load(path).predict(image).to_dict() == printed("predict", path, image)
    assert vitexport.check(path, precision="fp32").to_dict() == printed("check", path, "--precision", "fp32")
    assert [each.to_dict() for each in vitexport.list_models()] == printed("models")
    types = [
        name for name in vitexport.__all__ if name[0].isupper() and not name.endswith(("Error", "Warning"))
    ]
    others = {name for name in types if not hasattr(getattr(vitexport, name), "to_dict")}
    assert others == {"Predictor", "ClusterPredictor", "Session", "Detections"}


def test_an_embedding_that_is_in_no_file_is_in_the_dict():
    embedding = np.array([0.5, 2], np.float32)
    assert vitexport.Prediction(None, [], embedding=embedding).to_dict() == {"embedding": [0.5, 2]}
    assert vitexport.Prediction(None, [], embedding=embedding, row=0).to_dict() == {"row": 0}
