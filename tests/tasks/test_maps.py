"""Masks and depth maps: their resampling, their files, their gates and their mIoU."""

import io
import json
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image
from torch.nn import functional

import vitexport
from tests.support import dense
from tests.support.drawing import blobs, difference, write_video
from tests.support.memory import traced_peak
from vitexport import Prediction
from vitexport.bundle.graphs import TensorSpec
from vitexport.media.transforms import HALF, make_preprocessing, uncropped
from vitexport.media.video.reading import read_frames
from vitexport.tasks import task_of
from vitexport.tasks.resampling import resampled, taps_for
from vitexport.tasks.rows import RowFormat, with_stride
from vitexport.tasks.segment import best_class
from vitexport.verify.checks import new_drift
from vitexport.verify.gates import Budget

RECIPE = make_preprocessing((32, 32), None, "bilinear", HALF, HALF)
sizes = st.tuples(st.integers(2, 12), st.integers(2, 12))


@pytest.fixture
def narrow_bands(monkeypatch):
    monkeypatch.setattr("vitexport.tasks.resampling._PIXELS_AT_ONCE", 200)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(sizes, st.tuples(st.integers(1, 60), st.integers(1, 60)), st.integers(0, 99))
@pytest.mark.usefixtures("narrow_bands")
def test_resampling_is_pytorchs(grid, size, seed):
    logits = np.random.default_rng(seed).normal(np.arange(6)[:, None, None] / 2, 1, (6, *grid)).astype("f4")
    for kind in ("bicubic", "bilinear"):
        wanted = functional.interpolate(torch.tensor(logits[None]), size, mode=kind)[0].numpy()
        taps = taps_for(grid, size, RECIPE, kind)
        np.testing.assert_allclose(resampled(logits[0], *taps), wanted[0], atol=1e-4)
    chosen = np.take_along_axis(wanted, best_class(logits, *taps)[None].astype(int), 0)[0]
    np.testing.assert_allclose(chosen, wanted.max(0), atol=1e-4)


@pytest.mark.parametrize(("how", "columns"), [("letterbox", slice(8, 24)), ("letterbox-corner", slice(16))])
def test_a_letterboxs_padding_is_left_out(how, columns):
    values = np.random.default_rng(0).random((32, 32), np.float32)
    found = resampled(values, *taps_for((32, 32), (32, 16), uncropped(RECIPE, how), "bilinear"))
    np.testing.assert_allclose(found, values[:, columns], atol=1e-6)


def test_a_large_map_is_thinned_to_whole_pixels_in_every_column():
    outputs = TensorSpec(name="few", shape=(3,)), TensorSpec(name="map", shape=(40, 90, 120))
    flat = RowFormat(tuple(map(with_stride, outputs)))
    row = np.concatenate([[1, 2, 3], np.tile(np.arange(90 * 120), 40)])
    few, kept = flat.thinned.split(thin := flat.thin(row)).values()
    assert few.tolist() == [1, 2, 3] and kept.size <= 1 << 17 and (kept == kept[0]).all()
    assert len(set(kept[0] % 120)) == 120 and flat.thin(thin) is thin


def test_masks_are_saved_at_the_images_size(cli, segmenter, tmp_path):
    (image := blobs(7, (50, 70))).save(tmp_path / "a.png")
    line = json.loads(
        cli("predict", segmenter.path, "a.png", "-o", "out", "--json", "--annotate", "b.png").out
    )
    saved = Image.open(line["mask"])
    assert (line["mask"], saved.mode, saved.size) == ("out/a.mask.png", "P", (50, 70))
    np.testing.assert_array_equal(saved, vitexport.load(segmenter).predict(image).mask)
    areas = dict(zip(*np.unique(saved, return_counts=True), strict=True))
    assert {each["index"]: each["area"] for each in line["classes"]} == areas and len(areas) > 1
    assert difference(Image.open("b.png"), image).mean() > 10
    assert "is no folder" in cli("predict", segmenter.path, "a.png", "-o", "a.png").err


