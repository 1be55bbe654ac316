"""`then`: each box's result is what the second model gives when it is asked by hand."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import vitexport
from tests.support import dense, sweep
from tests.support.drawing import blobs, difference
from tests.support.loading import pipeline_of
from tests.support.traffic import passing_squares, squares
from vitexport import InputError, VitexportWarning
from vitexport.predict import second_model

IMAGE = squares(red=(30, 40), green=(100, 70), blue=(186, 120))


@pytest.fixture(scope="module")
def model(squares_bundle):
    return vitexport.load(squares_bundle, threads=1)


def calls_of(runner):
    """The size of each batch that it is given from now on."""
    sizes, infer = [], runner.infer
    runner.infer = lambda feeds: sizes.append(len(next(iter(feeds.values())))) or infer(feeds)
    return sizes


def test_a_classifier_sees_all_of_each_box_in_batches(detector, merging_bundle):
    first, second, image = vitexport.load(detector), vitexport.load(merging_bundle), blobs(3, (120, 160))
    preprocessing, sizes = merging_bundle.manifest.preprocessing, calls_of(pipeline_of(second).runners[0])
    boxes = first.predict(image, then=second, threshold=0.1, top=2).boxes
    shown = [it for it in boxes if it.box[0] < 120 and it.box[2] > 0]
    assert preprocessing.crops and any(min(it.box) < 0 for it in shown)
    assert sizes[0] == 3 and sum(sizes) == len(shown) == sum(it.then is not None for it in boxes)
    for box in shown:
        squashed = np.asarray(box.crop(image).resize(preprocessing.size[::-1], 3), np.float32) / 255
        sample = ((squashed - preprocessing.mean) / preprocessing.std).transpose(2, 0, 1)
        odds = np.exp(second.run(sample[None])[0])
        assert [it.score for it in box.then.top] == pytest.approx(
            np.sort(odds / odds.sum())[:-3:-1], rel=1e-3
        )


def test_a_track_is_classified_again_each_second_or_once_it_has_grown(model, vit_bundle):
    second = vitexport.load(vit_bundle)
    sizes, session = calls_of(pipeline_of(second).runners[0]), model.session(track=True, then=second)
    found = [session.push(each, at / 8) for at, each in enumerate(passing_squares())]
    assert [each.boxes[0].then.time * 8 for each in found] == [0] + [1] * 8 + [9] * 8 + [17] * 3
    assert sum(sizes) == 3 * 4
    session, image = model.session(track=True, then=second), squares(red=(96, 64))
    nearer = [image] * 3 + [image.resize(image.size, box=(24, 16, 168, 112))]
    assert [session.push(it, at / 8).boxes[0].then.time * 8 for at, it in enumerate(nearer)] == [0, 1, 1, 3]


def test_the_command_with_a_video_whose_frames_are_decoded_fast(
    cli, squares_bundle, vit_bundle, squares_clip
):
    command = "predict", squares_bundle.path, squares_clip, "--then", vit_bundle.path, "--duration", 0.1
    outcome = cli(*command, "--decode", "fast", "--json", "--csv", "seen.csv")
    then = json.loads(outcome.out)["boxes"][0]["then"]
    assert outcome.err.count("fp32.onnx") == 2 and len(then["top"]) == 5
    assert f",{then['top'][0]['score']}," in Path("seen.csv").read_text()
    assert f"red 98.2%, {then['top'][0]['label']} " in cli(*command).out


def test_a_bundle_is_loaded_once_with_the_first_models_options(detector, vit_bundle, segmenter):
    with pickle.loads(pickle.dumps(vitexport.load(detector, precision="int8"))) as first:
        second = first.second(vit_bundle)
        assert second is first.second(str(vit_bundle.path))
        assert (second.precision, first.second(segmenter).precision) == ("int8", "fp32")
    with pytest.raises(InputError, match="closed"):
        second.predict(IMAGE)


def test_an_embedder_runs_on_every_frame(model, dense_bundle):

    bundle = dense_bundle("embedder", dense.Embedder, task="embed", crop="squash")
    session = model.session(track=True, then=bundle)
    *_, last = (session.push(each, at / 8) for at, each in enumerate([IMAGE] * 3))
    wanted = vitexport.load(bundle).predict([each.crop(IMAGE) for each in last.boxes])
    np.testing.assert_allclose(
        [it.then.embedding for it in last.boxes], [it.embedding for it in wanted], 1e-5
    )
    assert last.boxes[0].then.time == 0.25 and len(last.to_dict()["boxes"][0]["then"]["embedding"]) == 32


def test_sam_encodes_a_frame_once_and_is_prompted_with_each_box(model, sam_bundle):
    sam = vitexport.load(sam_bundle)
    encoded, found = calls_of(pipeline_of(sam).runners[0]), model.predict(IMAGE, then=sam)
    assert encoded == [1] and len(found.boxes) == 3
    for box in found.boxes:
        wanted = sam.predict(IMAGE, box=np.clip(box.box, 0, IMAGE.size * 2)).boxes[0]
        assert np.array_equal(box.then.boxes[0].mask, wanted.mask) and wanted.mask.any()
        assert np.array_equal(box.then.to_supervision().mask, wanted.mask[None])
    assert found.to_dict()["boxes"][0]["then"]["boxes"][0]["mask"]["size"] == [128, 192]
    assert difference(model.draw(IMAGE, found), model.draw(IMAGE, model.predict(IMAGE))).any()


def test_vitpose_takes_its_own_crop_of_each_box(model, tmp_path):
    sweep.saved("VitPoseForPoseEstimation", tmp_path / "model", **sweep.vitpose())
    pose = vitexport.load(vitexport.export(f"hf:{tmp_path / 'model'}", output=tmp_path / "pose", batch="1:4"))
    sizes, found = calls_of(pipeline_of(pose).runners[0]), model.predict(IMAGE, then=pose)
    assert sizes == [3]
    for box in found.boxes:
        wanted = pose.predict(IMAGE, box=np.clip(box.box, 0, IMAGE.size * 2)).boxes[0]
        np.testing.assert_allclose(box.then.boxes[0].keypoints, wanted.keypoints, atol=0.05)


def test_both_models_on_a_fake_gpu(fake_gpu, squares_bundle, squares_clip, tmp_path):
    sources = squares_bundle.path, Path(__file__).parents[1] / "gpu/bundle"
    first, second = (shutil.copytree(each, tmp_path / str(at)) for at, each in enumerate(sources))
    wanted = list(vitexport.load(first).stream(squares_clip, then=second, top=1))
    for each in (first, second):
        vitexport.build_engine(each, precision="fp32")
    with vitexport.load(first) as model:
        found = list(model.stream(squares_clip, then=second, top=1))
        assert model.backend == model.second(second).backend == "tensorrt"
    ours, theirs = ([box.then.top[0].score for it in each for box in it.boxes] for each in (found, wanted))
    assert len(ours) == 60 and ours == pytest.approx(theirs, rel=1e-3)


def test_what_cannot_be_a_second_model_and_too_many_boxes(
    model, segmenter, detector, vit_bundle, monkeypatch
):
    for each in (segmenter, detector):
        with pytest.raises(InputError, match="Pass a classifier"):
            model.predict(IMAGE, then=each)
    monkeypatch.setattr(second_model, "MOST_BOXES", 2)
    with pytest.warns(VitexportWarning, match="only the best 2 boxes"):
        assert [bool(it.then) for it in model.predict(IMAGE, then=vit_bundle).boxes] == [True, True, False]
