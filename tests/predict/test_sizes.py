"""One predictor for several input sizes, here made of two bundles."""

from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from PIL import ExifTags, Image
from torch import nn

import vitexport
from tests.support.cameras import FakeMjpegCamera
from tests.support.client import Client, encoded
from tests.support.drawing import blobs, write_video
from tests.support.loading import pipeline_of
from vitexport import InputError, Prediction, Predictor
from vitexport.bundle.preprocessing import nearest
from vitexport.media.sources import Reader
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.predict.run import Stream

WIDE, TALL = (16, 32), (32, 16)
LANDSCAPE, PORTRAIT = blobs(0, (400, 300)), blobs(1, (300, 400))


class Built(dict):
    def __missing__(self, size):
        raise InputError(f"No engine was built for {size}.", "Build one.")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    def load(size):
        module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 32, 4))
        folder = tmp_path_factory.mktemp("size")
        return vitexport.load(vitexport.export(module, output=folder, size=size, batch="1:4"), threads=1)

    return {size: load(size) for size in (WIDE, TALL)}


def joined(alone, *built):
    tasks = [each.task for each in alone.values()]
    return Predictor(tasks, Built({size: pipeline_of(alone[size]) for size in built}))


def scores(predictions):
    return pytest.approx([each.top[0].score for each in predictions], abs=1e-5)


@pytest.mark.parametrize(
    ("image", "wanted"), [((9, 10), 0), ((10, 9), 1), ((7, 7), 0), ((1, 900), 2), ((5, 15), 0), ((5, 16), 2)]
)
def test_the_nearest_proportions_and_the_first_on_a_tie(image, wanted):
    sizes = [
        make_preprocessing(size, None, "bilinear", HALF, HALF) for size in ((48, 72), (72, 48), (12, 72))
    ]
    assert nearest(sizes, image) is sizes[wanted]


@pytest.mark.parametrize("decode", ["exact", "fast"])
def test_each_image_goes_to_its_size_and_keeps_its_place(decode, alone):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    turned = encoded(LANDSCAPE, "jpeg", exif=exif)
    given = [(LANDSCAPE, WIDE), (turned, TALL), (np.asarray(PORTRAIT), TALL), (encoded(LANDSCAPE), WIDE)] * 2
    model, images = joined(alone, WIDE, TALL), [image for image, _ in given]
    wanted = scores(alone[size].predict(image, decode=decode) for image, size in given)
    for got in (model.predict(images, decode=decode), model.stream(images, decode=decode)):
        assert [each.top[0].score for each in got] == wanted
    batch = model.preprocess(turned, decode=decode)[None]
    assert np.array_equal(model.run(batch), alone[TALL].run(batch))


def test_views_go_by_the_first_frame(alone):
    frames, model = [PORTRAIT, LANDSCAPE], joined(alone, WIDE, TALL)
    assert model.predict([frames], views=2) == alone[TALL].predict([frames], views=2)


def test_all_of_a_streams_clips_go_by_its_first_frame(alone):
    run = joined(alone, WIDE, TALL).configure()
    reader = Reader([each.model_copy(update={"frames": 2}) for each in run.reader.sizes])
    frames = map(reader.frame, (PORTRAIT, LANDSCAPE, LANDSCAPE))
    samples = [job() for job in Stream(replace(run, reader=reader), Prediction(None, [])).sliding(frames)]
    assert [np.shape(each.input) for each in samples] == [(2, 3, *TALL)] * 2
    assert samples[0].input[1] is samples[1].input[0] and samples[0].state is samples[1].state


def test_a_size_that_cannot_run_is_only_that_images_error(alone, vit_bundle, tmp_path, monkeypatch):
    model = joined(alone, TALL)
    LANDSCAPE.save(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", [LANDSCAPE] * 2)
    PORTRAIT.save(tmp_path / "c.png")
    for options, errors in (({}, 3), ({"views": "2x2"}, 2)):
        *failed, last = model.stream(tmp_path, **options)
        assert ["No engine" in each.error for each in failed] == [True] * errors and last.top
    assert [bool(each.error) for each in model.stream([LANDSCAPE, PORTRAIT])] == [True, False]
    with closing(FakeMjpegCamera(fps=100)) as camera, closing(model.stream(camera.url)) as stream:
        assert [(each.camera, "No engine" in each.error) for each in islice(stream, 2)] == [(0, True)] * 2
    monkeypatch.setattr("vitexport.api.serve.load", lambda *_, **__: model)
    monkeypatch.setattr(model, "close", lambda: None)
    with vitexport.serve(vit_bundle, port=0) as server:
        replies = [Client(server.url)("/predict", encoded(each)) for each in (LANDSCAPE, PORTRAIT)]
    assert [each.status for each in replies] == [400, 200] and "No engine" in replies[0].json["error"]