def test_check_reads_label_pngs(segmenter, tmp_path):
    (tmp_path / "images").mkdir(), (tmp_path / "masks").mkdir()
    model, both, either = vitexport.load(segmenter), np.zeros(4), np.zeros(4)
    for seed in range(3):
        (image := blobs(seed)).save(tmp_path / "images" / f"{seed}.bmp")
        truth = (mask := model.predict(image).mask).copy()
        truth[:20], truth[-9:] = 1, 255
        Image.fromarray(truth).save(tmp_path / "masks" / f"{seed}.png")
        ours, theirs = (each[:-9, :, None] == np.arange(4) for each in (mask, truth))
        both, either = both + (ours & theirs).sum((0, 1)), either + (ours | theirs).sum((0, 1))
    report = vitexport.check(segmenter, data=tmp_path)
    wanted = np.mean(both[either > 0] / either[either > 0])
    assert report.samples == 3 and report.reference_metrics["miou"] == pytest.approx(wanted)
    assert report.stages[1].metrics["miou"] == pytest.approx(wanted, abs=0.01)


def test_the_gate_sees_two_classes_swapped(segmenter):
    wanted = segmenter.references()[1]
    for order, passes in (([0, 1, 2, 3], True), ([1, 0, 2, 3], False)):
        drift = new_drift(segmenter.manifest)
        drift.add(wanted.reshape(len(wanted), 4, -1)[:, order].reshape(wanted.shape), wanted)
        assert (Budget(0.97, False).judge_new(drift).passed, drift.top1_agreement > 0.6) == (passes, passes)


def task_with(bundle, output, **fields):
    graph = bundle.manifest.graph.model_copy(update={"outputs": (output,)})
    return task_of(bundle.manifest.model_copy(update={"graphs": (graph,), **fields}))


def test_a_lone_map_is_a_foreground(segmenter):
    task = task_with(segmenter, TensorSpec(name="logits", shape=(1, 1, 2, 2)), classes=2)
    logits = np.array([[[-1, 2], [0.5, -3]]], np.float32)
    found = task.decode({"logits": logits}, Prediction(None, [], size=(2, 2)), 1)
    assert found.mask.tolist() == [[0, 1], [1, 0]]


def test_depth_is_saved_for_each_frame_and_drawn(cli, dense_bundle, tmp_path):
    bundle = dense_bundle("depth", partial(dense.Mapper, 1), task="depth", uint8_input=True)
    write_video(tmp_path / "in.mp4", [blobs(1), blobs(2)])
    printed = cli(
        "predict", bundle.path, "in.mp4", "-o", "out", "--json", "--annotate", "out.mp4", "--decode", "exact"
    )
    files = [json.loads(line)["depth"] for line in printed.out.splitlines()]
    assert files == ["out/in.00000000.depth.npy", "out/in.00000100.depth.npy"]
    frame, drawn = (list(read_frames(tmp_path / name))[1].image for name in ("in.mp4", "out.mp4"))
    depth = np.load(files[1])
    assert (depth.dtype, depth.shape) == (np.float32, (80, 96))
    np.testing.assert_array_equal(depth, vitexport.load(bundle).predict(frame).depth)
    assert np.corrcoef(np.asarray(drawn.convert("L"))[30:].ravel(), depth[30:].ravel())[0, 1] > 0.95
    drift, wanted = new_drift(bundle.manifest), bundle.references()[1]
    drift.add(wanted[:, ::-1], wanted)
    assert drift.top1_agreement < 0.6 and not Budget(0.97, False).judge(drift).passed


@pytest.mark.parametrize("size", [(2000, 1500), (1, 100_000), (100_000, 1)])
@pytest.mark.parametrize("name", ["segment", "depth"])
def test_a_large_map_takes_little_more_memory_than_itself_and_no_more_than_it_states(name, size, segmenter):
    (output,) = segmenter.manifest.outputs
    output = TensorSpec(name="depth", shape=output.shape[1:]) if name == "depth" else output
    task = task_with(segmenter, output.in_batches(range(1, 2)), task=name)
    row = np.random.default_rng(0).normal(size=task.flat.width).astype(np.float32)
    for saved in (False, True):
        with traced_peak() as peak:
            prediction = task.decode(task.flat.split(row), Prediction(None, [], size=size), 1)
            task.draw(prediction, Image.new("RGB", (96, 80)))
            if saved:
                task.save(prediction, io.BytesIO())
        assert peak() < task.result_bytes(size, saved=saved)
    assert task.result_bytes((8000, 8000), saved=False) < 300e6
