"""Token reuse, from the export to a camera's results."""

import json
import shutil
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import vitexport
from tests.support import dense, scenes, tiny
from tests.support.graphs import assert_same
from vitexport import GateError, InputError, VitexportWarning
from vitexport.backends import reuse
from vitexport.backends.tensorrt.cuda import DeviceArray
from vitexport.bundle import editing, open_bundle
from vitexport.data.stretches import choose_stretches
from vitexport.stages.reuse import add_reuse


@pytest.fixture(scope="module")
def model(reuse_bundle):
    with vitexport.load(reuse_bundle) as loaded:
        yield loaded


def follow(model, frames, fps=30, **options):
    """Each frame's work, and its embedding's distance from the whole model's, in units of two rooms'."""
    session = model.session(**options)
    found = [session.push(frame, index / fps) for index, frame in enumerate(frames)]
    wanted = [each.embedding for each in model.predict([*frames, scenes.room(1)])]
    apart = np.linalg.norm(wanted[0] - wanted[-1])
    errors = [np.linalg.norm(it.embedding - exact) / apart for it, exact in zip(found, wanted, strict=False)]
    return [each.work for each in found], np.array(errors)


def test_every_file_is_gated_and_its_graphs_share_their_weights(reuse_bundle):
    manifest = reuse_bundle.manifest
    assert list(manifest.reuse) == [
        "fp32.onnx",
        "fp16.onnx",
        "int8-cpu.onnx",
        "int8.onnx",
        "int8-fallback.onnx",
    ]
    for name, made in manifest.reuse.items():
        assert made.patches == (7, 15, 23) and 0 < made.work < 0.6
        assert (made.check.passed, made.check.samples, made.check.reference) == (
            True,
            24,
            "fp32.onnx on every frame",
        )
        (weights,) = {manifest.files[each].weights for each in made.files(name)}
        assert manifest.files[weights].size < 1.05 * manifest.files[name].size
    assert {each.dtype for each in manifest.reuse["fp16.onnx"].state} == {"float16"}


def test_only_what_moves_is_computed(model):
    work, errors = follow(model, scenes.crossing(5))
    assert (work[0], work[4], max(work[1:]) < 0.5, errors[0] < 1e-5) == (1, 0, True, True)
    assert errors.max() < 0.15
    work, errors = follow(model, scenes.crossing(5), reuse=False)
    assert (set(work), errors.max()) == ({None}, 0)


