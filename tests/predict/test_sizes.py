"""One bundle of several input sizes: predicting, serving and packing."""

import shutil
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton
from PIL import ExifTags, Image
from torch import nn

import vitexport
from tests.support.cameras import FakeMjpegCamera
from tests.support.client import Client, encoded
from tests.support.drawing import blobs, write_video
from tests.support.triton import parse_config
from vitexport import Prediction, Predictor
from vitexport.bundle.preprocessing import nearest
from vitexport.media.sources import Reader
from vitexport.media.transforms import HALF, make_preprocessing
from vitexport.predict.run import Stream

WIDE, TALL = (16, 32), (32, 16)
LANDSCAPE, PORTRAIT = blobs(0, (400, 300)), blobs(1, (300, 400))


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """It scores the same image differently at each size."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 32, 4))
    folder = tmp_path_factory.mktemp("sizes") / "two"
    return vitexport.export(
        module, output=folder, size=["16x32", "32x16"], batch="1:4", preprocessing="imagenet"
    )


@pytest.fixture(scope="module")
def model(sized):
    return vitexport.load(sized, threads=1)


@pytest.fixture(scope="module")
def alone(model):
    """For each size, a predictor that knows no other."""
    return {each.spec.size: Predictor([each]) for each in model.pipelines}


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
def test_each_image_goes_to_its_size_and_keeps_its_place(decode, model, alone):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    turned = encoded(LANDSCAPE, "jpeg", exif=exif)
    given = [(LANDSCAPE, WIDE), (turned, TALL), (np.asarray(PORTRAIT), TALL), (encoded(LANDSCAPE), WIDE)] * 2
    images = [image for image, _ in given]
    wanted = scores(alone[size].predict(image, decode=decode) for image, size in given)
    for got in (model.predict(images, decode=decode), model.stream(images, decode=decode)):
        assert [each.top[0].score for each in got] == wanted
    batch = model.preprocess(turned, decode=decode)[None]
    assert np.array_equal(model.run(batch), alone[TALL].run(batch))


def test_views_go_by_the_first_frame(model, alone):
    frames = [PORTRAIT, LANDSCAPE]
    assert model.predict([frames], views=2) == alone[TALL].predict([frames], views=2)


def test_all_of_a_streams_clips_go_by_its_first_frame(model):
    run = model.configure()
    reader = Reader([each.model_copy(update={"frames": 2}) for each in run.reader.sizes])
    frames = map(reader.frame, (PORTRAIT, LANDSCAPE, LANDSCAPE))
    samples = [job() for job in Stream(replace(run, reader=reader), Prediction(None, [])).sliding(frames)]
    assert [np.shape(each.input) for each in samples] == [(2, 3, *TALL)] * 2
    assert samples[0].input[1] is samples[1].input[0] and samples[0].state is samples[1].state


def test_a_size_that_cannot_run_is_only_that_images_error(sized, fake_gpu, tmp_path, tmp_path_factory):
    copy = shutil.copytree(sized.path, tmp_path_factory.mktemp("built") / "two")
    vitexport.build_engine(copy, precision="fp32", size="32x16")
    model, missing = vitexport.load(copy), "16x32, which has no fp32 engine"
    LANDSCAPE.save(tmp_path / "a.png")
    write_video(tmp_path / "b.mp4", [LANDSCAPE] * 2)
    PORTRAIT.save(tmp_path / "c.png")
    for options, errors in (({}, 3), ({"views": "2x2"}, 2)):
        *failed, last = model.stream(tmp_path, **options)
        assert [missing in each.error for each in failed] == [True] * errors and last.top
    assert [bool(each.error) for each in model.stream([LANDSCAPE, PORTRAIT])] == [True, False]
    with closing(FakeMjpegCamera(fps=100)) as camera, closing(model.stream(camera.url)) as stream:
        assert [(each.camera, missing in each.error) for each in islice(stream, 2)] == [(0, True)] * 2
    model.close()
    with vitexport.serve(copy, port=0) as server:
        replies = [Client(server.url)("/predict", encoded(each)) for each in (LANDSCAPE, PORTRAIT)]
    assert [each.status for each in replies] == [400, 200] and missing in replies[0].json["error"]


def test_each_size_is_packed_served_and_checked(sized, model, cli, tmp_path):
    refused = cli("pack", sized.path, "--for", "triton")
    assert (refused.code, "Pass one of 16x32, 32x16 as --size" in refused.err) == (2, True)
    with (
        vitexport.serve(sized, port=0) as server,
        triton.InferenceServerClient(Client(server.url).address) as own,
    ):
        assert [each["name"] for each in own.get_model_repository_index()] == ["two-16x32", "two-32x16"]
        for size, image in (("16x32", LANDSCAPE), ("32x16", PORTRAIT)):
            assert cli("pack", sized.path, "--for", "triton", "--size", size).code == 0
            folder, batch = tmp_path / f"triton/two-{size}", model.preprocess(image)[None]
            config = parse_config((folder / "config.pbtxt").read_text())
            assert tuple(config.input[0].dims) == batch.shape[1:]
            assert [each.name for each in folder.glob("1/*.data")], "the shared weights go along"
            (packed,) = onnxruntime.InferenceSession(folder / "1/model.onnx").run(None, {"input": batch})
            given = triton.InferInput("input", batch.shape, "FP32").set_data_from_numpy(batch)
            served = own.infer(config.name, [given]).as_numpy("logits")
            np.testing.assert_allclose([packed, served], [model.run(batch)] * 2, atol=1e-5)
            assert cli("check-pack", folder, "--url", server.url).code == 0