def test_a_small_object_that_enters_slowly_is_seen(model, reuse_bundle):
    threshold = reuse_bundle.manifest.reuse["fp32.onnx"].threshold
    black = np.zeros_like(scenes.room())
    frames = [scenes.with_square(black, left, side=4, level=60) for left in range(-4, 5)]
    assert np.mean(frames[-1][32:48, :16]) < 4, "the mean of its patch would hide it"
    work, _ = follow(model, frames)
    assert work[1 + int(threshold // 15)] == 7 / 48
    assert 1 not in work[1:]


def test_sensor_noise_costs_nothing(model, reuse_bundle):
    sigma = reuse_bundle.manifest.reuse["fp32.onnx"].threshold / 2
    noise = np.random.default_rng(0).normal(0, sigma, (10, *scenes.SIZE, 3))
    work, _ = follow(model, list((scenes.room() + noise).clip(0, 255).astype(np.uint8)))
    assert work == [1] + [0] * 9


@pytest.mark.parametrize("change", ["pan", "cut", "light"])
def test_when_all_changes_the_whole_model_runs(change, model):
    stripes = scenes.room() // 2 + (np.arange(128) // 8 % 2 * 120).astype(np.uint8)[:, None]
    frames = {
        "pan": [np.roll(stripes, 3 * step, axis=1) for step in range(4)],
        "cut": list(map(scenes.room, range(2, 6))),
        "light": [scenes.room() // 2 + 40 * step for step in range(4)],
    }[change]
    work, errors = follow(model, frames)
    assert work == [1] * 4 and errors.max() < 1e-5


def test_a_slow_drift_adds_up(model, reuse_bundle):
    threshold = int(reuse_bundle.manifest.reuse["fp32.onnx"].threshold)
    work, _ = follow(model, [scenes.room() // 2 + step for step in range(threshold + 2)])
    assert work[:threshold] == [1] + [0] * (threshold - 1) and 1 in work[threshold:]


@pytest.mark.parametrize(("fps", "period"), [(1000, 60), (2, 4)])
def test_no_result_is_older_than_sixty_frames_or_two_seconds(fps, period, model):
    session = model.session()
    work = [session.push(scenes.room(), index / fps).work for index in range(2 * period + 1)]
    assert np.flatnonzero(work).tolist() == [0, period, 2 * period]


def test_sessions_keep_their_own_state_and_their_results_their_own_memory(model):
    scene, alone = [scenes.crossing(seed, 6) for seed in (5, 6)], []
    for frames in scene:
        session = model.session()
        alone.append([session.push(frame, 0).embedding for frame in frames])
    sessions = model.session(), model.session()
    for index in range(6):
        for session, frames, wanted in zip(sessions, scene, alone, strict=True):
            found = session.push(frames[index], 0).embedding
            assert np.array_equal(found, wanted[index])
            found[:] = 0


def test_a_failed_run_leaves_no_half_written_state(model, monkeypatch):
    session, frames = model.session(), scenes.crossing(5, 3)
    session.push(frames[0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reuse, "update", lambda *_: 1 / 0)
        session.push(frames[1])
    assert session.push(frames[2]).work == 1


def test_photos_are_never_reused(model, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path in paths:
        Image.fromarray(scenes.room()).save(path)
    for found in (model.predict(paths), model.stream(tmp_path), model.stream(iter(paths))):
        assert [each.work for each in found] == [None] * 3


def test_the_commands_show_the_work(reuse_bundle, reuse_videos, cli):
    def work(*more):
        lines = cli(
            "predict", reuse_bundle.path, reuse_videos / "0.mp4", "--json", "--precision", "int8", *more
        ).out
        return [json.loads(line).get("work") for line in lines.splitlines()]

    assert (found := work())[0] == 1 and 0 < np.mean(found) < 0.6
    assert set(work("--no-reuse")) == {None}
    shown = cli("info", reuse_bundle.path).out
    assert "Reuse    fp32.onnx does " in shown and "Its mean cosine is " in shown


def test_bench_times_a_video_with_and_without_it(reuse_bundle, reuse_videos, cli, monkeypatch):
    monkeypatch.setattr("vitexport.verify.timing.peak_megabytes", lambda *_: None)
    shown = cli(
        "bench", reuse_bundle.path, "--precision", "fp32", "--runs", 3, "--input", reuse_videos / "0.mp4"
    ).out
    assert "\nfp32 with reuse " in shown and "% in fp32 with reuse." in shown


def test_metrics_count_a_cameras_work(reuse_bundle, reuse_videos):
    with vitexport.serve(reuse_bundle, reuse_videos / "0.mp4", port=0) as server:
        with urlopen(f"{server.url}/events") as events:
            lines = (line for line in events if line.startswith(b"data"))
            assert any(json.loads(next(lines)[5:])["work"] < 1 for _ in range(20))
        lines = urlopen(f"{server.url}/metrics").read().decode().splitlines()
    results, work = (
        next(float(line.split()[-1]) for line in lines if line.startswith(f"vitexport_camera_{name}"))
        for name in ("latency_seconds_count", "work_total")
    )
    assert 1 <= work < results


def test_openvino_gives_the_same(model, reuse_bundle):
    frames = scenes.crossing(5, 6)
    with vitexport.load(reuse_bundle, backend="openvino") as other:
        for ours, theirs in zip(model.stream(iter(frames)), other.stream(iter(frames)), strict=True):
            assert ours.work == theirs.work
            assert_same(theirs.embedding, ours.embedding, 1e-4)


def test_on_a_gpu_the_state_stays_there(model, reuse_bundle, fake_gpu, tmp_path, monkeypatch):
    engine = vitexport.build_engine(shutil.copytree(reuse_bundle, tmp_path / "copy"), frame="128x96")
    assert [name for name, check in engine.checks.items() if check.passed] == [
        f"engines/fp16{each}.engine"
        for each in ("", "-reuse-7", "-reuse-15", "-reuse-23", "-reuse-all", "-frame-128x96")
    ]
    clip = scenes.write(tmp_path / "clip.mp4", scenes.crossing(5, 8))
    with vitexport.load(engine.bundle) as gpu:
        list(gpu.stream(clip, duration=0.01))
        monkeypatch.setattr(DeviceArray, "__array__", None)
        for ours, theirs in zip(model.stream(clip), gpu.stream(clip), strict=True):
            assert ours.work == theirs.work
            assert_same(theirs.embedding, ours.embedding, 0.03)
    fake_gpu.assert_clean()


def test_an_engine_that_does_not_write_its_state_is_left_out(reuse_bundle, fake_gpu, tmp_path):
    def lose_rows(values):
        is_state = values.shape[1:2] == (49,)
        return values * (np.arange(49) != 2)[:, None] if is_state else values

    fake_gpu.spoil = lose_rows
    with pytest.warns(VitexportWarning, match="will run every frame whole"):
        engine = vitexport.build_engine(shutil.copytree(reuse_bundle, tmp_path / "copy"), precision="fp32")
    with vitexport.load(engine.bundle) as gpu, pytest.warns(VitexportWarning, match="Every frame runs whole"):
        assert gpu.session().push(scenes.room()).work is None


def test_a_new_precision_is_gated_again_or_goes_without(reuse_bundle, tmp_path):
    copy = shutil.copytree(reuse_bundle, tmp_path / "copy")
    before = reuse_bundle.manifest.reuse["fp16.onnx"]
    made = vitexport.quantize(copy, fp16=True, keep_float="blocks.0").manifest.reuse["fp16.onnx"]
    assert made.check.passed and made.state != before.state
    with editing(copy) as draft:
        draft.update(
            reuse={
                name: it.model_copy(update={"videos": "gone"}) for name, it in draft.manifest.reuse.items()
            }
        )
        draft.commit()
    with pytest.warns(VitexportWarning, match="The new files will run every frame whole"):
        assert "fp16.onnx" not in vitexport.quantize(copy, fp16=True).manifest.reuse
    assert not list(copy.glob("fp16-reuse*"))


def with_reuse(bundle, folder, videos, budget=0.97):
    with editing(shutil.copytree(bundle, folder)) as draft:
        add_reuse(draft, videos, budget)
        return draft.commit()


def test_a_model_that_cannot_be_rewritten_skips_unchanged_frames(segmenter, reuse_videos, tmp_path):
    with pytest.warns(VitexportWarning, match="only skips unchanged frames.*it has no attention"):
        bundle = with_reuse(segmenter, tmp_path / "copy", reuse_videos)
    with vitexport.load(bundle) as loaded:
        found = list(loaded.stream(iter(scenes.crossing(5, 6))))
        assert [each.work for each in found] == [1, 1, 1, 1, 0, 1]
        assert np.array_equal(found[4].mask, loaded.predict(scenes.crossing(5, 6)[4]).mask)


def test_a_threshold_that_no_frame_has_tried_is_not_taken(segmenter, tmp_path):
    cuts = scenes.write(tmp_path / "cuts.mp4", list(map(scenes.room, range(16))))
    made = with_reuse(segmenter, tmp_path / "copy", cuts).manifest.reuse["fp32.onnx"]
    assert (made.work, made.threshold) == (1, 1)


def test_vivits_spatial_encoder(exported_once, tmp_path):
    source = exported_once("vivit", tiny.VIVITS["encoder"], random_weights=True)
    with editing(shutil.copytree(source, tmp_path / "copy")) as draft:
        for name in [each for each in draft.manifest.files if each.startswith(("fp16", "int8"))]:
            draft.remove(name)
        draft.update(quantization=None)
        stride = draft.manifest.preprocessing.frame_stride
        frames = [
            scenes.with_square(scenes.room(), 16 + 2 * (index // stride), side=20)
            for index in range(40 * stride)
        ]
        add_reuse(draft, scenes.write(tmp_path / "clip.mp4", frames), 0.99)
        bundle = draft.commit()
    assert bundle.manifest.reuse["fp32-spatial.onnx"].patches == (7,)
    with vitexport.load(bundle) as loaded:
        found, whole = (list(loaded.stream(iter(frames), reuse=each)) for each in (True, False))
    assert 7 / 16 in [each.work for each in found]
    assert [it.top[0].score for it in found] == pytest.approx([it.top[0].score for it in whole], rel=0.02)


def test_stretches_share_no_frame_and_none_is_still(reuse_bundle, tmp_path):
    frames = [scenes.room()] * 20 + scenes.crossing(0, 40) + [scenes.room()] * 20
    video = scenes.write(tmp_path / "clip.mp4", frames)
    (found,) = choose_stretches(video, [reuse_bundle.manifest.preprocessing], 10).values()
    assert sorted(each.start for each in (*found.searched, *found.held_out)) == [20, 30, 40, 50]
    with pytest.raises(InputError, match="no evidence: none has two stretches of 8 frames"):
        choose_stretches(scenes.write(video, frames[:20]), [reuse_bundle.manifest.preprocessing], 10)


@pytest.mark.parametrize(
    ("budget", "error", "message"),
    [
        (0.5, InputError, "repeating the first of each stretch"),
        (0.99999, GateError, "drifts from fp32.onnx on every"),
    ],
)
def test_a_gate_that_fails_or_cannot_writes_nothing(
    budget, error, message, reuse_bundle, reuse_videos, tmp_path
):
    with (
        editing(shutil.copytree(reuse_bundle, tmp_path / "copy")) as draft,
        pytest.raises(error, match=message),
    ):
        draft.update(reuse={})
        add_reuse(draft, reuse_videos, budget)
    assert open_bundle(tmp_path / "copy").manifest == reuse_bundle.manifest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calib": None}, "gated on videos, and none are named"),
        ({"calib": "photos"}, "has none"),
        ({"batch": "1:4"}, "each camera's frame runs alone"),
        ({"merge_tokens": 2}, "merging moves them"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, message, reuse_videos, photos, tmp_path):
    options = {"calib": reuse_videos} | {key: photos if it == "photos" else it for key, it in options.items()}
    with pytest.raises(InputError, match=message):
        vitexport.export(dense.Embedder(), output=tmp_path, reuse=True, **options)


def test_tune_does_not_lose_it(reuse_bundle, photos):
    with pytest.raises(InputError, match="has token reuse, which the tuned bundle would lack"):
        vitexport.tune(reuse_bundle, calib=photos)
    with pytest.raises(InputError, match="makes no token reuse"):
        vitexport.tune(dense.Embedder(), calib=photos, reuse=True)
